/** The sandboxes on a worker, and during a drain each one's progress and why it waits. */

import type { models } from "@coppice/sdk";
import { Box } from "lucide-react";
import { useEffect, useState } from "react";
import { useSession } from "../api";
import { displayName, formatMib, plural } from "../format";
import {
  Badge,
  Card,
  Empty,
  Muted,
  Notice,
  QueryView,
  RowLink,
  StateBadge,
  Table,
  type Tone,
} from "../ui";
import { useWorkerSandboxes } from "./queries";
import { cause, Reasons } from "./Reasons";

const DRAIN_POLL_MS = 1000;

interface Row extends models.WorkerSandbox {
  /** Set once the worker no longer lists it. Only a drain's answer tells a move from a delete. */
  departure?: "moved" | "left";
}

function progress({ drain, departure, target, reason }: Row): [Tone, string, string] {
  if (departure === "moved") return ["success", "Moved", "It is no longer on this worker"];
  if (departure === "left") return ["success", "Left", "It has moved, or was deleted"];
  if (drain === "moving") return ["info", "Moving", target ? `To ${target}` : "It is being saved"];
  if (drain === "stuck") return ["warning", "Stuck", cause(reason)];
  return ["neutral", "Queued", "It waits for other moves, or an operation of its own"];
}

/** Every sandbox that has been listed during a drain, so that those that leave keep their rows. */
function useSeenWhile(isDraining: boolean, listed: readonly Row[] | undefined): Row[] {
  const [seen, setSeen] = useState(new Map<string, Row>());
  useEffect(() => {
    if (!isDraining || !listed) return;
    setSeen((earlier) => new Map([...earlier, ...listed.map((row) => [row.id, row] as const)]));
  }, [isDraining, listed]);
  return [...seen.values()];
}

export function WorkerSandboxes({
  worker,
  state,
  fates,
}: {
  worker: string;
  state: string;
  /** The answer of the drain that this page began, once it has come. */
  fates: readonly models.Fate[];
}) {
  const { key } = useSession();
  const isDraining = state === "draining";
  const query = useWorkerSandboxes(worker, isDraining ? DRAIN_POLL_MS : undefined);
  const seen = useSeenWhile(isDraining, query.data);

  const present = query.data ?? [];
  const presentIds = new Set(present.map(({ id }) => id));
  const movedIds = new Set(fates.filter((it) => it.outcome === "moved").map((it) => it.sandbox));
  const departed = (state === "ready" ? [] : seen)
    .filter(({ id }) => !presentIds.has(id))
    .map((row): Row => ({ ...row, departure: movedIds.has(row.id) ? "moved" : "left" }));
  const rows: Row[] = [...present, ...departed];
  const stuck = present.filter(({ drain }) => drain === "stuck");
  const showsProgress = isDraining || (departed.length > 0 && present.length === 0);
  const shown = showsProgress ? rows : present;

  return (
    <>
      {isDraining && stuck.length > 0 && (
        <Notice
          tone="warning"
          title={`${plural(stuck.length, "sandbox", "sandboxes")} cannot move`}
        >
          A stuck sandbox keeps running here, and the drain keeps trying. Make room for it on
          another worker, or suspend it.
          <Reasons of={stuck} />
        </Notice>
      )}
      <Card
        title={showsProgress ? "Drain" : "Sandboxes"}
        description={
          showsProgress && (
            <span role="status">
              {departed.length} of {plural(rows.length, "sandbox", "sandboxes")} gone from this
              worker.
            </span>
          )
        }
        flush
      >
        <QueryView query={query}>
          {() =>
            shown.length === 0 ? (
              <Empty icon={Box} title="No sandboxes are on this worker" />
            ) : (
              <SandboxTable rows={shown} ownTenant={key.tenant} showsProgress={showsProgress} />
            )
          }
        </QueryView>
      </Card>
    </>
  );
}

function SandboxTable({
  rows,
  ownTenant,
  showsProgress,
}: {
  rows: readonly Row[];
  /** Even an admin key opens only its own tenant's sandboxes. */
  ownTenant: string;
  showsProgress: boolean;
}) {
  return (
    <Table
      label="Sandboxes on this worker"
      rows={rows}
      rowKey={({ id }) => id}
      columns={[
        {
          header: "Sandbox",
          cell: (row) =>
            row.tenant === ownTenant ? (
              <RowLink href={`/sandboxes/${row.id}`}>{displayName(row)}</RowLink>
            ) : (
              row.id
            ),
        },
        { header: "Tenant", width: "9rem", optional: true, cell: ({ tenant }) => tenant },
        !showsProgress && {
          header: "Size",
          width: "10rem",
          optional: true,
          cell: ({ vcpus, memory_mib }) => `${plural(vcpus, "vCPU")}, ${formatMib(memory_mib)}`,
        },
        !showsProgress && {
          header: "State",
          width: "8rem",
          cell: ({ state }) => <StateBadge state={state} />,
        },
        showsProgress && {
          header: "Progress",
          width: "7rem",
          cell(row) {
            const [tone, label] = progress(row);
            return (
              <Badge tone={tone} dot>
                {label}
              </Badge>
            );
          },
        },
        showsProgress && {
          header: "Detail",
          optional: true,
          cell(row) {
            const [, , detail] = progress(row);
            return (
              <span title={row.departure ? undefined : row.reason?.message}>
                <Muted>{detail}</Muted>
              </span>
            );
          },
        },
      ]}
    />
  );
}
