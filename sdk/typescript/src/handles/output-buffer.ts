/** How much of each of stdout and stderr a result holds by default. */
export const MAX_OUTPUT_BYTES = 16 << 20;

/** Gathers output in bounded memory. Past its limit it keeps the start and the end. */
export class OutputBuffer {
  readonly #maxBytes: number;
  #buffer = new Uint8Array(0);
  #length = 0;
  #total = 0;

  constructor(maxBytes: number) {
    this.#maxBytes = maxBytes;
  }

  get truncated(): boolean {
    return this.#total > this.#maxBytes;
  }

  push(chunk: Uint8Array): void {
    // Cutting only at twice the limit keeps the cost of each byte constant.
    if (this.#length + chunk.length > 2 * this.#maxBytes) this.#cut();
    const length = this.#length + chunk.length;
    if (length > this.#buffer.length) {
      const grown = new Uint8Array(Math.max(length, 2 * Math.min(this.#length, this.#maxBytes)));
      grown.set(this.#buffer.subarray(0, this.#length));
      this.#buffer = grown;
    }
    this.#buffer.set(chunk, this.#length);
    this.#length = length;
    this.#total += chunk.length;
  }

  bytes(): Uint8Array {
    this.#cut();
    return this.#buffer.subarray(0, this.#length);
  }

  #cut(): void {
    const excess = this.#length - this.#maxBytes;
    if (excess <= 0) return;
    const head = Math.floor(this.#maxBytes / 2);
    this.#buffer.copyWithin(head, head + excess, this.#length);
    this.#length -= excess;
  }
}
