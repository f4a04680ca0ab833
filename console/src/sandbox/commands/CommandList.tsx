import type { models } from "@coppice/sdk";
import { useVirtualizer } from "@tanstack/react-virtual";
import { useRef } from "react";
import { Link } from "wouter";
import { escapeControls } from "../../diff/escape";
import { plural } from "../../format";
import { ButtonLink, Muted, Time } from "../../ui";
import { Pane } from "../Pane";
import { isTerminal } from "../terminal/shell";
import styles from "./Commands.module.css";
import { commandLine, outcome } from "./command";

const ROW_HEIGHT = 52;

export function CommandList({
  sandbox,
  commands,
  shown,
  pinned,
}: {
  sandbox: models.Sandbox;
  commands: readonly models.Command[];
  shown: models.Command | undefined;
  /** Whether the user chose the command that is shown. Otherwise it is the latest. */
  pinned: boolean;
}) {
  const base = `/sandboxes/${sandbox.id}/commands`;
  const scroller = useRef<HTMLDivElement>(null);
  const virtualizer = useVirtualizer({
    count: commands.length,
    getScrollElement: () => scroller.current,
    estimateSize: () => ROW_HEIGHT,
    overscan: 10,
  });
  const bar = (
    <>
      <h2>{plural(commands.length, "command")}</h2>
      {pinned ? (
        <ButtonLink size="sm" variant="ghost" href={base}>
          Follow the latest
        </ButtonLink>
      ) : (
        <span className={styles.following}>Following the latest</span>
      )}
    </>
  );

  return (
    <Pane label="Commands" bar={bar}>
      <div ref={scroller} className={styles.list}>
        <ol style={{ height: virtualizer.getTotalSize() }}>
          {virtualizer.getVirtualItems().map(({ index, start }) => {
            const command = commands[index];
            if (!command) return null;
            const { text, tone } = outcome(command);
            return (
              <li key={command.id} style={{ top: start, height: ROW_HEIGHT }}>
                <Link href={`${base}/${command.id}`} aria-current={command === shown || undefined}>
                  <code className="truncate">
                    {isTerminal(command)
                      ? "Terminal"
                      : escapeControls(commandLine(command).replace(/\s+/g, " "))}
                  </code>
                  <span>
                    <span data-tone={tone}>{text}</span>
                    <Muted>
                      <Time at={command.started_at} />
                    </Muted>
                  </span>
                </Link>
              </li>
            );
          })}
        </ol>
      </div>
    </Pane>
  );
}
