import type { models } from "@coppice/sdk";
import { Download, OctagonX, Play, Square, SquareChevronRight } from "lucide-react";
import { useState } from "react";
import { useLocation, useRoute } from "wouter";
import { useAction, useCan, useClient, useIdempotentPost } from "../../api";
import { escapeControls } from "../../diff/escape";
import { saveBlob } from "../../files/save";
import { formatBytes } from "../../format";
import {
  Badge,
  Button,
  ButtonLink,
  CopyButton,
  Empty,
  Menu,
  Muted,
  QueryView,
  Row,
  Time,
  useConfirm,
} from "../../ui";
import { Screen } from "../output/Screen";
import { Pane } from "../Pane";
import { isTerminal } from "../terminal/shell";
import { CommandList } from "./CommandList";
import styles from "./Commands.module.css";
import { commandLine, mayBeCut, outcome, useCommands, useRefreshCommands } from "./command";

/** With no command in the URL it shows the latest, so it keeps up with an agent at work. */
export default function CommandsTab({ sandbox }: { sandbox: models.Sandbox }) {
  const [, params] = useRoute("/sandboxes/:id/commands/:command");
  const can = useCan();
  const commands = useCommands(sandbox);
  const empty = (
    <Pane label="Commands">
      <Empty icon={SquareChevronRight} title="No commands yet">
        Each command that runs in this sandbox appears here, with its output as it is printed.
      </Empty>
    </Pane>
  );

  return (
    <>
      {can("use") && sandbox.state === "running" && <RunForm sandbox={sandbox} />}
      <QueryView query={commands} empty={empty}>
        {(commands) => {
          const shown = params ? commands.find(({ id }) => id === params.command) : commands[0];
          return (
            <div className={styles.split}>
              <CommandList sandbox={sandbox} commands={commands} shown={shown} pinned={!!params} />
              {shown ? (
                <CommandPane sandbox={sandbox} command={shown} />
              ) : (
                <Pane label="Command">
                  <Empty title="There is no such command">
                    A sandbox remembers only its last 1,024 commands.
                  </Empty>
                </Pane>
              )}
            </div>
          );
        }}
      </QueryView>
    </>
  );
}

function RunForm({ sandbox }: { sandbox: models.Sandbox }) {
  const client = useClient();
  const [, navigate] = useLocation();
  const refresh = useRefreshCommands(sandbox);
  const post = useIdempotentPost();
  const [text, setText] = useState("");
  const list = `/sandboxes/${sandbox.id}/commands`;
  const run = useAction(async (command: string) => {
    const request = { command, generation: sandbox.generation };
    await post(request, (options) => client.commands.start(sandbox.id, { ...request, ...options }));
    // The user may have gone elsewhere while the command started.
    if (location.pathname.includes(list)) navigate(list, { replace: true });
    setText((typed) => (typed === command ? "" : typed));
    await refresh();
  });
  return (
    <form
      className={styles.run}
      onSubmit={(event) => {
        event.preventDefault();
        if (!run.isPending) run.mutate(text);
      }}
    >
      <input
        className="mono"
        aria-label="Command to run"
        placeholder="Run a command, such as ls -la"
        required
        autoCapitalize="off"
        autoComplete="off"
        spellCheck={false}
        value={text}
        onChange={({ target }) => setText(target.value)}
      />
      <Button type="submit" variant="primary" icon={Play} busy={run.isPending}>
        Run
      </Button>
    </form>
  );
}

function CommandPane({ sandbox, command }: { sandbox: models.Sandbox; command: models.Command }) {
  const client = useClient();
  const can = useCan();
  const confirm = useConfirm();
  const refresh = useRefreshCommands(sandbox);
  const line = commandLine(command);
  const { text, tone } = outcome(command);
  const stoppable = can("use") && sandbox.state === "running" && command.state === "running";
  const signal = (name: string) =>
    client.commands.signal(sandbox.id, command.id, name, { generation: sandbox.generation });
  const interrupt = useAction(() => signal("INT"));

  const download = useAction(async () => {
    const parts: BlobPart[] = [];
    const history = { history: true, reconnectSeconds: 0 };
    for await (const event of await client.commands.events(sandbox.id, command.id, history)) {
      if (event.type === "gap") parts.push(`[${formatBytes(event.bytes)} was not kept]\n`);
      else if (event.type !== "exit") parts.push(event.data.slice());
    }
    saveBlob(new Blob(parts), `${command.id}.log`);
  });

  function kill() {
    confirm({
      title: "Kill this command?",
      body: "It ends at once, with every process that it started. What they have not written to disk is lost.",
      submit: "Kill",
      run: () => signal("KILL"),
    });
  }

  const bar = (
    <>
      <Row gap={12}>
        <Badge tone={tone} dot>
          {text}
        </Badge>
        <Muted>
          Started <Time at={command.started_at} />
          <span className={styles.size}> · {formatBytes(command.output_bytes)} of output</span>
        </Muted>
      </Row>
      <Row gap={4}>
        {stoppable && isTerminal(command) && (
          <ButtonLink size="sm" href={`/sandboxes/${sandbox.id}/terminal/${command.id}`}>
            Open the terminal
          </ButtonLink>
        )}
        {stoppable && !isTerminal(command) && (
          <Button
            size="sm"
            icon={Square}
            busy={interrupt.isPending}
            onClick={() => interrupt.mutate()}
          >
            Interrupt
          </Button>
        )}
        {mayBeCut(command) ? (
          <Badge tone="warning">Shown up to about 1 KiB</Badge>
        ) : (
          <CopyButton text={line} label="Copy the command" />
        )}
        <Menu
          label="Actions for this command"
          items={[
            command.state === "ended" && {
              label: "Download the output",
              icon: Download,
              onSelect: () => download.mutate(),
            },
            stoppable && { label: "Kill", icon: OctagonX, danger: true, onSelect: kill },
          ]}
        />
      </Row>
    </>
  );
  return (
    <Pane label="Command" bar={bar}>
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: a long script scrolls. */}
      <pre className={styles.line} tabIndex={0}>
        {line.split("\n").map(escapeControls).join("\n")}
      </pre>
      <Screen sandbox={sandbox} commandId={command.id} pty={isTerminal(command)} onExit={refresh} />
    </Pane>
  );
}
