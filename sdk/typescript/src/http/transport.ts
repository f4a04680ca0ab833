/** Builds each operation's request from the generated table, sends it, and retries it. */

import { ConfigError, CoppiceError } from "../errors.ts";
import { type Operations, routes } from "../generated/routes.ts";
import { type Credentials, platform, requireNode, type Tunnel } from "../platform.ts";
import { sleep } from "./abort.ts";
import { parseJson, quote } from "./bytes.ts";
import { type ByteRange, Download, rangeHeader } from "./download.ts";
import { type EventFormat, EventStream, type StreamOptions } from "./event-stream.ts";
import { networkFailure, responseFailure } from "./failure.ts";
import { type Page, Pager } from "./pager.ts";
import { RetryPolicy } from "./retry.ts";
import { SseConnection } from "./sse.ts";
import { type Content, isStream, Upload } from "./upload.ts";

const RETRY_SECONDS = 30;
const HEADER_TOKEN = /^[!-~]+$/;

export interface ClientOptions {
  /** The gateway's URL. In Node the default is `COPPICE_URL`, or else a local `coppice dev`. */
  url?: string | URL | undefined;
  /** In Node the default is `COPPICE_API_KEY`, or else that `coppice dev`'s. Null sends no key. */
  apiKey?: string | null | undefined;
  /** How long a call is retried, from its first failure. The default is 30, and 0 is never. */
  retrySeconds?: number | undefined;
  /** Headers to send with every call, such as `traceparent`. */
  headers?: Record<string, string> | undefined;
  /** Replaces the global `fetch`, for example to go through a proxy. */
  fetch?: ((url: string, init: RequestInit) => Promise<Response>) | undefined;
}

/** What every call takes, beside its own fields. */
export interface CallOptions {
  /** Aborting it ends the call with its reason. `AbortSignal.timeout(ms)` sets a time limit. */
  signal?: AbortSignal | undefined;
  /** Replaces the client's `retrySeconds`. */
  retrySeconds?: number | undefined;
  /** Makes a POST take effect once across runs of your program. By default each call has a new one. */
  idempotencyKey?: string | undefined;
  /** The sandbox's `generation`. Without it, a command or its input is not sent twice. */
  generation?: number | undefined;
  /** @internal An abort then waits for the outcome, so that the caller can undo it. */
  settleOnAbort?: boolean | undefined;
}

export type Operation = keyof Operations;
type Path<Op extends Operation> = Operations[Op]["path"];
type Params<Op extends Operation> = Operations[Op]["params"] & CallOptions;
type Result<Op extends Operation> = Operations[Op]["result"];
type Item<Op extends Operation> = Result<Op> extends Page<infer T> ? T : never;

interface Exchange<T> {
  /** Makes the result of a successful response. If the body breaks off here, the call is retried. */
  read(response: Response, signal: AbortSignal | undefined): T | Promise<T>;
  headers?: Record<string, string>;
  /** The JSON body, in place of the fields that come with the options. */
  json?: object;
  /** A body of bytes, in place of JSON. */
  upload?: { content: Content };
}

interface PreparedRequest {
  url: string;
  init: RequestInit & { method: string; headers: Record<string, string> };
}

export class Transport {
  readonly url: string;
  readonly retrySeconds: number;
  readonly #headers: Record<string, string>;
  readonly #authorization: Record<string, string>;
  readonly #fetch: (url: string, init: RequestInit) => Promise<Response>;
  #hasBeenAnswered = false;

  constructor(options: ClientOptions) {
    const { url, apiKey } = findCredentials(options);
    if (apiKey !== null && !HEADER_TOKEN.test(apiKey.trim())) {
      throw new ConfigError("the API key is empty, or has a character that no key has");
    }
    this.url = baseUrl(url);
    this.retrySeconds = options.retrySeconds ?? RETRY_SECONDS;
    this.#headers = Object.fromEntries(new Headers(options.headers));
    this.#authorization = apiKey === null ? {} : { authorization: `Bearer ${apiKey.trim()}` };
    const custom = options.fetch;
    this.#fetch = (url, init) => (custom ?? fetch)(url, init);
  }

  /** Calls an operation that answers with JSON, or with nothing. */
  call<Op extends Operation>(operation: Op, path: Path<Op>, params?: Params<Op>) {
    return this.send(operation, path, params, { read: readJson<Result<Op>> });
  }

