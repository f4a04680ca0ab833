import type { models } from "@coppice/sdk";
import { Server } from "lucide-react";
import { capitalize, formatMib, formatNumber } from "../format";
import { Badge, Empty, RowLink, Table, type Tone } from "../ui";
import { vcpuLimit } from "./Reservations";
import { Share } from "./Share";

const TONES: Record<string, Tone> = {
  ready: "success",
  cordoned: "warning",
  draining: "info",
  unreachable: "danger",
};

export function WorkerBadge({ state }: { state: string }) {
  return (
    <Badge tone={TONES[state]} dot>
      {capitalize(state)}
    </Badge>
  );
}

export function WorkerTable({ workers }: { workers: readonly models.Worker[] }) {
  if (workers.length === 0) {
    return (
      <Empty icon={Server} title="No workers">
        A worker appears here once <code>coppice worker</code> has joined the cluster.
      </Empty>
    );
  }
  return (
    <Table
      label="Workers"
      rows={workers}
      rowKey={({ name }) => name}
      columns={[
        {
          header: "Name",
          cell: ({ name }) => <RowLink href={`/cluster/workers/${name}`}>{name}</RowLink>,
        },
        { header: "State", width: "8rem", cell: ({ state }) => <WorkerBadge state={state} /> },
        { header: "Sandboxes", width: "6.5rem", cell: ({ sandboxes }) => formatNumber(sandboxes) },
        {
          header: "Memory",
          optional: true,
          cell: ({ name, reserved, capacity }) => (
            <Share
              label={`Memory reserved on ${name}`}
              used={reserved.memory_mib}
              limit={capacity.memory_mib}
              format={formatMib}
            />
          ),
        },
        {
          header: "vCPUs",
          optional: true,
          cell: ({ name, reserved, capacity }) => (
            <Share
              label={`vCPUs reserved on ${name}`}
              used={reserved.vcpus}
              limit={vcpuLimit(capacity)}
            />
          ),
        },
        {
          header: "Disk",
          optional: true,
          cell: ({ name, reserved, capacity }) => (
            <Share
              label={`Disk reserved on ${name}`}
              used={reserved.disk_mib}
              limit={capacity.disk_mib}
              format={formatMib}
            />
          ),
        },
      ]}
    />
  );
}
