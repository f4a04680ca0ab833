import type { models } from "@coppice/sdk";
import { plural } from "../format";
import styles from "./cluster.module.css";

const MAX_REASONS = 5;

/** Each different reason in full, with how many sandboxes it holds for. */
export function Reasons({ of }: { of: readonly { reason?: models.Reason | null }[] }) {
  const counts = new Map<string, number>();
  for (const { reason } of of) {
    const message = reason?.message ?? "the move failed";
    counts.set(message, (counts.get(message) ?? 0) + 1);
  }
  const commonest = [...counts].sort(([, a], [, b]) => b - a).slice(0, MAX_REASONS);
  return (
    <ul className={styles.reasons}>
      {commonest.map(([message, count]) => (
        <li key={message}>
          {plural(count, "sandbox", "sandboxes")}: {message}
        </li>
      ))}
    </ul>
  );
}
