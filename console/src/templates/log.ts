/** Follows a build's log. */

import type { models } from "@coppice/sdk";
import { useEffect, useEffectEvent, useRef, useState } from "react";
import { useClient } from "../api";
import { escapeControls } from "../diff/escape";
import { useVisible } from "../ui/visibility";

/** Lines reach the page in batches, so that a fast build costs few renders. */
const BATCH_MS = 100;
// biome-ignore lint/suspicious/noControlCharactersInRegex: it matches a terminal's sequences.
const TERMINAL_SEQUENCE = /\x1b\[[0-?]*[ -/]*[@-~]/g;

export interface BuildLog {
  /** The server bounds a log's size, so every line is kept. */
  lines: readonly models.BuildLine[];
  ended: boolean;
  error?: unknown;
}

/** A build's log so far, and a function that goes on after an error. `onEnd` runs once it is whole. */
export function useBuildLog(id: string, onEnd: () => void): [BuildLog, retry: () => void] {
  const [client, visible] = [useClient(), useVisible()];
  const [log, setLog] = useState<BuildLog>({ lines: [], ended: false });
  const [attempt, setAttempt] = useState(0);
  /** What has been read, so that a new stream goes on from there. Each build needs its own. */
  const read = useRef({
    lines: [] as models.BuildLine[],
    after: undefined as string | undefined,
  }).current;
  const ended = useEffectEvent(onEnd);

  // biome-ignore lint/correctness/useExhaustiveDependencies: each attempt opens a new stream.
  useEffect(() => {
    if (!visible || log.ended) return;
    const stop = new AbortController();
    let batch: ReturnType<typeof setTimeout> | undefined;
    const show = (state: Partial<BuildLog> = {}) => {
      clearTimeout(batch);
      batch = undefined;
      if (!stop.signal.aborted) setLog({ lines: [...read.lines], ended: false, ...state });
    };
    const follow = async () => {
      const options = { signal: stop.signal, after: read.after, reconnectSeconds: Infinity };
      for await (const event of await client.builds.events(id, options)) {
        if (stop.signal.aborted) return;
        if (event.type !== "line") continue;
        const text = escapeControls(event.line.text.replace(TERMINAL_SEQUENCE, ""));
        read.lines.push({ ...event.line, text });
        read.after = event.id;
        batch ??= setTimeout(show, BATCH_MS);
      }
      show({ ended: true });
      ended();
    };
    show();
    follow().catch((error) => show({ error }));
    return () => stop.abort();
  }, [client, id, read, visible, log.ended, attempt]);

  return [log, () => setAttempt(attempt + 1)];
}
