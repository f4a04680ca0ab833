import { lazy, Suspense } from "react";
import { Redirect, Route, Switch, useLocation } from "wouter";
import { useCan, useSession } from "../api";
import { SandboxList } from "../sandboxes/SandboxList";
import { Loading, NotFound } from "../ui";
import { ErrorBoundary } from "./ErrorBoundary";
import { sectionOf } from "./sections";

// Only the list of sandboxes is in the first load. The other sections are fetched when opened.
const LAZY_ROUTES = Object.entries({
  "/sandboxes/:id/*?": lazy(() => import("../sandbox/routes")),
  "/snapshots/*?": lazy(() => import("../snapshots/routes")),
  "/templates/*?": lazy(() => import("../templates/routes")),
  "/builds/*?": lazy(() => import("../templates/routes")),
  "/volumes/*?": lazy(() => import("../volumes/routes")),
  "/secrets": lazy(() => import("../secrets/SecretList")),
  "/keys": lazy(() => import("../keys/KeyList")),
  "/webhooks/*?": lazy(() => import("../webhooks/routes")),
  "/usage": lazy(() => import("../usage/routes")),
  "/cluster/*?": lazy(() => import("../cluster/routes")),
});

export function Routes() {
  const [path] = useLocation();
  const { key } = useSession();
  const can = useCan();
  const section = sectionOf(path);
  if (section && !can(...section.needs)) return <NotFound />;
  const start = <Redirect replace to={key.sandbox ? `/sandboxes/${key.sandbox}` : "/sandboxes"} />;

  return (
    <ErrorBoundary path={path}>
      <Suspense fallback={<Loading />}>
        <Switch>
          <Route path="/">{start}</Route>
          <Route path="/sandboxes">{key.sandbox ? start : <SandboxList />}</Route>
          {LAZY_ROUTES.map(([pattern, Section]) => (
            <Route key={pattern} path={pattern}>
              <Section />
            </Route>
          ))}
          <Route>
            <NotFound />
          </Route>
        </Switch>
      </Suspense>
    </ErrorBoundary>
  );
}
