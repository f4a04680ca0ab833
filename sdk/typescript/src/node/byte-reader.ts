import type { Chunks } from "../http/bytes.ts";

/** Reads counted runs of bytes from a stream, wherever its chunks happen to end. */
export class ByteReader {
  readonly #source: AsyncIterator<Uint8Array>;
  readonly #endedEarly: () => Error;
  #unread: Uint8Array = new Uint8Array(0);

  constructor(source: Chunks, endedEarly: () => Error) {
    this.#source = source[Symbol.asyncIterator]();
    this.#endedEarly = endedEarly;
  }

  /** Yields exactly this many bytes, in pieces. */
  async *stream(count: number): Chunks {
    for (let left = count; left > 0; ) {
      if (this.#unread.length === 0) {
        const next = await this.#source.next();
        if (next.done) throw this.#endedEarly();
        this.#unread = next.value;
      }
      const piece = this.#unread.subarray(0, left);
      this.#unread = this.#unread.subarray(piece.length);
      left -= piece.length;
      yield piece;
    }
  }

  async read(count: number): Promise<Buffer> {
    const pieces = [];
    for await (const piece of this.stream(count)) pieces.push(piece);
    return Buffer.concat(pieces);
  }

  async skip(count: number): Promise<void> {
    for await (const _ of this.stream(count));
  }

  /** Reads to the end, which shows whether the stream broke off. */
  async drain(): Promise<void> {
    while (!(await this.#source.next()).done);
  }
}
