import type { models } from "@coppice/sdk";
import { Plus, SquareTerminal, X } from "lucide-react";
import { useEffect, useRef } from "react";
import { Link, Redirect, useLocation, useRoute } from "wouter";
import { useAction, useCan, useClient } from "../../api";
import { Badge, Button, Empty, IconButton, Loading, QueryView, Row, useConfirm } from "../../ui";
import { outcome, useCommands, useRefreshCommands } from "../commands/command";
import { NotRunning } from "../NotRunning";
import { Screen } from "../output/Screen";
import { Pane } from "../Pane";
import { isTerminal, startTerminal } from "./shell";
import styles from "./TerminalTab.module.css";

export default function TerminalTab({ sandbox }: { sandbox: models.Sandbox }) {
  const [, params] = useRoute("/sandboxes/:id/terminal/:command");
  const commands = useCommands(sandbox);
  // What an earlier visit left in the cache cannot say whether a terminal is open now.
  const isCurrent = commands.isFetchedAfterMount || commands.isPlaceholderData;
  return (
    <QueryView query={commands}>
      {(all) => {
        const terminals = all.filter(isTerminal).reverse();
        if (params)
          return <Terminals sandbox={sandbox} terminals={terminals} shownId={params.command} />;
        if (!isCurrent) return <Loading />;
        const latest = terminals.findLast(({ state }) => state === "running");
        if (latest) return <Redirect replace to={terminalPath(sandbox, latest.id)} />;
        return (
          <Pane label="Terminals">
            <NoTerminal sandbox={sandbox} />
          </Pane>
        );
      }}
    </QueryView>
  );
}

function terminalPath(sandbox: models.Sandbox, command: string): string {
  return `/sandboxes/${sandbox.id}/terminal/${command}`;
}

function useStartTerminal(sandbox: models.Sandbox, navigation?: { replace: boolean }) {
  const client = useClient();
  const [, navigate] = useLocation();
  const refresh = useRefreshCommands(sandbox);
  return useAction(() => startTerminal(client, sandbox), {
    onSuccess({ id }) {
      void refresh();
      // The user may have gone elsewhere while the shell started.
      if (!location.pathname.includes(`/${sandbox.id}/terminal`)) return;
      navigate(terminalPath(sandbox, id), navigation);
    },
  });
}

function NoTerminal({ sandbox }: { sandbox: models.Sandbox }) {
  const can = useCan();
  const { mutate: start, isPending, isError } = useStartTerminal(sandbox, { replace: true });
  const running = sandbox.state === "running";
  // A terminal is a step of a timeline, and so changes what an agent's next undo takes back.
  // A glance at this tab must not do that.
  const startsByItself = running && can("use") && !sandbox.timeline && !isError;
  const started = useRef(false);
  useEffect(() => {
    if (!startsByItself || started.current) return;
    started.current = true;
    start();
  }, [startsByItself, start]);

  if (startsByItself) return <Loading label="Starting a shell…" />;
  if (!running) return <NotRunning sandbox={sandbox} to="open a terminal" />;
  if (!can("use")) {
    return (
      <Empty icon={SquareTerminal} title="No terminal is open">
        You have read-only access. When someone opens a terminal, you can watch it here.
      </Empty>
    );
  }
  const action = (
    <Button variant="primary" icon={SquareTerminal} busy={isPending} onClick={() => start()}>
      Open a terminal
    </Button>
  );
  return (
    <Empty icon={SquareTerminal} title="No terminal is open" action={action}>
      A terminal keeps running when you reload or leave this page.
      {sandbox.timeline ? " All that you do in it is one step of the timeline." : ""}
    </Empty>
  );
}

function Terminals({
  sandbox,
  terminals,
  shownId,
}: {
  sandbox: models.Sandbox;
  /** Oldest first, with those that have ended, so that each keeps its number. */
  terminals: readonly models.Command[];
  shownId: string;
}) {
  const client = useClient();
  const can = useCan();
  const confirm = useConfirm();
  const refresh = useRefreshCommands(sandbox);
  const start = useStartTerminal(sandbox);
  const shown = terminals.find(({ id }) => id === shownId);
  const usable = can("use") && sandbox.state === "running";
  const ended = shown?.state === "ended";

  function close() {
    confirm({
      title: "Close this terminal?",
      body: "Its shell is killed, with every program that was started from it. What they have not saved is lost.",
      submit: "Close the terminal",
      run: () =>
        client.commands.signal(sandbox.id, shownId, "KILL", { generation: sandbox.generation }),
    });
  }

  const bar = (
    <>
      <nav aria-label="Open terminals" className={styles.terminals}>
        {terminals.map(
          ({ id, state }, index) =>
            (state === "running" || id === shownId) && (
              <Link
                key={id}
                href={terminalPath(sandbox, id)}
                aria-current={id === shownId || undefined}
              >
                <SquareTerminal size={15} />
                Shell {index + 1}
              </Link>
            ),
        )}
      </nav>
      <Row>
        {ended && <Badge dot>Ended · {outcome(shown).text}</Badge>}
        {!ended && !can("use") && <Badge>Read-only</Badge>}
        {!ended && sandbox.state !== "running" && (
          <Badge tone="warning">Waiting for the sandbox to run</Badge>
        )}
        {usable && !ended && (
          <span className={styles.hint}>
            <kbd>Esc</kbd> then <kbd>Tab</kbd> leaves the terminal
          </span>
        )}
        {usable && (
          <Button size="sm" icon={Plus} busy={start.isPending} onClick={() => start.mutate()}>
            New terminal
          </Button>
        )}
        {usable && !ended && (
          <IconButton size="sm" icon={X} label="Close this terminal" onClick={close} />
        )}
      </Row>
    </>
  );
  return (
    <Pane label="Terminals" bar={bar}>
      <Screen sandbox={sandbox} commandId={shownId} pty interactive={can("use")} onExit={refresh} />
    </Pane>
  );
}
