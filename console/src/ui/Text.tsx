import type { ReactNode } from "react";
import { formatDuration, formatTime } from "../format";
import { CopyButton } from "./Button";
import { Notice } from "./States";
import { Store, useStore } from "./store";
import styles from "./Text.module.css";

export function Muted({ children }: { children: ReactNode }) {
  return <span className={styles.muted}>{children}</span>;
}

/** One timer serves every relative time on the page. */
const ticks = new Store(0);
setInterval(() => ticks.set(ticks.get() + 1), 5000);

function relative(at: string): string {
  const seconds = (Date.parse(at) - Date.now()) / 1000;
  if (Math.abs(seconds) < 5) return "just now";
  const duration = formatDuration(Math.abs(seconds), 1);
  return seconds > 0 ? `in ${duration}` : `${duration} ago`;
}

/** A time relative to now, which keeps itself current. Its tooltip has the exact time. */
export function Time({ at }: { at: string | null | undefined }) {
  useStore(ticks);
  if (!at) return <Muted>—</Muted>;
  return (
    <time dateTime={at} title={formatTime(at)} className={styles.time}>
      {relative(at)}
    </time>
  );
}

export function Id({ value }: { value: string }) {
  return (
    <span className={styles.id}>
      <code className="truncate">{value}</code>
      <CopyButton text={value} label={`Copy ${value}`} />
    </span>
  );
}

export function CodeBlock({ code, label = "code" }: { code: string; label?: string }) {
  return (
    <div className={styles.code}>
      <pre>{code}</pre>
      <CopyButton text={code} label={`Copy ${label}`} />
    </div>
  );
}

/** A secret that the server gives out only when it is made. */
export function ShownOnce({ secret }: { secret: string }) {
  return (
    <>
      <CodeBlock code={secret} label="the secret" />
      <Notice tone="warning">Copy it now. It is never shown again.</Notice>
    </>
  );
}
