import { useVirtualizer } from "@tanstack/react-virtual";
import { useMemo, useRef } from "react";
import { plural } from "../format";
import { escapeControls } from "./escape";
import styles from "./PatchLines.module.css";
import { type Gap, type Line, type LinePair, sideBySide, splitAtChange } from "./patch";

const LINE_HEIGHT = 20;
/** A longer line, as in a minified file, is cut, since laying it out could take seconds. */
const LINE_CHARACTERS = 2000;
const MARKS = { context: " ", added: "+", removed: "−" };

/** A patch's lines, in one column or two. Only those near the view are rendered. */
export function PatchLines({ rows: lines, split }: { rows: (Line | Gap)[]; split: boolean }) {
  const rows = useMemo(() => (split ? sideBySide(lines) : lines), [lines, split]);
  const scroller = useRef<HTMLElement>(null);
  const virtualizer = useVirtualizer({
    count: rows.length,
    getScrollElement: () => scroller.current,
    estimateSize: () => LINE_HEIGHT,
    overscan: 20,
    useFlushSync: false,
  });
  const last = lines.findLast((line) => line.kind !== "gap");
  const digits = String(Math.max(last?.before ?? 0, last?.after ?? 0) + 1).length;

  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it.
    <section ref={scroller} aria-label="Changed lines" tabIndex={0} className={styles.lines}>
      <div style={{ height: virtualizer.getTotalSize(), ["--digits" as string]: digits }}>
        {virtualizer.getVirtualItems().map(({ index, start }) => (
          <div
            key={index}
            ref={virtualizer.measureElement}
            data-index={index}
            className={styles.row}
            style={{ top: start }}
          >
            <Cells row={rows[index] as Line | LinePair | Gap} />
          </div>
        ))}
      </div>
    </section>
  );
}

function Cells({ row }: { row: Line | LinePair | Gap }) {
  switch (row.kind) {
    case "gap":
      return <div className={styles.gap}>{plural(row.lines, "unchanged line")}</div>;
    case "pair":
      return (
        <>
          <LineCell line={row.before} sides={["before"]} />
          <LineCell line={row.after} sides={["after"]} />
        </>
      );
    default:
      return <LineCell line={row} sides={["before", "after"]} />;
  }
}

function LineCell({ line, sides }: { line: Line | undefined; sides: ("before" | "after")[] }) {
  if (!line) return <div className={styles.line} data-kind="absent" />;
  const cut = line.text.length - LINE_CHARACTERS;
  return (
    <div className={styles.line} data-kind={line.kind}>
      {sides.map((side) => (
        <span key={side} className={styles.number}>
          {line[side]}
        </span>
      ))}
      <span className={styles.mark}>{MARKS[line.kind]}</span>
      <span className={styles.text}>
        <LineText line={line} />
        {cut > 0 && <em>and {plural(cut, "more character")}</em>}
        {line.unterminated && <em>no line break at the end</em>}
      </span>
    </div>
  );
}

/** Marks the part of a line that differs from the line that it replaced, or was replaced by. */
function LineText({ line }: { line: Line }) {
  const shown = ({ text }: Line) => escapeControls(text.slice(0, LINE_CHARACTERS));
  if (!line.counterpart) return shown(line);
  const [start, changed, end] = splitAtChange(shown(line), shown(line.counterpart));
  if (!(start + end).trim()) return shown(line);
  return (
    <>
      {start}
      {changed && <mark>{changed}</mark>}
      {end}
    </>
  );
}
