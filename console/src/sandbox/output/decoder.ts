/** Characters that take no cell of their own, such as accents. A terminal adds them to the last one. */
const ZERO_WIDTH_RUN = /[\p{M}\p{Cf}\u1160-\u11ff\x7f]+/gu;
/** In UTF-16 code units. This is more than any script or emoji needs. */
const MAX_RUN = 16;

/** Decodes output, and cuts runs of zero-width characters, which would grow one cell without end. */
export class OutputDecoder {
  readonly #utf8 = new TextDecoder();
  /** The length of the run with which the output so far ends. */
  #run = 0;

  decode(bytes: Uint8Array): string {
    const text = this.#utf8.decode(bytes, { stream: true });
    const carried = this.#run;
    if (text) this.#run = 0;
    return text.replace(ZERO_WIDTH_RUN, (run, at: number) => {
      const before = at === 0 ? carried : 0;
      if (at + run.length === text.length) this.#run = before + run.length;
      return run.slice(0, Math.max(0, MAX_RUN - before));
    });
  }
}
