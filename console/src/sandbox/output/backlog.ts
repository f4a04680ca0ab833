export interface OutputChunk {
  data: Uint8Array;
  /** Whether it was printed before this page began to follow the command. */
  replayed: boolean;
}

/** This is more than the scrollback holds, so what is dropped would have scrolled out anyway. */
const MAX_BYTES = 2 << 20;
/** The terminal gives way to the page only between chunks, so each must be quick to draw. */
const CHUNK_BYTES = 4 << 10;

/**
 * Output that has arrived and is not drawn yet. A command waits for its slowest reader, so when the
 * screen falls behind, the oldest output is dropped and the command is not held up.
 */
export class Backlog {
  readonly #chunks: OutputChunk[] = [];
  #bytes = 0;
  #dropped = 0;

  push(data: Uint8Array, replayed: boolean): void {
    for (let at = 0; at < data.length; at += CHUNK_BYTES) {
      this.#chunks.push({ data: data.subarray(at, at + CHUNK_BYTES), replayed });
    }
    this.#bytes += data.length;
    while (this.#bytes > MAX_BYTES) {
      const { length } = this.#shift()?.data ?? [];
      this.#dropped += length;
    }
  }

  /** Returns the next chunk, and how many bytes were dropped just before it. */
  take(): (OutputChunk & { dropped: number }) | undefined {
    const chunk = this.#shift();
    if (!chunk) return undefined;
    const dropped = this.#dropped;
    this.#dropped = 0;
    return { ...chunk, dropped };
  }

  #shift(): OutputChunk | undefined {
    const chunk = this.#chunks.shift();
    this.#bytes -= chunk?.data.length ?? 0;
    return chunk;
  }
}
