import type { models } from "@coppice/sdk";
import { ButtonLink, Notice, Time } from "../ui";
import { Failure, summarize } from "./Failure";

/** Says what is wrong with a sandbox, if anything. `brief` leaves the details to its overview. */
export function StateNotice({ sandbox, brief }: { sandbox: models.Sandbox; brief: boolean }) {
  const why = summarize(sandbox.reason);
  switch (sandbox.state) {
    case "failed": {
      if (!brief) return <Failure sandbox={sandbox} />;
      const link = (
        <ButtonLink size="sm" href={`/sandboxes/${sandbox.id}`}>
          See what to do
        </ButtonLink>
      );
      return (
        <Notice tone="danger" actions={link}>
          This sandbox has failed. {why}
        </Notice>
      );
    }
    case "unreachable":
      return (
        <Notice tone="warning" title="Its worker does not answer">
          The sandbox may well still be running.{" "}
          {sandbox.failover
            ? "If the worker stays away, its last checkpoint is restored on another."
            : "It returns with the worker. If the host is gone for good, an operator can declare it lost, and the sandbox then goes back to its last snapshot."}
        </Notice>
      );
    case "deleted":
      return (
        <Notice title="This sandbox was deleted">
          {why}{" "}
          {sandbox.history_until ? (
            <>
              Its commands, steps and files can still be read. They go{" "}
              <Time at={sandbox.history_until} />.
            </>
          ) : (
            "Only its record is left."
          )}
        </Notice>
      );
    case "suspended":
      return !brief && why && <Notice title="This sandbox was suspended">{why}</Notice>;
    default:
      return <Warnings sandbox={sandbox} brief={brief} />;
  }
}

function Warnings({ sandbox, brief }: { sandbox: models.Sandbox; brief: boolean }) {
  const { reason, checkpoint_error, last_recovery } = sandbox;
  return (
    <>
      {reason && sandbox.state === "running" && <Notice tone="warning">{summarize(reason)}</Notice>}
      {!brief && checkpoint_error && (
        <Notice tone="warning" title="Its checkpoints are failing">
          {summarize(checkpoint_error)} Until one succeeds, its latest changes exist only on its
          worker.
        </Notice>
      )}
      {!brief && last_recovery && (
        <Notice title="This sandbox was recovered">
          {summarize(last_recovery.reason)} That was <Time at={last_recovery.at} />, and it went
          back to how it was <Time at={last_recovery.saved_at} />.
        </Notice>
      )}
    </>
  );
}
