import type { models } from "@coppice/sdk";
import { useEffect, useEffectEvent, useRef, useState } from "react";
import { errorMessage, useClient } from "../../api";
import { Button, Muted, Spinner, toast, useTheme } from "../../ui";
import { Store, useStore } from "../../ui/store";
import { Emulator, loadFont } from "./emulator";
import { type OutputStatus, useCommandOutput } from "./follow";
import { TerminalInput } from "./input";
import styles from "./Screen.module.css";

export interface ScreenProps {
  sandbox: models.Sandbox;
  commandId: string;
  /** Whether the command runs on a terminal. */
  pty?: boolean;
  /** Whether what the user types goes to the command. */
  interactive?: boolean;
  onExit?: (exit: models.Exit) => void;
}

const SCREEN_READER_KEY = "coppice.screen-reader";
const screenReaderMode = new Store(localStorage.getItem(SCREEN_READER_KEY) === "true");

/** The keys that a phone's keyboard lacks. */
const TOUCH_KEYS = { Esc: "\x1b", Tab: "\t", "Ctrl-C": "\x03", "↑": "\x1b[A", "↓": "\x1b[B" };

/** One command's output in a terminal emulator, which fills its parent. */
export function Screen(props: ScreenProps) {
  // A rollback or an undo replaces the output, so it is then read again from its start.
  const { sandbox, commandId } = props;
  return <ScreenOfGeneration key={`${commandId} ${sandbox.generation}`} {...props} />;
}

function ScreenOfGeneration({ sandbox, commandId, pty = false, interactive, onExit }: ScreenProps) {
  const client = useClient();
  const [parent, emulator] = useEmulator(pty);
  const status = useCommandOutput(sandbox, commandId, emulator);
  const { id, generation } = sandbox;
  const takesInput = interactive && sandbox.state === "running" && status.phase === "following";

  useEffect(() => {
    if (!emulator || !takesInput) return;
    const onError = (error: unknown) =>
      toast(`What you typed may not have arrived: ${errorMessage(error)}`, "danger");
    const target = { sandbox: id, command: commandId, generation };
    emulator.setInput(new TerminalInput(client, target, onError));
    return () => emulator.setInput(undefined);
  }, [client, emulator, takesInput, id, commandId, generation]);

  useEffect(() => {
    if (interactive) emulator?.focus();
  }, [emulator, interactive]);

  const reportExit = useEffectEvent((exit: models.Exit) => onExit?.(exit));
  useEffect(() => {
    if (status.phase === "ended") reportExit(status.exit);
  }, [status]);

  return (
    <div className={styles.screen} data-phase={status.phase}>
      <ScreenReaderSwitch />
      <div className={styles.viewport}>
        <div ref={parent} />
      </div>
      <StatusLine status={status} />
      {takesInput && (
        <div className={styles.keys}>
          {Object.entries(TOUCH_KEYS).map(([name, text]) => (
            <Button key={name} size="sm" onClick={() => emulator?.type(text)}>
              {name}
            </Button>
          ))}
        </div>
      )}
    </div>
  );
}

/** Returns a ref for the emulator's parent, and the emulator once it is open. */
function useEmulator(pty: boolean) {
  const parent = useRef<HTMLDivElement>(null);
  const [emulator, setEmulator] = useState<Emulator>();
  const theme = useTheme();
  const forScreenReader = useStore(screenReaderMode);

  useEffect(() => {
    let opened: Emulator | undefined;
    let cancelled = false;
    void loadFont().then(() => {
      if (cancelled || !parent.current) return;
      opened = new Emulator(parent.current, { label: pty ? "Terminal" : "Output", pty });
      setEmulator(opened);
    });
    return () => {
      cancelled = true;
      opened?.dispose();
    };
  }, [pty]);
  // biome-ignore lint/correctness/useExhaustiveDependencies: the theme decides the colours.
  useEffect(() => emulator?.applyTheme(), [emulator, theme]);
  useEffect(() => emulator?.setScreenReaderMode(forScreenReader), [emulator, forScreenReader]);
  return [parent, emulator] as const;
}

/** It shows only while it has the focus. The mode is off at first, since it slows drawing. */
function ScreenReaderSwitch() {
  const enabled = useStore(screenReaderMode);
  function toggle() {
    localStorage.setItem(SCREEN_READER_KEY, String(!enabled));
    screenReaderMode.set(!enabled);
  }
  return (
    <Button size="sm" className={styles.screenReader} onClick={toggle}>
      Turn {enabled ? "off" : "on"} screen reader support
    </Button>
  );
}

function StatusLine({ status }: { status: OutputStatus }) {
  switch (status.phase) {
    case "connecting":
    case "reconnecting":
      return (
        <div role="status" className={styles.status}>
          <Spinner />
          {status.phase === "connecting" ? "Connecting…" : "The connection broke. Reconnecting…"}
        </div>
      );
    case "failed":
      return (
        <div role="alert" className={styles.status} data-tone="danger">
          {errorMessage(status.error)}
          <Button size="sm" onClick={status.retry}>
            Retry
          </Button>
        </div>
      );
    case "ended":
      return (
        status.bytes === 0 && (
          <div className={styles.silent}>
            <Muted>It printed nothing.</Muted>
          </div>
        )
      );
    default:
      return null;
  }
}
