import { Router } from "wouter";
import { SessionProvider, useSignInState } from "../api";
import { ConfirmProvider, Toasts } from "../ui";
import { Routes } from "./Routes";
import { Shell } from "./Shell";
import { SignIn } from "./SignIn";

export function App() {
  const state = useSignInState();
  return (
    <Router base="/console">
      {state.status === "signed-in" ? (
        <SessionProvider key={state.session.key.id} session={state.session}>
          <ConfirmProvider>
            <Shell>
              <Routes />
            </Shell>
          </ConfirmProvider>
        </SessionProvider>
      ) : (
        <SignIn state={state} />
      )}
      <Toasts />
    </Router>
  );
}
