import type { models } from "@coppice/sdk";
import { SearchX } from "lucide-react";
import { Card, Empty, Page, QueryView, SearchInput, Stack, useSearchParam } from "../ui";
import { NoLeader } from "./NoLeader";
import { useCluster } from "./queries";
import { WorkerTable } from "./WorkerTable";

function mentions({ name, state, labels }: models.Worker, text: string): boolean {
  const fields = [name, state, ...Object.entries(labels).map((label) => label.join("="))];
  return fields.some((field) => field.toLowerCase().includes(text.trim().toLowerCase()));
}

export function WorkersPage() {
  const query = useCluster();
  const [search, setSearch] = useSearchParam("q");
  return (
    <Page
      title="Workers"
      description="What sandboxes have reserved on each, out of what it offers with overcommit."
    >
      <QueryView query={query}>
        {(cluster) => {
          if (cluster.problem) return <NoLeader cluster={cluster} />;
          const found = cluster.workers.filter((worker) => mentions(worker, search ?? ""));
          return (
            <Stack>
              <SearchInput
                label="Search by name, state or label"
                value={search ?? ""}
                onChange={(text) => setSearch(text, { replace: true })}
              />
              <Card flush>
                {search && found.length === 0 ? (
                  <Empty icon={SearchX} title="No worker matches" />
                ) : (
                  <WorkerTable workers={found} />
                )}
              </Card>
            </Stack>
          );
        }}
      </QueryView>
    </Page>
  );
}
