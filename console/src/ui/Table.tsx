import { useWindowVirtualizer } from "@tanstack/react-virtual";
import { type Key, type ReactNode, useLayoutEffect, useRef, useState } from "react";
import { Link } from "wouter";
import { Menu, type MenuItem } from "./Menu";
import styles from "./Table.module.css";

export interface Column<T> {
  header: string;
  cell: (row: T) => ReactNode;
  /** Columns without a width share what the others leave. */
  width?: string;
  align?: "end";
  /** Leaves the column out where the table is narrow, as on a phone. */
  optional?: boolean;
  /** Keeps the header for screen readers only. */
  hideHeader?: boolean;
  /** A control that stands in the header's place, such as a checkbox for all rows. */
  headerControl?: ReactNode;
}

export interface TableProps<T> {
  label: string;
  rows: readonly T[];
  rowKey: (row: T, index: number) => Key;
  columns: readonly (Column<T> | false)[];
  isSelected?: (row: T) => boolean;
}

const ROW_HEIGHT = 44;
/** A table up to this long is rendered whole, so that the browser's own search finds every row. */
const MAX_PLAIN_ROWS = 100;

/** Which rows to render, and how many pixels stand for those above and below them. */
function useVisibleRows(count: number) {
  const body = useRef<HTMLTableSectionElement>(null);
  const enabled = count > MAX_PLAIN_ROWS;
  const [scrollMargin, setScrollMargin] = useState(0);
  useLayoutEffect(() => {
    if (!enabled || !body.current) return;
    setScrollMargin(Math.round(body.current.getBoundingClientRect().top + scrollY));
  });
  const items = useWindowVirtualizer({
    count,
    enabled,
    scrollMargin,
    estimateSize: () => ROW_HEIGHT,
    overscan: 20,
  }).getVirtualItems();
  const start = items[0]?.index ?? 0;
  const end = enabled ? start + items.length : count;
  return { body, start, end, above: start * ROW_HEIGHT, below: (count - end) * ROW_HEIGHT };
}

function Spacer({ height }: { height: number }) {
  // biome-ignore lint/a11y/noAriaHiddenOnFocusable: a row cannot take the focus.
  return height > 0 && <tr aria-hidden="true" style={{ height }} />;
}

/** Rows of one line each. A long table renders only the rows that are near the screen. */
export function Table<T>({ label, rows, rowKey, columns, isSelected }: TableProps<T>) {
  const shown = columns.filter((column) => column !== false);
  const { body, start, end, above, below } = useVisibleRows(rows.length);
  const layout = (column: Column<T>) => ({
    "data-align": column.align,
    "data-optional": column.optional || undefined,
    "data-control": column.hideHeader || undefined,
  });

  return (
    <div className={styles.container}>
      <table className={styles.table} aria-label={label} aria-rowcount={rows.length + 1}>
        <thead>
          <tr aria-rowindex={1}>
            {shown.map((column) => (
              <th
                key={column.header}
                scope="col"
                style={{ width: column.width }}
                {...layout(column)}
              >
                <span className={column.hideHeader ? "sr-only" : undefined}>{column.header}</span>
                {column.headerControl}
              </th>
            ))}
          </tr>
        </thead>
        <tbody ref={body}>
          <Spacer height={above} />
          {rows.slice(start, end).map((row, index) => (
            <tr
              key={rowKey(row, start + index)}
              aria-rowindex={start + index + 2}
              data-selected={isSelected?.(row) || undefined}
              style={{ height: ROW_HEIGHT }}
            >
              {shown.map((column) => (
                <td key={column.header} {...layout(column)}>
                  {column.cell(row)}
                </td>
              ))}
            </tr>
          ))}
          <Spacer height={below} />
        </tbody>
      </table>
    </div>
  );
}

/** A row's main link. A click anywhere on the row, but on another control, follows it. */
export function RowLink({ href, children }: { href: string; children: ReactNode }) {
  return (
    <Link href={href} className={styles.rowLink}>
      {children}
    </Link>
  );
}

/** A table's last column, with each row's actions. `name` tells a screen reader which row. */
export function menuColumn<T>(
  name: (row: T) => string,
  items: (row: T) => readonly (MenuItem | false)[],
): Column<T> {
  return {
    header: "Actions",
    hideHeader: true,
    width: "44px",
    align: "end",
    cell: (row) => <Menu label={`Actions for ${name(row)}`} items={items(row)} />,
  };
}
