import type { Client } from "../api/client.ts";
import type {
  FileOptions,
  FilesApi,
  ListFilesOptions,
  MoveOptions,
  PathOrEntry,
  ReadOnlyFilesApi,
  SandboxFilesApi,
  WatchOptions,
  WriteOptions,
} from "../api/files.ts";
import { TransportError } from "../errors.ts";
import type * as models from "../generated/models.ts";
import { sleep } from "../http/abort.ts";
import { decode } from "../http/bytes.ts";
import type { ByteRange, Download } from "../http/download.ts";
import type { EventStream } from "../http/event-stream.ts";
import type { Pager } from "../http/pager.ts";
import { Backoff } from "../http/retry.ts";
import type { CallOptions } from "../http/transport.ts";
import type { Content } from "../http/upload.ts";
import { requireNode } from "../platform.ts";
import { ignoreNotFound } from "./handle.ts";

/**
 * Reads a whole download, and starts it again if it breaks off. It is not continued from where it
 * broke, because the file may have changed meanwhile.
 */
export async function readWhole<T>(
  client: Client,
  { retrySeconds = client.retrySeconds, signal }: CallOptions,
  open: () => Promise<Download>,
  consume: (download: Download) => Promise<T>,
): Promise<T> {
  const backoff = new Backoff(retrySeconds);
  for (;;) {
    const download = await open();
    try {
      return await consume(download);
    } catch (error) {
      await download.close();
      const waitMs = error instanceof TransportError ? backoff.next(error) : undefined;
      if (waitMs === undefined) throw error;
      await sleep(waitMs, signal);
    }
  }
}

/** The files of a snapshot, or of a volume's version. */
export class ReadOnlyFiles<Api extends ReadOnlyFilesApi = ReadOnlyFilesApi> {
  protected readonly api: Api;
  protected readonly source: string;
  readonly #client: Client;

  constructor(client: Client, api: Api, source: string) {
    this.#client = client;
    this.api = api;
    this.source = source;
  }

  read(path: PathOrEntry, options: FileOptions & ByteRange = {}): Promise<Uint8Array> {
    return readWhole(
      this.#client,
      options,
      () => this.open(path, options),
      (it) => it.bytes(),
    );
  }

  /** Bytes that are not UTF-8 become U+FFFD. */
  async readText(path: PathOrEntry, options?: FileOptions & ByteRange): Promise<string> {
    return decode(await this.read(path, options));
  }

  /** Streams a file of any size. */
  open(path: PathOrEntry, options?: FileOptions & ByteRange): Promise<Download> {
    return this.api.read(this.source, path, options);
  }

  /** Copies a file, or a directory's contents, to this machine. It needs Node. */
  async download(path: PathOrEntry, localPath: string, options: FileOptions = {}): Promise<void> {
    const node = requireNode("downloading to a path");
    const { kind, target_kind } = await this.stat(path, options);
    const isDirectory = (target_kind ?? kind) === "folder";
    await readWhole(
      this.#client,
      options,
      () => this.api[isDirectory ? "readArchive" : "read"](this.source, path, options),
      (it) =>
        isDirectory ? node.saveDirectory(localPath, it) : node.saveFile(localPath, it, it.mode),
    );
  }

  /** What a directory holds, `depth` levels down: depth first, and by name. */
  list(path: PathOrEntry = ".", options?: ListFilesOptions): Pager<models.Entry> {
    return this.api.list(this.source, path, options);
  }

  /** Describes a symlink itself, and not what it leads to. */
  stat(path: PathOrEntry, options?: FileOptions): Promise<models.Entry> {
    return this.api.stat(this.source, path, options);
  }

  async exists(path: PathOrEntry, options?: FileOptions): Promise<boolean> {
    if (await this.stat(path, options).catch(ignoreNotFound)) return true;
    // A sandbox that is gone gives the same code as a file that is, and must not pass for one.
    await this.stat("/", options);
    return false;
  }
}

/** The files of a volume or a sandbox. */
export class Files<Api extends FilesApi = FilesApi> extends ReadOnlyFiles<Api> {
  /** Replaces the file at once, or not at all. Makes the directories above it. */
  write(path: string, content: Content, options?: WriteOptions): Promise<void> {
    return this.api.write(this.source, path, content, options);
  }

  /** Copies a file, or a directory's contents, from this machine. It needs Node. */
  async upload(localPath: string, path: string, options?: FileOptions): Promise<void> {
    const { isDirectory, mode, open } =
      await requireNode("uploading from a path").readLocal(localPath);
    if (isDirectory) await this.api.writeArchive(this.source, path, open, options);
    else await this.write(path, open, { ...options, mode });
  }

  /** Makes the directories above it too. One that exists is no error. */
  mkdir(path: string, options?: FileOptions): Promise<models.Entry> {
    return this.api.mkdir(this.source, path, options);
  }

  move(source: string, destination: string, options?: MoveOptions): Promise<models.Entry> {
    return this.api.move(this.source, source, destination, options);
  }

  /** Removes a file, or a directory with all that it holds. */
  remove(path: string, options?: FileOptions): Promise<void> {
    return this.api.remove(this.source, path, options);
  }
}

export class SandboxFiles extends Files<SandboxFilesApi> {
  /** Follows a directory. Each later change is reported, or an `overflow` says that some were not. */
  watch(path: string, options?: WatchOptions): Promise<EventStream<models.FileChange>> {
    return this.api.watch(this.source, path, options);
  }
}
