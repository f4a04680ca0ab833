import { decode, encode, toBytes } from "../http/bytes.ts";

/** How much of each of stdout and stderr a result holds by default. */
export const MAX_OUTPUT_BYTES = 16 << 20;

const SHORT_TEXT_LENGTH = 1 << 16;
/** The most UTF-8 that one unit of a string's length can take. */
const BYTES_PER_UNIT = 3;
const EMPTY = new Uint8Array(0);

/** Gathers output in bounded memory. Past its limit it keeps the start and the end. */
export class OutputBuffer {
  readonly #maxBytes: number;
  /** All of the output while that is short text, as most is. It then needs no encoding. */
  #text: string | undefined = "";
  #buffer = EMPTY;
  #length = 0;
  #total = 0;

  constructor(maxBytes: number) {
    this.#maxBytes = maxBytes;
  }

  get truncated(): boolean {
    return this.#total > this.#maxBytes;
  }

  push(piece: string | Uint8Array): void {
    if (this.#text !== undefined) {
      const limit = Math.min(SHORT_TEXT_LENGTH, this.#maxBytes / BYTES_PER_UNIT);
      if (typeof piece === "string" && this.#text.length + piece.length <= limit) {
        this.#text += piece;
        return;
      }
      this.#append(encode(this.#text));
      this.#text = undefined;
    }
    this.#append(toBytes(piece));
  }

  text(): string {
    return this.#text ?? decode(this.bytes());
  }

  bytes(): Uint8Array {
    if (this.#text !== undefined) return encode(this.#text);
    this.#cut();
    return this.#buffer.subarray(0, this.#length);
  }

  #append(chunk: Uint8Array): void {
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

  #cut(): void {
    const excess = this.#length - this.#maxBytes;
    if (excess <= 0) return;
    const head = Math.floor(this.#maxBytes / 2);
    this.#buffer.copyWithin(head, head + excess, this.#length);
    this.#length -= excess;
  }
}
