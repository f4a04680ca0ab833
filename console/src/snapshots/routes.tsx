import { Route, Switch } from "wouter";
import { NotFound } from "../ui";
import { SnapshotList } from "./SnapshotList";
import { SnapshotPage } from "./SnapshotPage";

export default function SnapshotRoutes() {
  return (
    <Switch>
      <Route path="/snapshots">
        <SnapshotList />
      </Route>
      <Route path="/snapshots/:id/:tab?">
        {({ id, tab = "" }) => <SnapshotPage key={id} idOrName={id} tab={tab} />}
      </Route>
      <Route>
        <NotFound />
      </Route>
    </Switch>
  );
}
