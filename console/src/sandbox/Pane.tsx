import type { ReactNode } from "react";
import styles from "./Pane.module.css";

/** A card that takes all the height that it is given, under a bar of controls. */
export function Pane({
  label,
  bar,
  children,
}: {
  label: string;
  bar?: ReactNode;
  children: ReactNode;
}) {
  return (
    <section aria-label={label} className={styles.pane}>
      {bar && <div className={styles.bar}>{bar}</div>}
      <div className={styles.body}>{children}</div>
    </section>
  );
}
