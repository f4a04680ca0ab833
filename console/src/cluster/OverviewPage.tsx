import type { models } from "@coppice/sdk";
import { formatNumber, plural } from "../format";
import { Card, Grid, Page, QueryView, Row, Stack, Stat, StateBadge, Table, Time } from "../ui";
import { NoLeader } from "./NoLeader";
import { useCluster } from "./queries";
import { Reservations } from "./Reservations";
import { Schedulers } from "./Schedulers";
import { WorkerTable } from "./WorkerTable";

export function OverviewPage() {
  const query = useCluster();
  return (
    <Page title="Cluster" description="Every tenant's load, and the machines that carry it.">
      <QueryView query={query}>{(cluster) => <Overview cluster={cluster} />}</QueryView>
    </Page>
  );
}

function Overview({ cluster }: { cluster: models.Cluster }) {
  const { problem, workers, revocations = [] } = cluster;
  const states = Object.entries(cluster.sandboxes).filter(([state]) => state !== "deleted");
  const total = states.reduce((sum, [, count]) => sum + count, 0);
  const ready = workers.filter(({ state }) => state === "ready").length;
  return (
    <Stack>
      <NoLeader cluster={cluster} />
      {!problem && (
        <Grid min={160}>
          <Stat label="Workers ready" value={formatNumber(ready)} detail={`of ${workers.length}`} />
          <Reservations {...cluster} />
        </Grid>
      )}
      {total > 0 && (
        <Card title={plural(total, "sandbox", "sandboxes")}>
          <Row gap={24}>
            {states.map(([state, count]) => (
              <Row key={state}>
                <StateBadge state={state} />
                <strong>{formatNumber(count)}</strong>
              </Row>
            ))}
          </Row>
        </Card>
      )}
      <Schedulers cluster={cluster} />
      {!problem && (
        <Card title="Workers" flush>
          <WorkerTable workers={workers} />
        </Card>
      )}
      {revocations.length > 0 && (
        <Card
          title="Revoked nodes"
          description="Each is refused until it joins again with a new token."
          flush
        >
          <Table
            label="Revoked nodes"
            rows={revocations}
            rowKey={({ role, name }) => `${role}/${name}`}
            columns={[
              { header: "Name", cell: ({ name }) => name },
              { header: "Role", cell: ({ role }) => role },
              { header: "Revoked", cell: ({ revoked_at }) => <Time at={revoked_at} /> },
            ]}
          />
        </Card>
      )}
    </Stack>
  );
}
