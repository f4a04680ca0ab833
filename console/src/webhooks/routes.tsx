import { Route, Switch } from "wouter";
import { NotFound } from "../ui";
import { WebhookList } from "./WebhookList";
import { WebhookPage } from "./WebhookPage";

export default function WebhookRoutes() {
  return (
    <Switch>
      <Route path="/webhooks" component={WebhookList} />
      <Route path="/webhooks/:id">{({ id }) => <WebhookPage key={id} id={id} />}</Route>
      <Route>
        <NotFound />
      </Route>
    </Switch>
  );
}
