import type { ReactNode } from "react";
import { capitalize } from "../format";
import styles from "./Badge.module.css";

export type Tone = "neutral" | "info" | "success" | "warning" | "danger";

export function Badge({
  tone = "neutral",
  dot,
  children,
}: {
  tone?: Tone;
  dot?: boolean;
  children: ReactNode;
}) {
  return (
    <span className={styles.badge} data-tone={tone} data-dot={dot || undefined}>
      {children}
    </span>
  );
}

const STATE_TONES: Record<string, Tone> = {
  running: "success",
  starting: "info",
  suspending: "info",
  resuming: "info",
  paused: "warning",
  failed: "danger",
  unreachable: "danger",
};

/** A sandbox's state. One that a later release adds is shown as neutral. */
export function StateBadge({ state }: { state: string }) {
  return (
    <Badge tone={STATE_TONES[state]} dot>
      {capitalize(state)}
    </Badge>
  );
}

/** Labels as `name=value`. With `max`, they stay on one line, and the rest are counted. */
export function Labels({ labels, max }: { labels: Record<string, string>; max?: number }) {
  const all = Object.entries(labels).map(([name, value]) => `${name}=${value}`);
  const hidden = all.slice(max ?? all.length);
  return (
    <span className={styles.labels} data-wrap={max === undefined || undefined}>
      {all.slice(0, max).map((label) => (
        <span key={label} className={`${styles.label} truncate`} title={label}>
          {label}
        </span>
      ))}
      {hidden.length > 0 && (
        <span className={styles.label} title={hidden.join("\n")}>
          +{hidden.length}
        </span>
      )}
    </span>
  );
}
