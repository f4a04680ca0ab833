import type { Client, models } from "@coppice/sdk";

/** Two disks to compare. */
export interface Comparison {
  /** The later disk. */
  subject: { kind: "sandbox" | "snapshot"; id: string };
  /** The earlier one, by id or name. By default it is what the subject came from. */
  from?: string | undefined;
}

/** Sandboxes and snapshots have the same routes for diffs, patches and lineage. */
export function routesOf(client: Client, { kind }: Comparison["subject"]) {
  return kind === "sandbox" ? client.sandboxes : client.snapshots;
}

/** The address of a sandbox's or a snapshot's page. */
export function pageOf({ kind, id }: Comparison["subject"]): string {
  return `/${kind === "sandbox" ? "sandboxes" : "snapshots"}/${id}`;
}

/** The start of the key of every query about a comparison. */
export function comparisonKey({ subject, from }: Comparison) {
  return ["diff", subject.id, from ?? null];
}

/** Tells apart even the paths that look alike because they are not UTF-8. */
export function entryKey(entry: models.DiffEntry): string {
  return entry.path_base64 ?? entry.path;
}

/** Leaves out each directory that came or went with the files in it, since they say as much. */
export function withoutImpliedFolders(entries: models.DiffEntry[]): models.DiffEntry[] {
  const parents = new Set(entries.map(({ path }) => path.slice(0, path.lastIndexOf("/"))));
  return entries.filter(
    ({ kind, change, path }) => kind !== "folder" || change === "modified" || !parents.has(path),
  );
}
