import { useRef, useState } from "react";

/** Which rows are ticked. A row that leaves the list is no longer selected, so no action hits it. */
export function useSelection<T extends { id: string }>(rows: readonly T[]) {
  const [ids, setIds] = useState<ReadonlySet<string>>(new Set());
  const anchor = useRef<string>(undefined);

  /** With `extend`, every row from the one that was last clicked changes too. */
  function toggle(row: T, extend: boolean) {
    const to = rows.indexOf(row);
    const last = extend ? rows.findIndex(({ id }) => id === anchor.current) : -1;
    const from = last < 0 ? to : last;
    const next = new Set(ids);
    for (const { id } of rows.slice(Math.min(from, to), Math.max(from, to) + 1)) {
      if (ids.has(row.id)) next.delete(id);
      else next.add(id);
    }
    anchor.current = row.id;
    setIds(next);
  }

  return {
    selected: rows.filter(({ id }) => ids.has(id)),
    has: (row: T) => ids.has(row.id),
    toggle,
    selectAll: () => setIds(new Set(rows.map(({ id }) => id))),
    clear: () => setIds(new Set()),
  };
}
