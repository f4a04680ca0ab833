import type { models } from "@coppice/sdk";
import { ArrowRightFromLine, Ban, Play, ServerOff } from "lucide-react";
import { useState } from "react";
import { useAction, useClient } from "../api";
import { formatMib, formatNumber } from "../format";
import { Button, Card, Facts, Grid, Labels, Notice, Page, QueryView, Stack, Stat } from "../ui";
import { CLUSTER, useClusterChange, useClusterQuery } from "./queries";
import { Reservations } from "./Reservations";
import { Share } from "./Share";
import { type WorkerAction, WorkerChangeDialog } from "./WorkerChangeDialog";
import { WorkerSandboxes } from "./WorkerSandboxes";
import { WorkerBadge } from "./WorkerTable";

function isSilent(worker: models.Worker | undefined): boolean {
  return worker?.state === "unreachable" || worker?.state === "lost";
}

export function WorkerPage({ name }: { name: string }) {
  const { workers } = useClient().cluster;
  const change = useClusterChange();
  const [asking, setAsking] = useState<WorkerAction>();
  const query = useClusterQuery(["workers", name], (_, options) => workers.get(name, options));
  const drain = useAction(() => workers.drain(name), { invalidate: [CLUSTER] });
  const uncordon = useAction(() => workers.uncordon(name), {
    success: `${name} takes sandboxes again`,
    invalidate: [CLUSTER],
  });
  // The call lasts until each sandbox has moved or is stuck, and polling lags behind its start.
  const state = drain.isPending && !isSilent(query.data) ? "draining" : query.data?.state;

  const run: Record<WorkerAction, () => unknown> = {
    cordon: () => change(() => workers.cordon(name)),
    drain: () => drain.mutate(),
    declareLost: () => change(() => workers.declareLost(name)),
  };
  const actions = (
    <>
      {state === "ready" && (
        <Button icon={Ban} onClick={() => setAsking("cordon")}>
          Cordon
        </Button>
      )}
      {(state === "cordoned" || state === "draining") && (
        <Button icon={Play} busy={uncordon.isPending} onClick={() => uncordon.mutate()}>
          {state === "draining" ? "Stop and uncordon" : "Uncordon"}
        </Button>
      )}
      {(state === "ready" || state === "cordoned") && (
        <Button icon={ArrowRightFromLine} onClick={() => setAsking("drain")}>
          Drain
        </Button>
      )}
      {state === "unreachable" && (
        <Button variant="danger" icon={ServerOff} onClick={() => setAsking("declareLost")}>
          Declare lost
        </Button>
      )}
    </>
  );

  return (
    <Page
      title={name}
      crumbs={[{ label: "Workers", href: "/cluster/workers" }]}
      badge={state && <WorkerBadge state={state} />}
      actions={actions}
    >
      <QueryView query={query}>
        {(worker) => (
          <Stack>
            <Advice worker={worker} />
            <Grid min={160}>
              <Stat
                label="Sandboxes"
                value={formatNumber(worker.sandboxes)}
                detail={worker.pooled > 0 && `and ${formatNumber(worker.pooled)} pooled VMs`}
              />
              <Reservations {...worker} />
            </Grid>
            {state !== "draining" && <Host worker={worker} />}
            <WorkerSandboxes
              // Each drain counts its progress from the start.
              key={drain.submittedAt}
              worker={name}
              state={state ?? worker.state}
              fates={drain.data?.sandboxes ?? []}
            />
          </Stack>
        )}
      </QueryView>
      {asking && (
        <WorkerChangeDialog
          worker={name}
          action={asking}
          run={run[asking]}
          onClose={() => setAsking(undefined)}
        />
      )}
    </Page>
  );
}

function Advice({ worker: { state, sandboxes } }: { worker: models.Worker }) {
  if (state === "unreachable") {
    return (
      <Notice tone="danger" title="This worker is silent">
        Its sandboxes may still be running, and are kept for when it returns. Declare it lost only
        if it will not.
      </Notice>
    );
  }
  if (state === "lost") {
    return (
      <Notice title="This worker was declared lost">
        It can join again, empty, with a new join token.
      </Notice>
    );
  }
  if (state === "cordoned" && sandboxes === 0) {
    return (
      <Notice tone="success" title="This worker is empty">
        It is safe to stop. Uncordon it when it should take sandboxes again.
      </Notice>
    );
  }
  return null;
}

/** The percentage of the host's CPU time that was busy between its last two different reports. */
function useCpuPercent(now: models.Hardware | null | undefined): number | undefined {
  const [last, setLast] = useState<{ report: models.Hardware; percent?: number }>();
  if (now && now.boot_id !== last?.report.boot_id) {
    setLast({ report: now });
  } else if (now && last) {
    const busy = now.cpu_busy_ms - last.report.cpu_busy_ms;
    const elapsed = busy + now.cpu_idle_ms - last.report.cpu_idle_ms;
    if (elapsed > 0) setLast({ report: now, percent: Math.round((100 * busy) / elapsed) });
  }
  return last?.percent;
}

function Host({ worker }: { worker: models.Worker }) {
  const { labels } = worker;
  // A silent worker's last report would pass for the present.
  const hardware = isSilent(worker) ? null : worker.hardware;
  const cpu = useCpuPercent(hardware);
  const inUse = (label: string, total: number, free: number) =>
    [
      label,
      <Share key={label} label={label} used={total - free} limit={total} format={formatMib} />,
    ] as const;
  return (
    <Card
      title="Host"
      description={hardware && "The figures in use count everything that runs on the machine."}
    >
      <Grid min={380} gap={8}>
        {hardware && (
          <Facts
            items={[
              ["CPU in use", cpu === undefined ? "Measuring…" : `${cpu}%`],
              inUse("Memory in use", hardware.memory_mib, hardware.free_memory_mib),
              inUse("Disk in use", hardware.disk_mib, hardware.free_disk_mib),
              ["Processors", `${hardware.cpus} × ${hardware.cpu_model}`],
            ]}
          />
        )}
        <Facts
          items={[
            ["Address", <code key="address">{worker.endpoint}</code>],
            ["Release", worker.release],
            ["VMM", worker.vmm],
            ["Snapshot class", worker.class && <code key="class">{worker.class}</code>],
            [
              "Labels",
              Object.keys(labels).length > 0 ? <Labels key="all" labels={labels} /> : null,
            ],
          ]}
        />
      </Grid>
    </Card>
  );
}