  /** As `call`, for an operation whose body is bytes. */
  upload<Op extends Operation>(
    operation: Op,
    path: Path<Op>,
    params: Params<Op>,
    content: Content,
  ) {
    return this.send(operation, path, params, { read: readJson<Result<Op>>, upload: { content } });
  }

  async download<Op extends Operation>(
    operation: Op,
    path: Path<Op>,
    params?: Params<Op>,
    range: ByteRange = {},
  ): Promise<Download> {
    return this.send(operation, path, params, {
      read: (response, signal) => new Download(response, { ...range, signal }),
      headers: rangeHeader(range),
    });
  }

  list<Op extends Operation>(operation: Op, path: Path<Op>, params?: Params<Op>): Pager<Item<Op>> {
    return new Pager((cursor) => {
      const next = cursor === undefined ? params : Object.assign({}, params, { cursor });
      return this.send(operation, path, next, { read: readJson<Page<Item<Op>>> });
    });
  }

  /** Opens a stream, which reconnects by the same request unless `resume` gives another. */
  async stream<Op extends Operation, Event, Start>(
    operation: Op,
    path: Path<Op>,
    options: Params<Op> & StreamOptions,
    format: EventFormat<Event>,
    resume?: (start: Start) => [Operation, Path<Operation>],
  ): Promise<EventStream<Event, Start>> {
    const { after, reconnectSeconds, onDisconnect, onReconnect, ...params } = options;
    const connect = (route: [Operation, Path<Operation>], call: CallOptions, after?: string) => {
      const headers: Record<string, string> = { accept: "text/event-stream" };
      if (after) headers["last-event-id"] = after;
      return this.send(route[0], route[1], call, { read: SseConnection.open, headers });
    };
    const first = await connect([operation, path], params, after);
    const reconnect = (after: string, signal: AbortSignal) =>
      resume
        ? connect(resume(stream.start), { signal, retrySeconds: 0 }, after)
        : connect([operation, path], { ...params, signal, retrySeconds: 0 }, after);
    const stream: EventStream<Event, Start> = new EventStream(first, format, reconnect, options);
    return stream;
  }

  async tunnel(path: Path<"open_tunnel">, options: CallOptions = {}): Promise<Tunnel> {
    const node = requireNode("a tunnel");
    const request = this.#prepare("open_tunnel", path, options);
    return this.#retry("open_tunnel", path, request.init, options, async () => {
      const opened = await node.openTunnel(request.url, request.init);
      if (opened instanceof Response) throw await responseFailure(opened);
      return opened;
    });
  }

  /** Sends one request without the API key, which a sandbox's port must never get. */
  async fetchWithoutKey(path: string, init: RequestInit): Promise<Response> {
    const headers = new Headers(this.#headers);
    for (const [name, value] of new Headers(init.headers)) headers.set(name, value);
    try {
      return await this.#fetch(this.url + path, { ...init, headers });
    } catch (cause) {
      throw networkFailure(cause, this.url, init.signal);
    }
  }

  /** Whatever `options` has beside `CallOptions` becomes the JSON body, or else the query. */
  async send<Op extends Operation, T>(
    operation: Op,
    path: Path<Op>,
    options: CallOptions = {},
    exchange: Exchange<T>,
  ): Promise<T> {
    const request = this.#prepare(operation, path, options, exchange);
    // A stream has been used up by the first attempt, even if that had no effect.
    const isUsedUp = exchange.upload && isStream(exchange.upload.content);
    const limits = isUsedUp ? { ...options, retrySeconds: 0 } : options;
    return await this.#retry(operation, path, request.init, limits, () =>
      this.#attempt(request, exchange),
    );
  }

  #prepare(
    operation: Operation,
    path: string[],
    options: CallOptions,
    extra: Pick<Exchange<unknown>, "headers" | "json"> = {},
  ): PreparedRequest {
    const { signal, retrySeconds, idempotencyKey, generation, settleOnAbort, ...fields } = options;
    const [method, template, hasJsonBody] = routes[operation];
    const headers = Object.assign({}, this.#headers, this.#authorization, extra.headers);
    if (hasJsonBody) headers["content-type"] = "application/json";
    if (method === "POST") headers["idempotency-key"] = checkedKey(idempotencyKey) ?? randomKey();
    return {
      url: this.url + fillPath(template, path) + (hasJsonBody ? "" : queryString(fields)),
      init: {
        method,
        headers,
        body: hasJsonBody ? JSON.stringify(extra.json ?? fields) : null,
        signal: settleOnAbort ? null : (signal ?? null),
        // With any other values of these two, Node keeps a copy of the whole body in memory.
        redirect: "error",
        window: null,
      },
    };
  }

  async #attempt<T>({ url, init }: PreparedRequest, exchange: Exchange<T>): Promise<T> {
    const upload = exchange.upload && new Upload(exchange.upload.content);
    let response: Response;
    try {
      const streamed = upload && { ...init, body: await upload.body(), duplex: "half" };
      response = await this.#fetch(url, streamed ?? init);
    } catch (cause) {
      upload?.abandon();
      throw upload?.sourceError ?? networkFailure(cause, url, init.signal);
    }
    this.#hasBeenAnswered = true;
    if (!response.ok) throw await responseFailure(response).finally(() => upload?.abandon());
    return await exchange.read(response, init.signal ?? undefined);
  }

  async #retry<T>(
    operation: Operation,
    path: string[],
    { headers }: PreparedRequest["init"],
    options: CallOptions,
    attempt: () => Promise<T>,
  ): Promise<T> {
    let policy: RetryPolicy | undefined;
    for (;;) {
      try {
        return await attempt();
      } catch (error) {
        if (!(error instanceof CoppiceError)) throw error;
        const { signal, settleOnAbort, retrySeconds = this.retrySeconds } = options;
        policy ??= new RetryPolicy(operation, path, headers, { ...options, retrySeconds });
        if (policy.isAlreadyDeleted(error)) return undefined as T;
        const waitMs = policy.prepareRetry(error, this.#hasBeenAnswered);
        await sleep(waitMs, settleOnAbort && policy.mayHaveTakenEffect ? undefined : signal);
      }
    }
  }
}

