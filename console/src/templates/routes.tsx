import { Route, Switch } from "wouter";
import { useCan } from "../api";
import { NotFound } from "../ui";
import { BuildPage } from "./BuildPage";
import { TemplateList } from "./TemplateList";
import { TemplatePage } from "./TemplatePage";

export default function TemplateRoutes() {
  const canSeeBuilds = useCan()("read", "tenant");
  return (
    <Switch>
      <Route path="/templates">
        <TemplateList />
      </Route>
      <Route path="/templates/:name">{({ name }) => <TemplatePage key={name} name={name} />}</Route>
      {canSeeBuilds && (
        <Route path="/builds/:id">{({ id }) => <BuildPage key={id} id={id} />}</Route>
      )}
      <Route>
        <NotFound />
      </Route>
    </Switch>
  );
}
