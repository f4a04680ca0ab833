/** One connection of server-sent events. */

import { apiError, ProtocolError, TransportError } from "../errors.ts";
import type { ErrorBody } from "../generated/models.ts";
import { LineSplitter, parseJson } from "./bytes.ts";
import { networkFailure } from "./failure.ts";
import { startWaiting, stopWaiting } from "./watchdog.ts";

const MAX_LINE_BYTES = 16 << 20;

export interface Message {
  event: string;
  id: string;
  data: string;
}

export class SseParser {
  readonly #lines = new LineSplitter(MAX_LINE_BYTES);
  #event = "";
  #id = "";
  #data: string | undefined;

  /** Returns the messages that this chunk completes. */
  push(chunk: Uint8Array): Message[] {
    const messages = [];
    for (const raw of this.#lines.push(chunk)) {
      const line = raw.endsWith("\r") ? raw.slice(0, -1) : raw;
      if (line !== "") {
        this.#setField(line);
        continue;
      }
      if (this.#data !== undefined) {
        messages.push({ event: this.#event, id: this.#id, data: this.#data });
      }
      this.#event = "";
      this.#data = undefined;
    }
    return messages;
  }

  #setField(line: string): void {
    const found = line.indexOf(":");
    const colon = found < 0 ? line.length : found;
    const name = line.slice(0, colon);
    const value = line.slice(line[colon + 1] === " " ? colon + 2 : colon + 1);
    if (name === "event") this.#event = value;
    if (name === "id") this.#id = value;
    if (name === "data") this.#data = this.#data === undefined ? value : `${this.#data}\n${value}`;
  }
}

export class SseConnection {
  readonly #response: Response;
  readonly #reader: ReadableStreamDefaultReader<Uint8Array>;
  readonly #signal: AbortSignal | undefined;
  readonly #parser = new SseParser();
  /** The messages that have arrived but have not been taken, last first. */
  #unread: Message[] = [];

  /** Also returns the `start` event, with which every connection begins. */
  static async open(response: Response, signal?: AbortSignal): Promise<[SseConnection, Message]> {
    const connection = new SseConnection(response, signal);
    try {
      const start = await connection.next();
      if (start.event !== "start") throw new ProtocolError("the events have no start");
      return [connection, start];
    } catch (error) {
      connection.close();
      throw error;
    }
  }

  private constructor(response: Response, signal: AbortSignal | undefined) {
    if (!response.body || !response.headers.get("content-type")?.includes("event-stream")) {
      throw new ProtocolError("the answer is not a stream of events");
    }
    this.#response = response;
    this.#reader = response.body.getReader();
    this.#signal = signal;
  }

  /** Throws on an `error` event, and when the connection ends. */
  async next(): Promise<Message> {
    let message = this.#unread.pop();
    while (!message) {
      const chunk = await this.#read();
      if (!chunk) throw new TransportError("the stream of events ended early, or went silent");
      this.#unread = this.#parser.push(chunk).reverse();
      message = this.#unread.pop();
    }
    if (message.event === "error") throw apiError(parseJson<ErrorBody>(message.data));
    return message;
  }

  /** Call this after the last event. Reading the response's end lets its socket be used again. */
  finish(): void {
    this.#read().then(
      (excess) => excess && this.close(),
      () => {},
    );
  }

  close(): void {
    this.#reader.cancel().catch(() => {});
  }

  async #read(): Promise<Uint8Array | undefined> {
    startWaiting(this);
    try {
      return (await this.#reader.read()).value;
    } catch (cause) {
      throw networkFailure(cause, this.#response.url, this.#signal);
    } finally {
      stopWaiting(this);
    }
  }
}
