import { Route, Switch } from "wouter";
import { NotFound } from "../ui";
import { VolumeList } from "./VolumeList";
import { VolumePage } from "./VolumePage";

export default function VolumeRoutes() {
  return (
    <Switch>
      <Route path="/volumes" component={VolumeList} />
      <Route path="/volumes/:id">{({ id }) => <VolumePage key={id} id={id} tab="files" />}</Route>
      <Route path="/volumes/:id/versions">
        {({ id }) => <VolumePage key={id} id={id} tab="versions" />}
      </Route>
      <Route path="/volumes/:id/details">
        {({ id }) => <VolumePage key={id} id={id} tab="details" />}
      </Route>
      <Route component={NotFound} />
    </Switch>
  );
}
