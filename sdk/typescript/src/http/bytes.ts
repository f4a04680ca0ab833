import { ProtocolError } from "../errors.ts";

export type Chunks = AsyncIterable<Uint8Array>;

const encoder = new TextEncoder();
// A byte-order mark is content, which an edit that is written back must not lose.
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

export const encode = (text: string): Uint8Array => encoder.encode(text);

/** Bytes that are not UTF-8 become U+FFFD. */
export const decode = (bytes: Uint8Array): string => decoder.decode(bytes);

export const toBytes = (data: string | Uint8Array): Uint8Array =>
  typeof data === "string" ? encode(data) : data;

export function fromBase64(base64: string): Uint8Array {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}

export function parseJson<T>(text: string): T {
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw new ProtocolError(`the answer is not JSON: ${quote(text)}`, { cause });
  }
}

/** The start of some untrusted text, made fit for a message. */
export const quote = (text: string): string => JSON.stringify(text.slice(0, 200));

export function concat(parts: Uint8Array[]): Uint8Array<ArrayBuffer> {
  const all = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let offset = 0;
  for (const part of parts) {
    all.set(part, offset);
    offset += part.length;
  }
  return all;
}

export async function collect(chunks: Chunks): Promise<Uint8Array<ArrayBuffer>> {
  const parts = [];
  for await (const chunk of chunks) parts.push(chunk);
  return concat(parts);
}

/** At most `length` bytes, from `offset` on. */
export async function* slice(chunks: Chunks, offset: number, length: number): Chunks {
  let position = 0;
  for await (const chunk of chunks) {
    const part = chunk.subarray(Math.max(0, offset - position), offset + length - position);
    if (part.length > 0) yield part;
    position += chunk.length;
    if (position >= offset + length) return;
  }
}

/** Iterates a stream through its reader, since Safari's streams are not iterable. */
export async function* iterate<T>(stream: ReadableStream<T>): AsyncGenerator<T> {
  const reader = stream.getReader();
  try {
    for (let next = await reader.read(); !next.done; next = await reader.read()) yield next.value;
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** A stream that takes from `source` only when it is read. */
export function toStream<T>(source: AsyncIterable<T>, onCancel?: () => void): ReadableStream<T> {
  const iterator = source[Symbol.asyncIterator]();
  return new ReadableStream<T>(
    {
      async pull(controller) {
        const next = await iterator.next();
        if (next.done) controller.close();
        else controller.enqueue(next.value);
      },
      async cancel() {
        onCancel?.();
        await iterator.return?.();
      },
    },
    { highWaterMark: 0 },
  );
}

/** Splits UTF-8 into lines, wherever its chunks happen to end. */
export class LineSplitter {
  readonly #maxBytes: number;
  #partial: Uint8Array[] = [];
  #partialBytes = 0;

  constructor(maxBytes: number) {
    this.#maxBytes = maxBytes;
  }

  /** Returns the lines that this chunk completes. */
  push(chunk: Uint8Array): string[] {
    const end = chunk.lastIndexOf(0x0a);
    let lines: string[] = [];
    if (end >= 0) {
      const head = chunk.subarray(0, end);
      lines = decode(this.#partialBytes > 0 ? concat([...this.#partial, head]) : head).split("\n");
      this.#partial = [];
      this.#partialBytes = 0;
    }
    if (end + 1 < chunk.length) {
      this.#partial.push(chunk.subarray(end + 1));
      this.#partialBytes += chunk.length - end - 1;
    }
    if (this.#partialBytes > this.#maxBytes) {
      throw new ProtocolError(`a line of the answer is over ${this.#maxBytes >> 20} MiB`);
    }
    return lines;
  }
}
