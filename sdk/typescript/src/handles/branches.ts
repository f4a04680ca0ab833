import { CoppiceError } from "../errors.ts";
import type * as models from "../generated/models.ts";
import type { CommandLine, RunOptions } from "./command.ts";
import type { CommandResult } from "./command-result.ts";
import type { Sandbox } from "./sandbox.ts";

/** The work failed in at least one branch. The others have finished. */
export class BranchError extends CoppiceError {
  /** Each branch's value or error, in order. */
  readonly results: PromiseSettledResult<unknown>[];

  constructor(results: PromiseSettledResult<unknown>[]) {
    const failures = results.filter((result) => result.status === "rejected");
    const cause: unknown = failures[0]?.reason;
    super(`${failures.length} of ${results.length} branches failed, the first with ${cause}`, {
      cause,
    });
    this.results = results;
  }
}

/** The sandboxes of one branch call. A block deletes them all, except those that it keeps. */
export class Branches extends Array<Sandbox> implements AsyncDisposable {
  /** Makes `map`, `filter` and the like return plain arrays. */
  static override get [Symbol.species](): ArrayConstructor {
    return Array;
  }

  /** The moment that they all started from. */
  readonly snapshot: models.Snapshot;
  /** Taking a sandbox out of the array must not make the block forget it. */
  readonly #created: Sandbox[];

  constructor(sandboxes: Sandbox[], snapshot: models.Snapshot) {
    super();
    this.push(...sandboxes);
    this.snapshot = snapshot;
    this.#created = sandboxes;
  }

  /** Calls `work` for all of them at once. If any call fails, it throws `BranchError` once all have ended. */
  async gather<T>(work: (branch: Sandbox, index: number) => T | Promise<T>): Promise<T[]> {
    const results = await Promise.allSettled(
      this.map(async (branch, index) => work(branch, index)),
    );
    if (results.every((result) => result.status === "fulfilled")) {
      return results.map((result) => result.value);
    }
    throw new BranchError(results);
  }

  /** Runs a command in all of them at once. Each gets its position as `COPPICE_BRANCH_INDEX`. */
  run(command: CommandLine, options: RunOptions = {}): Promise<CommandResult[]> {
    return this.gather((branch, index) =>
      branch.run(command, {
        ...options,
        env: { COPPICE_BRANCH_INDEX: String(index), ...options.env },
      }),
    );
  }

  get [Symbol.asyncDispose](): () => Promise<void> {
    const disposers = this.#created.map((branch) => branch[Symbol.asyncDispose]);
    return async () => {
      const disposals = disposers.map((dispose) => dispose());
      // One failure must not end the block while the other deletes are still under way.
      await Promise.allSettled(disposals);
      await Promise.all(disposals);
    };
  }
}
