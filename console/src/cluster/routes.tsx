/** The operator's pages. All of them need an admin key. */

import { Route, Switch } from "wouter";
import { NotFound } from "../ui";
import { BackupsPage } from "./BackupsPage";
import { OverviewPage } from "./OverviewPage";
import { PoolsPage } from "./PoolsPage";
import { TenantPage } from "./TenantPage";
import { TenantsPage } from "./TenantsPage";
import { WorkerPage } from "./WorkerPage";
import { WorkersPage } from "./WorkersPage";

export default function ClusterRoutes() {
  return (
    <Switch>
      <Route path="/cluster" component={OverviewPage} />
      <Route path="/cluster/workers" component={WorkersPage} />
      <Route path="/cluster/workers/:name">
        {({ name }) => <WorkerPage key={name} name={name} />}
      </Route>
      <Route path="/cluster/pools" component={PoolsPage} />
      <Route path="/cluster/tenants" component={TenantsPage} />
      <Route path="/cluster/tenants/:name">
        {({ name }) => <TenantPage key={name} name={name} />}
      </Route>
      <Route path="/cluster/backups" component={BackupsPage} />
      <Route component={NotFound} />
    </Switch>
  );
}
