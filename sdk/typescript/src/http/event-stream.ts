/**
 * Server-sent events, as one stream over however many connections it takes.
 *
 * Nothing is lost or repeated, because `lastEventId` moves only when a whole event is handed to the
 * reader, and each new connection asks for what follows that id.
 */

import { ApiError, TransportError } from "../errors.ts";
import { onAbort, sleep } from "./abort.ts";
import { parseJson } from "./bytes.ts";
import { Backoff } from "./retry.ts";
import type { Message, SseConnection } from "./sse.ts";

const RECONNECT_SECONDS = 60;
/** A connection that lasts this long has worked, even if it carried no event. */
const HEALTHY_MS = 2000;

export interface StreamOptions {
  /** Begin after the event with this id, which is an earlier stream's `lastEventId`. */
  after?: string | undefined;
  /** How long to try to reconnect after each break. The default is 60. */
  reconnectSeconds?: number | undefined;
  /** Called each time that the connection breaks, or an attempt to restore it fails. */
  onDisconnect?: ((error: Error) => void) | undefined;
  /** Called when the connection has been restored. */
  onReconnect?: (() => void) | undefined;
  /** Aborting it ends the stream with its reason. */
  signal?: AbortSignal | undefined;
}

/** How to read one kind of stream. */
export interface EventFormat<Event> {
  /** Returns undefined for a message to skip, such as a kind that a later server added. */
  parse(message: Message): Event | undefined;
  /** The name of the event that ends the stream, if it has an end. */
  last?: string;
}

type Reconnect = (after: string, signal: AbortSignal) => Promise<[SseConnection, Message]>;

/** Read it once, with `for await`. Leaving the loop closes it. */
export class EventStream<Event, Start = unknown> implements AsyncIterable<Event>, AsyncDisposable {
  /** What the server said when the stream was opened, such as the command that it follows. */
  readonly start: Start;
  /** The id of the last event that was read. Pass it as `after` to continue from there. */
  lastEventId: string;
  readonly #format: EventFormat<Event>;
  readonly #reconnect: Reconnect;
  readonly #options: StreamOptions;
  readonly #stopListening: (() => void) | undefined;
  #connection: SseConnection | undefined;
  #connectedAt = performance.now();
  #reconnecting: AbortController | undefined;
  #closed = false;
  #hasEnded = false;

  constructor(
    [connection, start]: [SseConnection, Message],
    format: EventFormat<Event>,
    reconnect: Reconnect,
    options: StreamOptions,
  ) {
    this.start = parseJson(start.data);
    this.lastEventId = start.id;
    this.#connection = connection;
    this.#format = format;
    this.#reconnect = reconnect;
    this.#options = options;
    this.#stopListening = options.signal && onAbort(options.signal, this.close);
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Event> {
    try {
      for (let event = await this.read(); event !== undefined; event = await this.read()) {
        yield event;
      }
    } finally {
      this.close();
    }
  }

  /** @internal The next event, or undefined at the end. It costs less than iterating. */
  async read(): Promise<Event | undefined> {
    let backoff: Backoff | undefined;
    while (!this.#closed && !this.#hasEnded) {
      let message: Message;
      try {
        message = await (this.#connection ?? (await this.#connect())).next();
      } catch (error) {
        backoff ??= new Backoff(this.#options.reconnectSeconds ?? RECONNECT_SECONDS);
        await this.#recover(error, backoff);
        continue;
      }
      backoff = undefined;
      const event = this.#format.parse(message);
      this.lastEventId = message.id;
      if (message.event === this.#format.last) this.#finish();
      if (event !== undefined) return event;
    }
    if (!this.#hasEnded) this.#options.signal?.throwIfAborted();
    return undefined;
  }

  /** Ends the stream. What it follows, such as a command, goes on. */
  readonly close = (): void => {
    this.#closed = true;
    this.#connection?.close();
    this.#reconnecting?.abort();
    this.#stopListening?.();
  };

  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
  }

  #finish(): void {
    this.#hasEnded = true;
    this.#connection?.finish();
    this.#connection = undefined;
  }

  async #connect(): Promise<SseConnection> {
    this.#reconnecting = new AbortController();
    [this.#connection] = await this.#reconnect(this.lastEventId, this.#reconnecting.signal);
    this.#connectedAt = performance.now();
    this.#options.onReconnect?.();
    return this.#connection;
  }

  /** Waits until the next attempt is due, or throws the error if waiting cannot help. */
  async #recover(error: unknown, backoff: Backoff): Promise<void> {
    if (this.#closed) return;
    const mayPass =
      error instanceof TransportError || (error instanceof ApiError && error.retryable);
    if (!mayPass) throw error;
    if (this.#connection && performance.now() - this.#connectedAt > HEALTHY_MS) backoff.reset();
    this.#connection?.close();
    this.#connection = undefined;
    const waitMs = backoff.next(error);
    if (waitMs === undefined) throw error;
    this.#reconnecting = new AbortController();
    this.#options.onDisconnect?.(error);
    await sleep(waitMs, this.#reconnecting.signal).catch(() => {});
  }
}
