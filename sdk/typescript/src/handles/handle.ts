/** What all handles share: a record, and the rule that a block deletes only what it created. */

import { type Client, defaultClient } from "../api/client.ts";
import { NotFoundError } from "../errors.ts";
import type { CallOptions } from "../http/transport.ts";
import { haltIfExiting, onInterrupt, warnOfLeak } from "./interrupt.ts";

export interface HandleOptions extends CallOptions {
  /** By default, a client that is configured from the environment. */
  client?: Client | undefined;
}

/** Whether the call that returned a handle also created the thing. */
export type Origin = "created" | "found";

export function withClient<T extends HandleOptions>(options: T): [Client, Omit<T, "client">] {
  const { client = defaultClient(), ...rest } = options;
  return [client, rest];
}

export function ignoreNotFound(error: unknown): void {
  if (!(error instanceof NotFoundError)) throw error;
}

export abstract class Handle<Info extends { id: string }> implements AsyncDisposable {
  readonly id: string;
  /** The record as it was last seen. `refresh` fetches it again. */
  info: Info;
  readonly #client: Client;
  #isOwned: boolean;

  constructor(client: Client, info: Info, origin: Origin) {
    this.id = info.id;
    this.info = info;
    this.#client = client;
    this.#isOwned = origin === "created";
  }

  get client(): Client {
    return this.#client;
  }

  async refresh(options?: CallOptions): Promise<Info> {
    this.info = await this.fetchInfo(options);
    return this.info;
  }

  /** Makes the block that owns it leave it alone. */
  keep(): this {
    this.#isOwned = false;
    return this;
  }

  /**
   * `await using` reads this property when its block begins, and calls the result when it ends. So
   * the getter is what tells a handle in a block from one that is meant to outlive the program.
   */
  get [Symbol.asyncDispose](): () => Promise<void> {
    const release = async () => {
      if (this.#isOwned) await this.discard().catch(ignoreNotFound);
    };
    const unregister = onInterrupt(release);
    return async () => {
      try {
        await release();
      } finally {
        unregister();
        await haltIfExiting();
      }
    };
  }

  protected abstract fetchInfo(options: CallOptions | undefined): Promise<Info>;

  /** What the end of its block does to it. */
  protected abstract discard(): Promise<unknown>;
}

/**
 * Runs `body`, and then disposes of the resource, also after an exception or Ctrl-C. It is
 * `await using` for runtimes that lack that syntax.
 *
 * ```ts
 * const files = await scoped(Sandbox.create(), (box) => box.run("ls"));
 * ```
 */
export async function scoped<Resource extends AsyncDisposable, Result>(
  resource: Resource | Promise<Resource>,
  body: (resource: Resource) => Result | Promise<Result>,
): Promise<Result> {
  const acquired = await resource;
  const dispose = acquired[Symbol.asyncDispose].bind(acquired);
  let result: Result;
  try {
    result = await body(acquired);
  } catch (error) {
    // The body's error is the one that explains what went wrong.
    await dispose().then(undefined, warnOfLeak);
    throw error;
  }
  await dispose();
  return result;
}
