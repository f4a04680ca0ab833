import type { models } from "@coppice/sdk";
import { useVirtualizer } from "@tanstack/react-virtual";
import { ArrowDown } from "lucide-react";
import { useLayoutEffect, useMemo, useRef } from "react";
import { formatDuration } from "../format";
import { Button, Spinner } from "../ui";
import styles from "./LogLines.module.css";
import { secondsBetween } from "./labels";

const LINE_HEIGHT = 20;

interface Props {
  lines: readonly models.BuildLine[];
  endedAt: string | null | undefined;
}

/** A build's log, which stays at its end until the user scrolls up. Only the lines in view exist. */
export function LogLines({ lines, endedAt }: Props) {
  const scroller = useRef<HTMLDivElement>(null);
  const virtualizer = useVirtualizer({
    count: lines.length,
    getScrollElement: () => scroller.current,
    estimateSize: () => LINE_HEIGHT,
    overscan: 20,
    paddingStart: 8,
    paddingEnd: 8,
    anchorTo: "end",
    followOnAppend: true,
    scrollEndThreshold: 2 * LINE_HEIGHT,
    useFlushSync: false,
  });
  useLayoutEffect(() => virtualizer.scrollToEnd(), [virtualizer]);

  const stepEnds = useMemo(() => {
    const steps = lines.filter(({ kind }) => kind === "step");
    return new Map(steps.map((step, index) => [step, steps[index + 1]?.at ?? endedAt]));
  }, [lines, endedAt]);

  return (
    <div className={styles.log}>
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it. */}
      <div ref={scroller} role="log" aria-live="off" aria-label="Build log" tabIndex={0}>
        <div style={{ height: virtualizer.getTotalSize() }}>
          {virtualizer.getVirtualItems().map(({ index, start }) => {
            const line = lines[index] as models.BuildLine;
            const end = stepEnds.get(line);
            return (
              <div
                key={index}
                ref={virtualizer.measureElement}
                data-index={index}
                data-kind={line.kind}
                className={styles.line}
                style={{ top: start }}
              >
                <span>{line.text}</span>
                {line.line != null && <small>line {line.line}</small>}
                {line.kind === "step" &&
                  (end ? (
                    <small>{formatDuration(secondsBetween(line.at, end))}</small>
                  ) : (
                    <Spinner />
                  ))}
              </div>
            );
          })}
        </div>
      </div>
      {(virtualizer.range?.endIndex ?? lines.length) < lines.length - 10 && (
        <Button
          size="sm"
          icon={ArrowDown}
          className={styles.jump}
          onClick={() => virtualizer.scrollToEnd()}
        >
          Go to the end
        </Button>
      )}
    </div>
  );
}
