import { platform } from "../platform.ts";
import { iterate, toBytes, toStream } from "./bytes.ts";

/** A stream of the web or of Node, or an async generator. */
export type ContentStream = ReadableStream<Uint8Array> | AsyncIterable<Uint8Array | string>;

/**
 * What to upload. A stream can be read only once, so its upload is never retried. A function that
 * opens one is called for each attempt.
 */
export type Content = string | Uint8Array | ArrayBuffer | Blob | ContentStream | ContentOpener;
export type ContentOpener = () => ContentStream;

type RequestBody = NonNullable<RequestInit["body"]>;

export function isStream(content: unknown): content is ContentStream {
  return content instanceof ReadableStream || Symbol.asyncIterator in Object(content);
}

/** The body of one attempt at an upload. */
export class Upload {
  /** What the source threw, which `fetch` would report as if the network had failed. */
  sourceError: unknown;
  readonly #content: Content;
  #chunks: AsyncGenerator<Uint8Array> | undefined;
  #isAbandoned = false;

  constructor(content: Content) {
    this.#content = typeof content === "function" ? content() : content;
    const isWhole = (it: unknown) =>
      typeof it === "string" || it instanceof Blob || it instanceof ArrayBuffer;
    // `fetch` would send anything else as the text "[object Object]", or as an empty file.
    if (![isWhole, ArrayBuffer.isView, isStream].some((test) => test(this.#content))) {
      throw new TypeError("the content must be a string, bytes, a Blob or a stream");
    }
  }

  async body(): Promise<RequestBody> {
    if (!isStream(this.#content)) return this.#content as RequestBody;
    const chunks = this.#read(this.#content);
    this.#chunks = chunks;
    const next = async () => {
      const chunk = await chunks.next();
      // A clean end would tell the server that it has the whole file.
      if (this.#isAbandoned) throw new Error("the upload was abandoned");
      return chunk;
    };
    const stream = toStream({ [Symbol.asyncIterator]: () => ({ next }) });
    // Browsers cannot stream a request over HTTP/1.1, and they keep a large Blob on the disk.
    return platform ? stream : new Response(stream).blob();
  }

  /** Lets go of the source after a failure. */
  abandon(): void {
    this.#isAbandoned = true;
    this.#chunks?.return(undefined).catch(() => {});
  }

  async *#read(source: ContentStream): AsyncGenerator<Uint8Array> {
    try {
      for await (const chunk of source instanceof ReadableStream ? iterate(source) : source) {
        yield toBytes(chunk);
      }
    } catch (error) {
      this.sourceError = error;
      throw error;
    }
  }
}
