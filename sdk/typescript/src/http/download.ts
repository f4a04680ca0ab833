import { type Chunks, collect, decode, slice, toStream } from "./bytes.ts";
import { bodyChunks } from "./failure.ts";

export interface ByteRange {
  /** The first byte to read. */
  offset?: number | undefined;
  /** The most bytes to read. */
  length?: number | undefined;
}

export function rangeHeader({ offset, length }: ByteRange): Record<string, string> {
  if (offset === undefined && length === undefined) return {};
  const first = offset ?? 0;
  const last = first + (length ?? 1) - 1;
  if (!Number.isSafeInteger(first) || !Number.isSafeInteger(last) || first < 0 || last < first) {
    throw new RangeError("`offset` must be a whole number from 0, and `length` one from 1");
  }
  return { range: `bytes=${first}-${length === undefined ? "" : last}` };
}

/** Bytes that arrive as they are read, once. A download that breaks off ends with an error. */
export class Download implements AsyncIterable<Uint8Array>, AsyncDisposable {
  /** How many bytes will arrive, if the server knows. */
  readonly size: number | undefined;
  /** The permission bits of the file or directory. */
  readonly mode: number | undefined;
  /** Whether it comes from a stored disk that may lack its guest's last writes. */
  readonly may_be_behind: boolean;
  readonly #response: Response;
  readonly #chunks: Chunks;

  constructor(response: Response, options: ByteRange & { signal?: AbortSignal | undefined } = {}) {
    const { offset = 0, length = Infinity, signal } = options;
    const numeric = (header: string, radix: number) => {
      const value = response.headers.get(header);
      return value === null ? undefined : Number.parseInt(value, radix);
    };
    // A file that states no size, as those in /proc do, is sent whole.
    const mustSlice = response.status !== 206 && (offset > 0 || length < Infinity);
    const chunks = bodyChunks(response, signal);
    this.#response = response;
    this.#chunks = mustSlice ? slice(chunks, offset, length) : chunks;
    this.size = mustSlice ? undefined : numeric("content-length", 10);
    this.mode = numeric("coppice-mode", 8);
    this.may_be_behind = response.headers.get("coppice-may-be-behind") === "true";
  }

  [Symbol.asyncIterator](): AsyncIterator<Uint8Array> {
    if (this.#response.bodyUsed) throw new TypeError("this download has already been read");
    return this.#chunks[Symbol.asyncIterator]();
  }

  stream(): ReadableStream<Uint8Array> {
    return toStream(this, () => this.close());
  }

  bytes(): Promise<Uint8Array<ArrayBuffer>> {
    return collect(this);
  }

  /** Bytes that are not UTF-8 become U+FFFD. */
  async text(): Promise<string> {
    return decode(await this.bytes());
  }

  /** Its type is one that no browser shows as a page. */
  blob(): Promise<Blob> {
    const headers = { "content-type": "application/octet-stream" };
    return new Response(this.stream(), { headers }).blob();
  }

  /** Abandons what has not been read. */
  async close(): Promise<void> {
    const { body } = this.#response;
    if (body?.locked) await this.#chunks[Symbol.asyncIterator]().return?.();
    else await body?.cancel().catch(() => {});
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