/** The base of each group of the client's methods. */
export abstract class Resource {
  protected readonly http: Transport;

  constructor(http: Transport) {
    this.http = http;
  }
}

async function readJson<T>(response: Response, signal: AbortSignal | undefined): Promise<T> {
  if (response.status === 204) return undefined as T;
  let text: string;
  try {
    text = await response.text();
  } catch (cause) {
    throw networkFailure(cause, response.url, signal);
  }
  return parseJson(text);
}

function findCredentials({ url, apiKey }: ClientOptions): Credentials {
  if (url !== undefined && apiKey !== undefined) return { url: String(url), apiKey };
  if (!platform) throw new ConfigError("outside Node, a Client needs both `url` and `apiKey`");
  return platform.findCredentials({
    ...(url !== undefined && { url: String(url) }),
    ...(apiKey !== undefined && { apiKey }),
  });
}

function baseUrl(text: string): string {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url?.protocol !== "http:" && url?.protocol !== "https:") {
    throw new ConfigError(`${quote(text)} is not an http:// or https:// URL`);
  }
  return url.origin + url.pathname.replace(/\/$/, "");
}

function fillPath(template: string, values: string[]): string {
  let path = "";
  let rest = 0;
  for (const value of values) {
    path += template.slice(rest, template.indexOf("{", rest)) + pathSegment(value);
    rest = template.indexOf("}", rest) + 1;
  }
  return path + template.slice(rest);
}

export function pathSegment(value: unknown): string {
  // A URL cannot hold these, and without them the request would reach another route.
  if (typeof value !== "string" || value === "" || value === "." || value === "..") {
    throw new TypeError(`${JSON.stringify(value)} is neither an id nor a name`);
  }
  return encodeURIComponent(value);
}

function queryString(fields: object): string {
  const pairs = Object.entries(fields).flatMap(([name, value]: [string, unknown]) => {
    if (value === undefined || value === null) return [];
    if (name === "labels") return Object.entries(value).map((label) => ["label", selector(label)]);
    return [value].flat().map((item) => [name === "pageSize" ? "limit" : name, String(item)]);
  });
  return pairs.length > 0 ? `?${new URLSearchParams(pairs)}` : "";
}

/** Skipping or misreading a label would widen the filter, and a bulk delete with it. */
function selector([name, value]: [string, unknown]): string {
  if (typeof value !== "string" || name.includes("=")) {
    throw new TypeError(
      `the label ${quote(name)} needs a string as its value, and no = in its name`,
    );
  }
  return `${name}=${value}`;
}

function checkedKey(key: string | undefined): string | undefined {
  if (key !== undefined && !HEADER_TOKEN.test(key)) {
    throw new TypeError("an idempotency key is ASCII, with no spaces");
  }
  return key;
}

/** Browsers have `randomUUID` only on secure origins. */
function randomKey(): string {
  return crypto.randomUUID?.() ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
}
