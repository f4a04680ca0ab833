import type { models } from "@coppice/sdk";
import { plural } from "../format";
import { Muted } from "../ui";
import styles from "./cluster.module.css";

const MAX_REASONS = 5;

const CAUSES: Record<string, string> = {
  no_capacity: "No other worker can take it",
  no_compatible_worker: "No other worker can restore its memory",
  worker_unreachable: "A worker does not answer",
  store_unavailable: "The bucket does not answer",
  snapshot_failed: "It could not be saved",
  start_failed: "It did not start on another worker",
};

/** Why a sandbox is stuck, in a few words. The reason's own message has the details. */
export function cause(reason: models.Reason | null | undefined): string {
  return CAUSES[reason?.code ?? ""] ?? "The move failed";
}

/** The commonest reasons, each with how many sandboxes it holds for. */
export function Reasons({ of }: { of: readonly { reason?: models.Reason | null }[] }) {
  const groups = new Map<string, { title: string; count: number }>();
  for (const { reason } of of) {
    const message = reason?.message ?? "";
    groups.set(message, { title: cause(reason), count: (groups.get(message)?.count ?? 0) + 1 });
  }
  const commonest = [...groups].sort(([, a], [, b]) => b.count - a.count).slice(0, MAX_REASONS);
  return (
    <ul className={styles.reasons}>
      {commonest.map(([message, { title, count }]) => (
        <li key={message}>
          {title}
          {of.length > 1 && ` (${plural(count, "sandbox", "sandboxes")})`}
          {message && (
            <div>
              <Muted>The scheduler says: “{message}”</Muted>
            </div>
          )}
        </li>
      ))}
    </ul>
  );
}
