import type { Client, CommandEvents, models, StreamOptions } from "@coppice/sdk";
import { useEffect, useMemo, useState } from "react";
import { errorCode, isTransient, useClient } from "../../api";
import { useVisible } from "../../ui/visibility";
import type { Emulator } from "./emulator";

export type OutputStatus =
  | { phase: "connecting" | "reconnecting" | "following" }
  | { phase: "ended"; exit: models.Exit; bytes: number }
  | { phase: "failed"; error: unknown; retry: () => void };

/** The errors which only say that a command cannot go on until its sandbox does. */
const STOPPED = ["sandbox_paused", "sandbox_suspended"];
/** The SDK restores a stream that breaks. One that could not be opened is tried again this often. */
const RETRY_MS = 3000;
/** How long events may be read without letting the page draw and take input. */
const TIME_SLICE_MS = 20;

/** Asks the guest only while it runs, so that looking at output never wakes a sandbox. */
async function openEvents(
  client: Client,
  [sandbox, command]: [string, string],
  running: boolean,
  options: StreamOptions,
): Promise<CommandEvents> {
  try {
    if (running) return await client.commands.events(sandbox, command, options);
  } catch (error) {
    // A guest does not know the commands that were undone, or that ran before it was restarted.
    if (errorCode(error) !== "not_found") throw error;
  }
  return client.commands.events(sandbox, command, { ...options, history: true });
}

/**
 * Writes a command's output to an emulator, which must be new for each command and generation.
 *
 * A hidden tab lets go of its stream, which would otherwise keep the sandbox awake and use one of
 * the browser's few connections. It continues from the same byte when it is shown again.
 */
export function useCommandOutput(
  sandbox: models.Sandbox,
  commandId: string,
  emulator: Emulator | undefined,
): OutputStatus {
  const client = useClient();
  const visible = useVisible();
  const running = sandbox.state === "running";
  const [status, setStatus] = useState<OutputStatus>({ phase: "connecting" });
  const progress = useMemo(
    () => emulator && { emulator, after: undefined as string | undefined, bytes: 0, ended: false },
    [emulator],
  );

  useEffect(() => {
    if (!progress || progress.ended || !visible) return;
    const controller = new AbortController();
    const { signal } = controller;

    const follow = async () => {
      const events = await openEvents(client, [sandbox.id, commandId], running, {
        signal,
        after: progress.after,
        reconnectSeconds: Infinity,
        onDisconnect: () => setStatus({ phase: "reconnecting" }),
        onReconnect: () => setStatus({ phase: "following" }),
      });
      setStatus({ phase: "following" });
      let yieldAt = performance.now() + TIME_SLICE_MS;
      for await (const event of events) {
        if (signal.aborted) return;
        progress.after = event.id;
        if (event.type === "exit") {
          progress.ended = true;
          setStatus({ phase: "ended", exit: event, bytes: progress.bytes });
        } else if (event.type === "gap") {
          progress.emulator.writeGap(event.bytes);
          progress.bytes += event.bytes;
        } else {
          progress.emulator.write(event.data, progress.bytes < events.start.output_bytes);
          progress.bytes += event.data.length;
        }
        if (performance.now() < yieldAt) continue;
        await new Promise((resolve) => setTimeout(resolve));
        yieldAt = performance.now() + TIME_SLICE_MS;
      }
    };
    let timer: ReturnType<typeof setTimeout> | undefined;
    const attempt = () => {
      clearTimeout(timer);
      if (signal.aborted) return;
      setStatus({ phase: "connecting" });
      follow().catch((error) => {
        if (signal.aborted) return;
        if (isTransient(error)) timer = setTimeout(attempt, RETRY_MS);
        const stopped = STOPPED.includes(errorCode(error) ?? "");
        setStatus(stopped ? { phase: "following" } : { phase: "failed", error, retry: attempt });
      });
    };
    attempt();
    return () => controller.abort();
  }, [client, sandbox.id, commandId, progress, running, visible]);

  return status;
}
