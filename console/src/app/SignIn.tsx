/** What is shown in place of the console until there is a key that works. */

import type { models } from "@coppice/sdk";
import { type ReactNode, type SubmitEvent, useState } from "react";
import {
  describeAccess,
  errorCode,
  errorMessage,
  resumeSession,
  type SignInState,
  signIn,
} from "../api";
import { Button, Checkbox, CodeBlock, Facts, Field, Loading, Notice, useTitle } from "../ui";
import { Logo } from "./Logo";
import styles from "./SignIn.module.css";

export function SignIn({ state }: { state: Exclude<SignInState, { status: "signed-in" }> }) {
  switch (state.status) {
    case "loading":
      return <Loading />;
    case "signed-out":
      return <KeyForm notice={state.notice} />;
    case "link-ended":
      return (
        <Panel title="This link no longer works">
          <p>It has expired or been revoked. Ask whoever sent it for a new one.</p>
          <Button onClick={resumeSession}>Use your own key</Button>
        </Panel>
      );
    case "switching":
      return (
        <Panel title="Switch to another key?">
          <Facts
            items={[
              ["Now", describe(state.from)],
              ["The link's", describe(state.to)],
            ]}
          />
          <p>
            Switch only if you made this link yourself. Whoever holds its key can see what you do
            with it.
          </p>
          <Button variant="primary" onClick={state.accept}>
            Switch
          </Button>
          <Button onClick={resumeSession}>Keep your key</Button>
        </Panel>
      );
    case "failed":
      return (
        <Panel title="Coppice does not answer">
          <Notice tone="danger">{errorMessage(state.error)}</Notice>
          <Button onClick={state.retry}>Retry</Button>
        </Panel>
      );
  }
}

function describe(key: models.Key): string {
  return `${describeAccess(key)} key of the tenant ${key.tenant}`;
}

function Panel({ title, children }: { title: string; children: ReactNode }) {
  useTitle(title);
  return (
    <main className={styles.panel}>
      <Logo size={40} />
      <h1>{title}</h1>
      {children}
    </main>
  );
}

function KeyForm({ notice }: { notice?: string }) {
  const [remember, setRemember] = useState(false);
  const [busy, setBusy] = useState(false);
  const [error, setError] = useState<string>();

  async function submit(event: SubmitEvent<HTMLFormElement>) {
    event.preventDefault();
    const secret = String(new FormData(event.currentTarget).get("key")).trim();
    setBusy(true);
    try {
      await signIn(secret, remember ? "browser" : "tab");
    } catch (error) {
      const refused = errorCode(error) === "unauthorized";
      setError(
        refused ? "That key is wrong, or has expired or been revoked." : errorMessage(error),
      );
      setBusy(false);
    }
  }

  return (
    <Panel title="Sign in">
      {notice && !error && <Notice tone="warning">{notice}</Notice>}
      <p>This command opens the console, already signed in:</p>
      <CodeBlock code="coppice console" label="the command" />
      <p className={styles.or}>or</p>
      {/* With POST, not even a submit that the script misses could put the key in a URL. */}
      <form method="post" onSubmit={submit}>
        <Field label="API key">
          <input
            name="key"
            type="password"
            placeholder="cop_…"
            autoComplete="off"
            pattern="\s*[!-~]+\s*"
            title="A key has only letters, digits and underscores."
            required
          />
        </Field>
        <Checkbox
          label="Stay signed in on this browser"
          checked={remember}
          onChange={setRemember}
        />
        {error && <Notice tone="danger">{error}</Notice>}
        <Button type="submit" variant="primary" busy={busy}>
          Sign in
        </Button>
      </form>
    </Panel>
  );
}
