/** Turns what `fetch` throws, and responses that are not successes, into the SDK's errors. */

import {
  type ApiError,
  type ApiErrorFields,
  apiError,
  ConfigError,
  ConnectError,
  TransportError,
} from "../errors.ts";
import { platform } from "../platform.ts";
import { type Chunks, collect, decode, iterate, quote, slice } from "./bytes.ts";

const ERROR_BODY_BYTES = 64 << 10;
const RETRYABLE_STATUSES = [408, 429, 502, 503, 504];

type SystemError = Error & { code?: string; syscall?: string; errors?: SystemError[] };

/** Node's `fetch` wraps the cause, and gives one for each address that it tried. */
function rootCause(error: unknown): SystemError {
  if (!(error instanceof Error)) return new Error(String(error));
  const inner = error.cause ?? (error as SystemError).errors?.[0];
  return inner instanceof Error ? rootCause(inner) : error;
}

/** Returns what to throw after `fetch`, or the reading of a body, has thrown `cause`. */
export function networkFailure(cause: unknown, url: string, signal?: AbortSignal | null): unknown {
  if (signal?.aborted) return signal.reason;
  const { code = "", syscall, message } = rootCause(cause);
  const server = URL.canParse(url) ? new URL(url).origin : "Coppice";
  if (message === "unexpected redirect" || message === "bad port") {
    return new ConfigError(`cannot call ${server} (${message}); check the URL`, { cause });
  }
  if (/CERT|UNABLE_TO_VERIFY/.test(code)) {
    const advice = "if its certificate is from a private CA, name that in NODE_EXTRA_CA_CERTS";
    return new ConnectError(`cannot trust ${server} (${message}); ${advice}`, { cause });
  }
  if (syscall === "connect" || syscall === "getaddrinfo" || code === "UND_ERR_CONNECT_TIMEOUT") {
    const advice = "check the URL, and that Coppice is running";
    return new ConnectError(`cannot connect to ${server} (${message}); ${advice}`, { cause });
  }
  const advice = platform ? "" : "; it may be down, or may not allow this page's origin";
  return new TransportError(`the connection to ${server} broke (${message})${advice}`, { cause });
}

/** Whether Node's `fetch` gave up on a live connection, as it does after 300 s with no answer. */
export function isHeadersTimeout(error: unknown): boolean {
  return rootCause(error).code === "UND_ERR_HEADERS_TIMEOUT";
}

/** A response's body, which ends with a `TransportError` if it breaks off. */
export async function* bodyChunks(response: Response, signal?: AbortSignal | null): Chunks {
  try {
    if (response.body) yield* iterate(response.body);
  } catch (cause) {
    throw networkFailure(cause, response.url, signal);
  }
}

/** `fallbackCode` is for a body that is not in Coppice's format. */
export async function responseFailure(response: Response, fallbackCode = ""): Promise<ApiError> {
  const { status, headers } = response;
  const start = slice(bodyChunks(response), 0, ERROR_BODY_BYTES);
  const text = await collect(start).then(decode, () => "");
  const fields = parseErrorBody(text) ?? {
    code: fallbackCode,
    message: `the server answered ${status}: ${quote(text)}`,
    retryable: RETRYABLE_STATUSES.includes(status),
  };
  return apiError({ ...fields, status, retry_after: parseRetryAfter(headers.get("retry-after")) });
}

/** The gateway's own error, if it has answered in place of a sandbox's port. The body stays unread. */
export async function gatewayFailure(response: Response): Promise<ApiError | undefined> {
  const size = Number(response.headers.get("content-length") ?? Infinity);
  if (response.status < 400 || size > ERROR_BODY_BYTES) return undefined;
  const error = await responseFailure(response.clone());
  // Every response gets this header, but only the gateway's own errors repeat its value.
  return error.request_id === response.headers.get("x-request-id") ? error : undefined;
}

function parseErrorBody(text: string): ApiErrorFields | undefined {
  try {
    const body = JSON.parse(text);
    return typeof body.code === "string" && typeof body.message === "string" ? body : undefined;
  } catch {
    return undefined;
  }
}

/** The header has either a number of seconds or a date. */
function parseRetryAfter(header: string | null): number | undefined {
  if (header === null) return undefined;
  const seconds = /^\d+$/.test(header) ? Number(header) : (Date.parse(header) - Date.now()) / 1000;
  return Number.isNaN(seconds) ? undefined : Math.max(0, seconds);
}
