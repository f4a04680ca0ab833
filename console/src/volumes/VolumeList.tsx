import { Database, Plus } from "lucide-react";
import { useCan, useClient, usePages } from "../api";
import { displayName, formatBytes, formatNumber } from "../format";
import {
  Button,
  Card,
  Empty,
  LoadMore,
  Muted,
  Page,
  QueryView,
  RowLink,
  Table,
  Time,
  useSearchParam,
} from "../ui";
import { CreateVolumeDialog } from "./CreateVolumeDialog";

export function VolumeList() {
  const client = useClient();
  const can = useCan();
  const [creating, setCreating] = useSearchParam("new");
  const volumes = usePages(["volumes"], (cursor, signal) =>
    client.volumes.list({ signal }).page(cursor),
  );
  const create = can("manage", "tenant") && (
    <Button variant="primary" icon={Plus} onClick={() => setCreating("1", { replace: true })}>
      New volume
    </Button>
  );
  const empty = (
    <Empty icon={Database} title="No volumes yet">
      Keep a dataset, a cache or results in a volume, and mount it when you create a sandbox.
    </Empty>
  );

  return (
    <Page
      title="Volumes"
      description="Files that many sandboxes share, and that outlive them."
      actions={create}
    >
      <Card flush>
        <QueryView query={volumes} empty={empty}>
          {(rows) => (
            <Table
              label="Volumes"
              rows={rows}
              rowKey={({ id }) => id}
              columns={[
                {
                  header: "Name",
                  cell: (volume) => (
                    <RowLink href={`/volumes/${volume.id}`}>{displayName(volume)}</RowLink>
                  ),
                },
                {
                  header: "Source",
                  optional: true,
                  cell: ({ bucket, made_for, copied_from }) => (
                    <Muted>
                      {bucket?.url ??
                        (made_for
                          ? `A copy for the branch ${made_for}`
                          : copied_from
                            ? "A copy"
                            : "—")}
                    </Muted>
                  ),
                },
                {
                  header: "Size",
                  width: "6rem",
                  align: "end",
                  cell: ({ bucket, size_bytes }) => (bucket ? "—" : formatBytes(size_bytes)),
                },
                {
                  header: "Entries",
                  width: "7rem",
                  align: "end",
                  optional: true,
                  cell: ({ bucket, entries }) => (bucket ? "—" : formatNumber(entries)),
                },
                {
                  header: "Changed",
                  width: "7.5rem",
                  align: "end",
                  cell: ({ modified_at }) => <Time at={modified_at} />,
                },
              ]}
            />
          )}
        </QueryView>
        <LoadMore query={volumes} />
      </Card>
      {create && creating && (
        <CreateVolumeDialog onClose={() => setCreating(null, { replace: true })} />
      )}
    </Page>
  );
}
