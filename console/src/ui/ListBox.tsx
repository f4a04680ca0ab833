import { defaultRangeExtractor, useVirtualizer } from "@tanstack/react-virtual";
import {
  type KeyboardEvent,
  type ReactNode,
  useEffect,
  useEffectEvent,
  useId,
  useRef,
} from "react";
import styles from "./ListBox.module.css";

export interface ListBoxProps<T> {
  label: string;
  items: readonly T[];
  itemKey: (item: T) => string | number;
  rowHeight: number;
  selected: T | undefined;
  /** A move by keyboard has `replace`, since it should not fill the browser's history. */
  onSelect: (item: T, options: { replace: boolean }) => void;
  /** Called for Enter and for a double click. */
  onOpen?: (item: T) => void;
  /** Called with the indexes of the first and the last item in view, whenever they change. */
  onRange?: (first: number, last: number) => void;
  children: (item: T, index: number) => ReactNode;
}

/**
 * A list of which one item is selected, by pointer or by the arrow keys. It fills its parent and
 * renders only the rows near the view, so it may have any length.
 */
export function ListBox<T>({
  label,
  items,
  itemKey,
  rowHeight,
  selected,
  onSelect,
  onOpen,
  onRange,
  children,
}: ListBoxProps<T>) {
  const id = useId();
  const scroller = useRef<HTMLDivElement>(null);
  const current = selected === undefined ? -1 : items.indexOf(selected);
  const virtualizer = useVirtualizer({
    count: items.length,
    getScrollElement: () => scroller.current,
    estimateSize: () => rowHeight,
    overscan: 8,
    paddingStart: 4,
    paddingEnd: 4,
    // A screen reader needs the selected row even when it is out of view.
    rangeExtractor: (range) =>
      [...new Set([...defaultRangeExtractor(range), Math.max(current, 0)])].sort((a, b) => a - b),
  });

  // Rows that come or go above the selected one must not pull the user back to it.
  const selectedKey = selected === undefined ? undefined : itemKey(selected);
  const reveal = useEffectEvent(() => virtualizer.scrollToIndex(current));
  useEffect(() => {
    if (selectedKey !== undefined) reveal();
  }, [selectedKey]);

  const rows = virtualizer.getVirtualItems();
  const { startIndex = 0, endIndex = -1 } = virtualizer.range ?? {};
  useEffect(() => onRange?.(startIndex, endIndex), [onRange, startIndex, endIndex]);

  function onKeyDown(event: KeyboardEvent) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter" && selected !== undefined) return onOpen?.(selected);
    const page = Math.max(endIndex - startIndex, 1);
    const to = {
      ArrowDown: current + 1,
      ArrowUp: current - 1,
      PageDown: current + page,
      PageUp: current - page,
      Home: 0,
      End: items.length - 1,
    }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    const item = items[Math.min(Math.max(to, 0), items.length - 1)];
    if (item !== undefined) onSelect(item, { replace: true });
  }

  return (
    <div
      ref={scroller}
      role="listbox"
      aria-label={label}
      aria-activedescendant={current >= 0 ? `${id}-${current}` : undefined}
      tabIndex={0}
      className={styles.list}
      onKeyDown={onKeyDown}
    >
      <div style={{ height: virtualizer.getTotalSize() }}>
        {rows.map(({ index, start }) => {
          const item = items[index] as T;
          return (
            // biome-ignore lint/a11y/useKeyWithClickEvents: the list handles the keys.
            // biome-ignore lint/a11y/useFocusableInteractive: the list keeps the focus.
            <div
              key={itemKey(item)}
              id={`${id}-${index}`}
              role="option"
              aria-selected={index === current}
              aria-posinset={index + 1}
              aria-setsize={items.length}
              style={{ top: start, height: rowHeight }}
              onClick={() => onSelect(item, { replace: index === current })}
              onDoubleClick={() => onOpen?.(item)}
            >
              {children(item, index)}
            </div>
          );
        })}
      </div>
    </div>
  );
}
