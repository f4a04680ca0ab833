import { formatNumber } from "../format";
import { Meter, Muted, Stat } from "../ui";
import styles from "./cluster.module.css";

interface ShareProps {
  label: string;
  used: number;
  /** Null or undefined if there is none. */
  limit: number | null | undefined;
  format?: (value: number) => string;
}

/** How much of a limit is used, for a table's cell. */
export function Share({ label, used, limit, format = formatNumber }: ShareProps) {
  if (limit == null) return format(used);
  return (
    <div className={styles.share}>
      <span className="truncate">
        {format(used)} <Muted>of {format(limit)}</Muted>
      </span>
      <Meter label={label} value={used} max={limit} />
    </div>
  );
}

/** The same as a tile. */
export function ShareStat({ label, used, limit, format = formatNumber }: ShareProps) {
  const detail = limit != null && `of ${format(limit)}`;
  return (
    <Stat label={label} value={format(used)} detail={detail} used={used} limit={limit ?? null} />
  );
}
