/**
 * When a failed request is sent again.
 *
 * A request that certainly had no effect is always safe to repeat. One whose outcome is unknown is
 * repeated only if two of it do what one does.
 */

import {
  ApiError,
  ConnectError,
  type CoppiceError,
  LimitExceededError,
  NotFoundError,
  TransportError,
} from "../errors.ts";
import { type Operations, routes } from "../generated/routes.ts";
import { isHeadersTimeout } from "./failure.ts";

type Operation = keyof Operations;

const FIRST_DELAY_MS = 50;
const LONGEST_DELAY_MS = 2000;

/** A secret is shown only once, and a second move would find no source, or another file. */
const UNREPEATABLE_POSTS = new Set<Operation>([
  "create_key",
  "create_child_key",
  "create_share",
  "create_sign_in_code",
  "sign_in",
  "move_file",
  "move_volume_file",
]);

/** The guest keeps these calls' idempotency keys, so it forgets them when it is rolled back. */
const GUEST_KEYED_POSTS = new Set<Operation>(["run_command", "write_stdin", "signal_command"]);

const idWith = (prefix: string) => new RegExp(`^${prefix}[0-9a-hjkmnp-tv-z]{18}$`);
const ALWAYS_AN_ID = /^/;

/** By the time of a repeat, a name or a filter may match something else. An id cannot. */
const REPEATABLE_TARGETS: Partial<Record<Operation, RegExp>> = {
  delete_sandbox: idWith("sb"),
  update_sandbox: idWith("sb"),
  delete_snapshot: idWith("sn"),
  delete_volume: idWith("vo"),
  delete_webhook: ALWAYS_AN_ID,
  update_webhook: ALWAYS_AN_ID,
  delete_backup: ALWAYS_AN_ID,
  revoke_key: ALWAYS_AN_ID,
  revoke_child_key: ALWAYS_AN_ID,
};

function isRepeatable(operation: Operation, path: string[], generation?: number): boolean {
  const [method] = routes[operation];
  if (method === "GET" || method === "PUT") return true;
  if (method !== "POST") return REPEATABLE_TARGETS[operation]?.test(path[0] ?? "") ?? false;
  if (GUEST_KEYED_POSTS.has(operation)) return generation !== undefined;
  return !UNREPEATABLE_POSTS.has(operation);
}

/** Whether the request was turned away before it could do anything, for a reason that passes. */
function hadNoEffect(error: unknown): boolean {
  if (error instanceof ApiError) return error.code === "rate_limited" || error.code === "no_leader";
  return error instanceof ConnectError;
}

/**
 * Whether the request may have had its effect, and the fault should clear within moments. A full
 * fleet or quota stays full until something is deleted, perhaps by this same caller.
 */
function isOutcomeUnknown(error: unknown): boolean {
  if (hadNoEffect(error)) return false;
  if (!(error instanceof ApiError)) return error instanceof TransportError;
  const { code, status, retryable } = error;
  return retryable && code !== "no_capacity" && (code === "" || status === 408 || status === 503);
}

interface RetryOptions {
  retrySeconds: number;
  idempotencyKey?: string | undefined;
  generation?: number | undefined;
}

/** Decides on the retries of one call, and changes its headers for them. */
export class RetryPolicy {
  readonly #operation: Operation;
  readonly #method: string;
  readonly #headers: Record<string, string>;
  readonly #options: RetryOptions;
  readonly #backoff: Backoff;
  #isRepeatable: boolean;
  /** The failure of the latest attempt whose outcome is unknown. */
  #unresolved: CoppiceError | undefined;

  constructor(
    operation: Operation,
    path: string[],
    headers: Record<string, string>,
    options: RetryOptions,
  ) {
    this.#operation = operation;
    [this.#method] = routes[operation];
    this.#headers = headers;
    this.#options = options;
    this.#backoff = new Backoff(options.retrySeconds);
    this.#isRepeatable = isRepeatable(operation, path, options.generation);
  }

  get mayHaveTakenEffect(): boolean {
    return this.#unresolved !== undefined;
  }

  /** Whether this error only shows that an earlier attempt at a delete succeeded. */
  isAlreadyDeleted(error: CoppiceError): boolean {
    return this.#method === "DELETE" && this.mayHaveTakenEffect && error instanceof NotFoundError;
  }

  /** Returns how many milliseconds to wait before the next attempt, or throws the call's error. */
  prepareRetry(error: CoppiceError, hasClientBeenAnswered: boolean): number {
    const key = this.#headers["idempotency-key"];
    if (key !== undefined) error.idempotencyKey = key;
    const isCommand = this.#operation === "run_command";
    const hasOwnKey = key !== this.#options.idempotencyKey;

    if (isCommand && hasOwnKey && error instanceof LimitExceededError && !this.#unresolved) {
      // A guest remembers only so many keys in a day, and then takes only commands that have none.
      delete this.#headers["idempotency-key"];
      this.#isRepeatable = false;
      return 0;
    }
    // A command that is slow to read has taken none of this input.
    const isInputFull = this.#operation === "write_stdin" && error instanceof LimitExceededError;
    if (this.#isRepeatable && isOutcomeUnknown(error)) {
      this.#unresolved = error;
      const { generation } = this.#options;
      if (generation !== undefined) this.#headers["coppice-generation"] = String(generation);
      // A long job, such as a drain or a template's first build, is still under way.
      if (this.#method === "POST" && !isCommand && isHeadersTimeout(error)) this.#backoff.reset();
    } else if (!hadNoEffect(error) && !isInputFull) {
      throw error;
    } else if (error instanceof ConnectError && !hasClientBeenAnswered && !this.#unresolved) {
      // The URL is more likely to be wrong than the gateway is to be restarting.
      throw error;
    }
    const waitMs = this.#backoff.next(error);
    // An error that promises "no effect" must not stand for a call that may have had one.
    if (waitMs === undefined) throw this.#unresolved ?? error;
    return waitMs;
  }
}

/** Exponential backoff with jitter, for a limited time from the first failure. */
export class Backoff {
  readonly #budgetMs: number;
  #deadline: number | undefined;
  #delayMs = FIRST_DELAY_MS;

  constructor(budgetSeconds: number) {
    this.#budgetMs = budgetSeconds * 1000;
  }

  reset(): void {
    this.#deadline = undefined;
    this.#delayMs = FIRST_DELAY_MS;
  }

  /** Returns how many milliseconds to wait after this error, or undefined if the time is up. */
  next(error: unknown): number | undefined {
    const now = performance.now();
    this.#deadline ??= now + this.#budgetMs;
    const askedMs = (error instanceof ApiError ? (error.retry_after ?? 0) : 0) * 1000;
    const waitMs = askedMs + (this.#delayMs * (1 + Math.random())) / 2;
    this.#delayMs = Math.min(this.#delayMs * 2, LONGEST_DELAY_MS);
    return now + waitMs <= this.#deadline ? waitMs : undefined;
  }
}
