import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { useCallback, useState } from "react";
import { Link } from "wouter";
import { useClient } from "../api";
import { formatBytes, formatNumber } from "../format";
import { Button, QueryView, Segmented, useDebounced, useSearchParam, withQuery } from "../ui";
import { type Comparison, comparisonKey, entryKey, pageOf, routesOf } from "./comparison";
import { escapeControls } from "./escape";
import styles from "./FileDiff.module.css";
import { PatchLines } from "./PatchLines";
import { parsePatch } from "./patch";

/** The lines of a larger file are fetched only when the user asks for them. */
const AUTOMATIC_BYTES = 512 * 1024;
/** The server writes no patch of a larger file. */
const PATCHED_BYTES = 8 * 1024 * 1024;
/** In a narrower pane, two columns would wrap nearly every line. */
const SPLIT_WIDTH = 600;

interface Props {
  comparison: Comparison;
  entry: models.DiffEntry;
}

/** What happened to one path: its attributes, and for a text file its lines. */
export function FileDiff({ comparison, entry }: Props) {
  const client = useClient();
  const [layout, setLayout] = useSearchParam("layout");
  const [requested, setRequested] = useState<string>();
  const { subject, from } = comparison;
  const { path } = entry;
  const [canSplit, setCanSplit] = useState(false);
  const measure = useCallback((pane: HTMLDivElement) => {
    const observer = new ResizeObserver(() => setCanSplit(pane.clientWidth >= SPLIT_WIDTH));
    observer.observe(pane);
    return () => observer.disconnect();
  }, []);
  const split = canSplit && layout === "split";

  const size = Math.max(entry.before?.size ?? 0, entry.after?.size ?? 0);
  const obstacle = whyNoLines(entry, size);
  const isHeldBack = size > AUTOMATIC_BYTES && requested !== path;
  // Holding an arrow key passes over many files, and each patch is work for a worker.
  const hasSettled = useDebounced(path, 120) === path;
  const query = useQuery({
    queryKey: [...comparisonKey(comparison), "patch", entryKey(entry)],
    queryFn: async ({ signal }) => {
      const download = await routesOf(client, subject).patch(subject.id, { from, path, signal });
      return parsePatch(await download.text());
    },
    enabled: !obstacle && !isHeldBack && hasSettled,
    staleTime: Infinity,
    gcTime: subject.kind === "sandbox" ? 0 : 60_000,
    structuralSharing: false,
  });
  const patch = query.data;
  const canOpen = entry.after && !entry.path_base64;

  return (
    <div ref={measure} className={styles.file}>
      <header>
        <div className={styles.title}>
          <code className="truncate" title={escapeControls(path)}>
            {escapeControls(path)}
          </code>
          <p>{describeAttributes(entry).join(" · ")}</p>
        </div>
        {patch && patch.rows.length > 0 && (
          <>
            <span className={styles.counts}>
              <span data-tone="success">+{formatNumber(patch.added)}</span>{" "}
              <span data-tone="danger">−{formatNumber(patch.removed)}</span>
            </span>
            {canSplit && (
              <Segmented
                label="Layout"
                value={split ? "split" : "unified"}
                onChange={(value) => setLayout(value === "split" ? value : null, { replace: true })}
                options={[
                  { value: "unified", label: "Unified" },
                  { value: "split", label: "Split" },
                ]}
              />
            )}
          </>
        )}
        {canOpen && <Link href={withQuery(`${pageOf(subject)}/files`, { path })}>Open</Link>}
      </header>
      {obstacle ? (
        <p className={styles.remark}>{obstacle}</p>
      ) : isHeldBack ? (
        <div className={styles.remark}>
          This file is large.
          <Button onClick={() => setRequested(path)}>Show its changes</Button>
        </div>
      ) : (
        <QueryView query={query}>
          {({ binary, rows }) =>
            rows.length > 0 ? (
              <PatchLines key={`${path} ${split}`} rows={rows} split={split} />
            ) : (
              <p className={styles.remark}>
                {binary
                  ? "This file is binary, or has too many lines to compare."
                  : "There are no lines to show. The path has changed again since the list was made."}
              </p>
            )
          }
        </QueryView>
      )}
    </div>
  );
}

/** Says why a patch would have no lines for this entry, if that is known without asking for one. */
function whyNoLines(entry: models.DiffEntry, size: number): string | undefined {
  const kinds = [entry.before?.kind, entry.after?.kind];
  if (kinds.includes("folder")) return "A directory has no lines to compare.";
  if (kinds.includes("other")) return "A socket, a FIFO or a device has no lines to compare.";
  if (!kinds.includes("file")) return "A symbolic link has no lines to compare.";
  if (
    entry.change === "modified" &&
    !entry.changed.some((it) => it === "content" || it === "kind")
  ) {
    return "Its content is the same.";
  }
  if (size === 0) return "This file is empty.";
  if (size > PATCHED_BYTES)
    return `A file over ${formatBytes(PATCHED_BYTES)} is not compared by line.`;
  if (entry.path_base64) return "A file whose name is not UTF-8 is not compared by line.";
  if (/\/\.git(\/|$)/i.test(entry.path)) return "Git's own files are not compared by line.";
  return undefined;
}

/** Lists such phrases as `180 B → 212 B` and `mode 644 → 755`. */
function describeAttributes({ before, after, changed }: models.DiffEntry): string[] {
  const sides = [before, after].filter((side) => side != null);
  const values = (describe: (side: models.FileAttributes) => string) =>
    [...new Set(sides.map(describe))].join(" → ");
  const some = (kind: string) => sides.some((side) => side.kind === kind);
  return [
    changed.includes("kind") && values((side) => side.kind),
    some("file") && values((side) => formatBytes(side.size)),
    some("symlink") && `link to ${values((side) => escapeControls(side.target ?? "nothing"))}`,
    `mode ${values((side) => side.mode)}`,
    changed.includes("owner") && `owner ${values((side) => `${side.uid}:${side.gid}`)}`,
  ].filter((phrase) => phrase !== false);
}
