/** Reading a sandbox's steps. */

import type { Client, models } from "@coppice/sdk";
import { queryOptions, useQuery } from "@tanstack/react-query";
import { useEffect, useState } from "react";
import { useClient } from "../api";

/** No event announces a step, so the list is polled: a long one less often. */
const POLL_MS = 1500;
const POLL_MS_PER_STEP = 5;
/** Counting is a diff for each step, and shares a tenant's few disk readers with the open diff. */
const COUNTED_AT_ONCE = 6;
const COUNT_DELAY_MS = 300;

export interface Timeline {
  /** Oldest first. */
  steps: models.Step[];
  /** Whether the leader or the sandbox's worker did not answer, so that steps may be missing. */
  partial: boolean;
}

export function timelineQuery(client: Client, sandboxId: string) {
  return queryOptions({
    queryKey: ["sandbox", sandboxId, "timeline"],
    async queryFn({ signal }) {
      const timeline: Timeline = { steps: [], partial: false };
      const pager = client.sandboxes.timeline(sandboxId, { pageSize: 1000, signal });
      for await (const { items, partial = false } of pager.pages()) {
        timeline.steps.push(...items);
        timeline.partial ||= partial;
      }
      return timeline;
    },
    staleTime: 0,
  });
}

/** A sandbox's steps, kept current. */
export function useTimeline(sandbox: models.Sandbox) {
  return useQuery({
    ...timelineQuery(useClient(), sandbox.id),
    refetchInterval: ({ state }) =>
      sandbox.state !== "deleted" && POLL_MS + POLL_MS_PER_STEP * (state.data?.steps.length ?? 0),
  });
}

/** How many files each step changed, by its number. Only the steps in view are counted. */
export function useFileCounts(sandboxId: string, inView: readonly models.Step[]) {
  const client = useClient();
  const [counts, setCounts] = useState<ReadonlyMap<number, number | null>>(new Map());
  const isDue = (step: models.Step) => step.state === "saved" && !counts.has(step.number);
  const batch = inView.slice(0, inView.findLastIndex(isDue) + 1).slice(-COUNTED_AT_ONCE);
  const cursor = batch.find(isDue)?.number;
  const pageSize = batch.length - batch.findIndex(isDue);

  useEffect(() => {
    if (cursor === undefined) return;
    const stop = new AbortController();
    const timer = setTimeout(async () => {
      const options = { files_changed: true, pageSize, signal: stop.signal };
      const pager = client.sandboxes.timeline(sandboxId, options);
      // The counts are an extra, and the list's own query reports whatever fails both.
      const page = await pager.page(String(cursor)).catch(() => undefined);
      const saved = page?.items.filter((step) => step.state === "saved") ?? [];
      const found = saved.map((step) => [step.number, step.files_changed ?? null] as const);
      if (found.length > 0) setCounts((known) => new Map([...known, ...found]));
    }, COUNT_DELAY_MS);
    return () => {
      clearTimeout(timer);
      stop.abort();
    };
  }, [client, sandboxId, cursor, pageSize]);

  return counts;
}

/** The steps that an undo takes back in order to reach the moment before step `first`. */
export function stepsFrom(steps: readonly models.Step[], first: number): models.Step[] {
  return steps.filter((step) => !step.undone && step.number >= first);
}

/** How many seconds its command took, once it has ended. */
export function durationOf(step: models.Step): number | undefined {
  if (step.reason == null || step.reason === "lost") return undefined;
  return Math.max(Date.parse(step.at) - Date.parse(step.started_at), 0) / 1000;
}
