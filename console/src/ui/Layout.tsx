import type { ReactNode } from "react";
import styles from "./Layout.module.css";

export function Stack({ gap = 16, children }: { gap?: number; children: ReactNode }) {
  return (
    <div className={styles.stack} style={{ gap }}>
      {children}
    </div>
  );
}

export function Row({
  gap = 8,
  justify,
  children,
}: {
  gap?: number;
  justify?: "between" | "end";
  children: ReactNode;
}) {
  return (
    <div className={styles.row} style={{ gap }} data-justify={justify}>
      {children}
    </div>
  );
}

/** As many equal columns as fit, each at least `min` pixels wide. */
export function Grid({
  min = 220,
  gap = 16,
  children,
}: {
  min?: number;
  gap?: number;
  children: ReactNode;
}) {
  const gridTemplateColumns = `repeat(auto-fit, minmax(min(${min}px, 100%), 1fr))`;
  return <div style={{ display: "grid", gap, gridTemplateColumns }}>{children}</div>;
}

export function Card({
  title,
  description,
  actions,
  flush,
  children,
}: {
  title?: ReactNode;
  description?: ReactNode;
  actions?: ReactNode;
  /** Leaves out the padding, for a table that reaches the card's edges. */
  flush?: boolean;
  children?: ReactNode;
}) {
  return (
    <section className={styles.card}>
      {(title || actions) && (
        <header>
          <div className={styles.heading}>
            {title && <h2>{title}</h2>}
            {description && <p>{description}</p>}
          </div>
          {actions && <Row>{actions}</Row>}
        </header>
      )}
      <div className={flush ? undefined : styles.padded}>{children}</div>
    </section>
  );
}

/** A bar that turns amber, and then red, as `value` nears `max`. */
export function Meter({ label, value, max }: { label: string; value: number; max: number }) {
  const share = max > 0 ? Math.min(value / max, 1) : 0;
  return (
    // biome-ignore lint/a11y/useSemanticElements: browsers do not let <meter> be styled alike.
    <div
      role="meter"
      aria-label={label}
      aria-valuenow={Math.round(share * 100)}
      className={styles.meter}
      data-tone={share >= 0.95 ? "danger" : share >= 0.8 ? "warning" : "success"}
    >
      <div style={{ width: `${share * 100}%` }} />
    </div>
  );
}

/** One figure. With `used` and `limit`, it also has a meter. */
export function Stat({
  label,
  value,
  detail,
  used,
  limit,
}: {
  label: string;
  value: ReactNode;
  detail?: ReactNode;
  used?: number;
  limit?: number | null;
}) {
  return (
    <div className={styles.stat}>
      <span>{label}</span>
      <p>
        <strong>{value}</strong> {detail && <span>{detail}</span>}
      </p>
      {used !== undefined && limit != null && <Meter label={label} value={used} max={limit} />}
    </div>
  );
}

type Fact = readonly [label: string, value: ReactNode];

/** Names and their values. An item that is not a pair is left out, so `condition && […]` works. */
export function Facts({ items }: { items: readonly (Fact | false | "" | null | undefined)[] }) {
  return (
    <dl className={styles.facts}>
      {items.map(
        (item) =>
          item && (
            <div key={item[0]}>
              <dt>{item[0]}</dt>
              <dd>{item[1] ?? "—"}</dd>
            </div>
          ),
      )}
    </dl>
  );
}
