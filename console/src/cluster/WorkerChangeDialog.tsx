/** Shows the dry run of a change to a worker, and only then offers to make it. */

import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { useClient } from "../api";
import { plural } from "../format";
import { Badge, FormDialog, Muted, Notice, QueryView, Stack, Table, type Tone } from "../ui";
import styles from "./cluster.module.css";
import { useWorkerSandboxes } from "./queries";
import { Reasons } from "./Reasons";

const ACTIONS = {
  cordon: {
    verb: "Cordon",
    effect: "It gets no new sandboxes or pooled VMs until you uncordon it. Nothing is lost.",
  },
  drain: {
    verb: "Drain",
    effect:
      "It is cordoned, and its sandboxes move to other workers with their processes alive. Each stops while it moves, and its open connections and file transfers are cut.",
  },
  declareLost: {
    verb: "Declare lost",
    effect:
      "The worker is revoked for good. Each of its sandboxes goes back to its last snapshot, and loses all that it has done since. This cannot be undone.",
  },
};

export type WorkerAction = keyof typeof ACTIONS;

/** The worst come first. */
const OUTCOMES: Record<string, { label: string; tone: Tone }> = {
  rolled_back: { label: "Rolled back", tone: "danger" },
  lost: { label: "Not started", tone: "warning" },
  stuck: { label: "Stuck", tone: "warning" },
  moved: { label: "Moved", tone: "success" },
};
const MAX_LISTED = 100;

export function WorkerChangeDialog({
  worker,
  action,
  run,
  onClose,
}: {
  worker: string;
  action: WorkerAction;
  run: () => unknown;
  onClose: () => void;
}) {
  const { workers } = useClient().cluster;
  const dryRun = useQuery({
    queryKey: ["dry-run", worker, action],
    queryFn: ({ signal }) => workers[action](worker, { dry_run: true, signal }),
    // The plan of an earlier visit must never stand in for today's.
    gcTime: 0,
  });
  const { verb, effect } = ACTIONS[action];
  return (
    <FormDialog
      title={action === "declareLost" ? `Declare ${worker} lost?` : `${verb} ${worker}?`}
      submit={verb}
      danger={action === "declareLost"}
      disabled={!dryRun.isSuccess}
      wide={action !== "cordon"}
      onSubmit={run}
      onClose={onClose}
    >
      <p>{effect}</p>
      <QueryView query={dryRun}>
        {(plan) =>
          action === "cordon" ? (
            <Notice title="Dry run">
              {plural(plan.worker.sandboxes, "sandbox", "sandboxes")} would stay on {worker}.
            </Notice>
          ) : (
            <Plan worker={worker} fates={plan.sandboxes} />
          )
        }
      </QueryView>
    </FormDialog>
  );
}

function Plan({ worker, fates }: { worker: string; fates: readonly models.Fate[] }) {
  const names = new Map(useWorkerSandboxes(worker).data?.map(({ id, name }) => [id, name]));
  if (fates.length === 0) return <Notice title="Dry run">The worker holds no sandboxes.</Notice>;
  const rank = ({ outcome }: models.Fate) => Object.keys(OUTCOMES).indexOf(outcome);
  const sorted = fates.toSorted((a, b) => rank(a) - rank(b));
  const stuck = fates.filter(({ outcome }) => outcome === "stuck");
  const moved = fates.filter(({ outcome }) => outcome === "moved");
  const all = plural(fates.length, "sandbox", "sandboxes");
  const summary =
    stuck.length + moved.length > 0
      ? `${moved.length} of ${all} would move`
      : `${all} would be affected`;
  return (
    <Stack gap={12}>
      <Notice tone={moved.length < fates.length ? "warning" : "info"} title={`Dry run: ${summary}`}>
        {stuck.length > 0 && (
          <>
            A stuck sandbox would keep running here, and the drain would keep trying.
            <Reasons of={stuck} />
          </>
        )}
      </Notice>
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it. */}
      <section className={styles.plan} aria-label="Dry run" tabIndex={0}>
        <Table
          label="What would happen to each sandbox"
          rows={sorted.slice(0, MAX_LISTED)}
          rowKey={({ sandbox }) => sandbox}
          columns={[
            {
              header: "Sandbox",
              cell: ({ sandbox, tenant }) => (
                <>
                  {names.get(sandbox) ?? sandbox} <Muted>of {tenant}</Muted>
                </>
              ),
            },
            {
              header: "Would be",
              width: "7.5rem",
              cell: ({ outcome }) => (
                <Badge tone={OUTCOMES[outcome]?.tone}>{OUTCOMES[outcome]?.label ?? outcome}</Badge>
              ),
            },
          ]}
        />
      </section>
      {fates.length > MAX_LISTED && <Muted>{fates.length - MAX_LISTED} more are not listed.</Muted>}
    </Stack>
  );
}
