/** Sandboxes, snapshots and volumes have the same file routes, so they share these classes. */

import type * as models from "../generated/models.ts";
import { parseJson } from "../http/bytes.ts";
import type { ByteRange, Download } from "../http/download.ts";
import type { EventFormat, EventStream, StreamOptions } from "../http/event-stream.ts";
import type { Pager } from "../http/pager.ts";
import { type CallOptions, Resource, type Transport } from "../http/transport.ts";
import type { Content } from "../http/upload.ts";

const READS = {
  sandbox: { read: "read_file", stat: "stat_file", list: "list_folder", archive: "read_archive" },
  snapshot: {
    read: "read_snapshot_file",
    stat: "stat_snapshot_file",
    list: "list_snapshot_folder",
    archive: "read_snapshot_archive",
  },
  volume: {
    read: "read_volume_file",
    stat: "stat_volume_file",
    list: "list_volume_folder",
    archive: "read_volume_archive",
  },
} as const;

const WRITES = {
  sandbox: {
    write: "write_file",
    remove: "remove_file",
    mkdir: "make_folder",
    move: "move_file",
    archive: "write_archive",
  },
  volume: {
    write: "write_volume_file",
    remove: "remove_volume_file",
    mkdir: "make_volume_folder",
    move: "move_volume_file",
    archive: "write_volume_archive",
  },
} as const;

/** A path, or an entry of a list or a diff. An entry also names a path that is not UTF-8 exactly. */
export type PathOrEntry = string | { path: string; path_base64?: string | null | undefined };

export interface FileOptions extends CallOptions {
  /** Who owns whatever is created. In a sandbox, a relative path starts in this user's home. */
  user?: string;
}

export interface WriteOptions extends FileOptions {
  /** The permission bits, as a number such as `0o755`, or in octal as an entry has them. */
  mode?: number | string | undefined;
}

export type ListFilesOptions = Omit<models.ListFolderQuery, "path" | "path_base64"> & CallOptions;
export type MoveOptions = FileOptions & { overwrite?: boolean };
export type WatchOptions = FileOptions & StreamOptions & { recursive?: boolean };

function locate(at: PathOrEntry): { path: string } | { path_base64: string } {
  if (typeof at === "string") return { path: at };
  return at.path_base64 ? { path_base64: at.path_base64 } : { path: at.path };
}

/** `source` is the id or name of what holds the files. A volume's may end in `@VERSION`. */
export class ReadOnlyFilesApi extends Resource {
  readonly #reads: (typeof READS)[keyof typeof READS];

  constructor(http: Transport, kind: keyof typeof READS) {
    super(http);
    this.#reads = READS[kind];
  }

  read(
    source: string,
    at: PathOrEntry,
    { offset, length, ...options }: FileOptions & ByteRange = {},
  ): Promise<Download> {
    return this.http.download(
      this.#reads.read,
      [source],
      { ...options, ...locate(at) },
      { offset, length },
    );
  }

  /** Describes a symlink itself, and not what it leads to. */
  stat(source: string, at: PathOrEntry, options?: FileOptions): Promise<models.Entry> {
    return this.http.call(this.#reads.stat, [source], { ...options, ...locate(at) });
  }

  /** What a directory holds, `depth` levels down: depth first, and by name. */
  list(source: string, at: PathOrEntry, options?: ListFilesOptions): Pager<models.Entry> {
    return this.http.list(this.#reads.list, [source], { ...options, ...locate(at) });
  }

  /** A directory's contents as a tar. Treat it as untrusted when you unpack it. */
  readArchive(source: string, at: PathOrEntry, options?: FileOptions): Promise<Download> {
    return this.http.download(this.#reads.archive, [source], { ...options, ...locate(at) });
  }
}

export class FilesApi extends ReadOnlyFilesApi {
  readonly #writes: (typeof WRITES)[keyof typeof WRITES];

  constructor(http: Transport, kind: keyof typeof WRITES) {
    super(http, kind);
    this.#writes = WRITES[kind];
  }

  /** Replaces the file at once, or not at all. Makes the directories above it. */
  write(
    target: string,
    path: string,
    content: Content,
    { mode, ...options }: WriteOptions = {},
  ): Promise<void> {
    const octal = typeof mode === "number" ? mode.toString(8) : mode;
    const params = { ...options, path, ...(octal !== undefined && { mode: octal }) };
    return this.http.upload(this.#writes.write, [target], params, content);
  }

  /** Removes a file, or a directory with all that it holds. */
  remove(target: string, path: string, options?: FileOptions): Promise<void> {
    return this.http.call(this.#writes.remove, [target], { ...options, path });
  }

  /** Makes the directories above it too. One that exists is no error. */
  mkdir(target: string, path: string, options?: FileOptions): Promise<models.Entry> {
    return this.http.call(this.#writes.mkdir, [target], { ...options, path });
  }

  move(
    target: string,
    source: string,
    destination: string,
    options?: MoveOptions,
  ): Promise<models.Entry> {
    return this.http.call(this.#writes.move, [target], { ...options, source, destination });
  }

  /** Unpacks a tar into a directory. */
  writeArchive(target: string, path: string, tar: Content, options?: FileOptions): Promise<void> {
    return this.http.upload(this.#writes.archive, [target], { ...options, path }, tar);
  }
}

const FILE_CHANGES: EventFormat<models.FileChange> = {
  parse: ({ event, data }) => (event === "change" ? parseJson(data) : undefined),
};

export class SandboxFilesApi extends FilesApi {
  constructor(http: Transport) {
    super(http, "sandbox");
  }

  /** Follows a directory. Each later change is reported, or an `overflow` says that some were not. */
  watch(
    sandbox: string,
    path: string,
    options?: WatchOptions,
  ): Promise<EventStream<models.FileChange>> {
    return this.http.stream("watch_folder", [sandbox], { ...options, path }, FILE_CHANGES);
  }
}
