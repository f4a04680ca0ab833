import type { Client, FilesApi, models, ReadOnlyFilesApi } from "@coppice/sdk";
import { useCan, useClient } from "../api";
import { withQuery } from "../ui";

/** What holds the files. A volume's `id` may end in `@VERSION`. */
export interface FileSource {
  kind: "sandbox" | "snapshot" | "volume";
  id: string;
  /** A sandbox's generation. A change that races a rollback is then refused. */
  generation?: number;
  readOnly?: boolean;
  /** Reads a sandbox's stored disk and not its VM, which never wakes it. */
  stored?: boolean;
}

/** A path, with its exact bytes if it is not UTF-8. Such a path can only be read. */
export type FileLocation = Pick<models.Entry, "path" | "path_base64">;

export interface Files {
  source: FileSource;
  reader: ReadOnlyFilesApi;
  /** It is missing if the source, or the user's key, allows no change. */
  writer: FilesApi | undefined;
  /** What the keys of all queries about these files start with. */
  queryKey: readonly unknown[];
}

function writerOf(client: Client, { kind }: FileSource): FilesApi | undefined {
  return { sandbox: client.files, volume: client.volumes.files, snapshot: undefined }[kind];
}

export function useFiles(source: FileSource): Files {
  const client = useClient();
  const can = useCan();
  const api = writerOf(client, source);
  return {
    source,
    reader: api ?? client.snapshots.files,
    writer: can("use") && !source.readOnly && !source.stored ? api : undefined,
    queryKey: [source.kind, source.id, "files", source.generation, source.stored],
  };
}

/** How to name a path in a read. The API answers a path in base64 from the stored disk. */
export function locate({ stored }: FileSource, at: FileLocation): FileLocation {
  if (!stored || at.path_base64) return at;
  const bytes = String.fromCharCode(...new TextEncoder().encode(at.path));
  return { ...at, path_base64: btoa(bytes).replaceAll("+", "-").replaceAll("/", "_") };
}

export function isFolder(entry: models.Entry): boolean {
  return (entry.target_kind ?? entry.kind) === "folder";
}

export function isRegular(entry: models.Entry): boolean {
  return (entry.target_kind ?? entry.kind) === "file";
}

export function join(folder: string, name: string): string {
  return `${folder.replace(/\/$/, "")}/${name}`;
}

export function parentOf(path: string): string {
  return path.slice(0, path.lastIndexOf("/")) || "/";
}

/** The link that shows a path on the page that is open. */
export function hrefOf({ path, path_base64 }: FileLocation): string {
  const page = location.pathname.slice(import.meta.env.BASE_URL.length - 1) + location.search;
  return withQuery(page, { path, exact: path_base64 });
}
