/**
 * The list of sandboxes, kept up to date without reading it again for each change.
 *
 * The changes that the stream reports are laid over the pages that were read. While the stream is
 * open, a sandbox's latest change is its present state, so a change always wins over a page. When
 * the stream opens, and whenever many changes have piled up, the pages are read again, and the
 * changes from before that are dropped.
 */

import type { models } from "@coppice/sdk";
import { useQueryClient } from "@tanstack/react-query";
import { useMemo, useRef, useState } from "react";
import { refresh, useClient, usePages, useSandboxEvents } from "../api";
import { matches, type SandboxFilter } from "./filter";

type Changes = ReadonlyMap<string, models.Sandbox>;

const PAGE_SIZE = 100;
const MAX_CHANGES = 2000;
/** Changes are shown together at most this often. */
const BATCH_MS = 100;

function merge(
  listed: models.Sandbox[],
  isComplete: boolean,
  changes: Changes,
  filter: SandboxFilter,
): models.Sandbox[] {
  const createdAt = (sandbox: models.Sandbox) => Date.parse(sandbox.created_at);
  const last = listed.at(-1);
  // A sandbox that is older than the last one read belongs to a page that is yet to come.
  const oldest = isComplete || !last ? 0 : createdAt(last);
  const rows = new Map(listed.map((sandbox) => [sandbox.id, sandbox]));
  for (const [id, sandbox] of changes) {
    if (matches(sandbox, filter) && createdAt(sandbox) >= oldest) rows.set(id, sandbox);
    else rows.delete(id);
  }
  return [...rows.values()].sort((a, b) => createdAt(b) - createdAt(a));
}

function useChanges(): Changes {
  const queries = useQueryClient();
  const latest = useRef(new Map<string, models.Sandbox>()).current;
  const [shown, setShown] = useState<Changes>(new Map());
  const batchIsDue = useRef(false);
  const rereads = useRef(0);

  function show() {
    batchIsDue.current = false;
    setShown(new Map(latest));
  }

  async function reread() {
    const earlier = [...latest];
    rereads.current++;
    await refresh(queries, ["sandboxes"]);
    rereads.current--;
    for (const [id, sandbox] of earlier) if (latest.get(id) === sandbox) latest.delete(id);
    show();
  }

  useSandboxEvents((sandbox) => {
    latest.set(sandbox.id, sandbox);
    if (latest.size > MAX_CHANGES && rereads.current === 0) void reread();
    if (!batchIsDue.current) setTimeout(show, BATCH_MS);
    batchIsDue.current = true;
  }, reread);
  return shown;
}

/** The sandboxes that match, newest first. */
export function useLiveSandboxes(filter: SandboxFilter) {
  const client = useClient();
  const query = usePages(
    ["sandboxes", filter],
    (cursor, signal) =>
      client.sandboxes
        .list({
          search: filter.search || undefined,
          state: filter.state || undefined,
          template: filter.template || undefined,
          labels: filter.labels,
          newest_first: true,
          pageSize: PAGE_SIZE,
          signal,
        })
        .page(cursor),
    // Pages that no list shows miss the changes, so they are not kept.
    { gcTime: 0, keepPrevious: true },
  );
  const changes = useChanges();
  const { data, hasNextPage, isPlaceholderData } = query;
  const sandboxes = useMemo(() => {
    // While a new filter loads, the last one's rows are shown. No action may reach one that the
    // new filter leaves out.
    const listed = isPlaceholderData ? data?.filter((sandbox) => matches(sandbox, filter)) : data;
    return listed && merge(listed, !hasNextPage, changes, filter);
  }, [data, hasNextPage, isPlaceholderData, changes, filter]);
  return { query, sandboxes };
}
