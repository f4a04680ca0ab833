import type { CommandEvents, StartCommand } from "../api/commands.ts";
import { HistoryChangedError } from "../errors.ts";
import type * as models from "../generated/models.ts";
import type { StreamOptions } from "../http/event-stream.ts";
import type { CallOptions } from "../http/transport.ts";
import { type CommandResult, gatherResult, type WaitOptions } from "./command-result.ts";
import { Handle, ignoreNotFound, type Origin } from "./handle.ts";
import { createOrUndo, haltIfExiting, onInterrupt, warnOfLeak } from "./interrupt.ts";
import type { Sandbox } from "./sandbox.ts";

/** A script for bash, or a program and its arguments. */
export type CommandLine = string | readonly string[];
export type StartOptions = Omit<StartCommand, "command" | "argv"> & CallOptions;
export type RunOptions = Omit<StartOptions, "stdin_open"> & WaitOptions;

/** A command in a sandbox. A block that started it kills it, and otherwise it outlives the program. */
export class Command extends Handle<models.Command> {
  readonly #sandbox: Sandbox;
  /** Settles when the latest write has. */
  #written: Promise<unknown> = Promise.resolve();

  constructor(sandbox: Sandbox, info: models.Command, origin: Origin) {
    super(sandbox.client, info, origin);
    this.#sandbox = sandbox;
  }

  /** Follows its output from the start, or from `after`. */
  events(
    options?: models.FollowCommandQuery & CallOptions & StreamOptions,
  ): Promise<CommandEvents> {
    return this.client.commands.events(this.#sandbox.id, this.id, options);
  }

  /** Resolves with all of its output once it ends. An abort leaves it running. */
  async wait(options: WaitOptions & CallOptions = {}): Promise<CommandResult> {
    const { onStdout, onStderr, maxOutputBytes, check, ...call } = options;
    return gatherResult(await this.events(call), options);
  }

  /**
   * Writes to its terminal or its open stdin. Writes arrive in order, even if you do not await each.
   * If one fails, so do those that were waiting behind it, which would leave a hole in the input.
   */
  write(data: string | Uint8Array, options?: models.WriteStdinQuery & CallOptions): Promise<void> {
    const written = this.#written.then(() =>
      this.client.commands.writeStdin(
        this.#sandbox.id,
        this.id,
        data,
        inGeneration(this.#sandbox, options),
      ),
    );
    this.#written = written;
    return written.finally(() => {
      if (this.#written === written) this.#written = Promise.resolve();
    });
  }

  closeStdin(options?: CallOptions): Promise<void> {
    return this.write("", { ...options, close: true });
  }

  /** Sends a signal, given by its number or by a name such as `"TERM"`. */
  signal(signal: models.Signal, options?: CallOptions): Promise<void> {
    return this.client.commands.signal(
      this.#sandbox.id,
      this.id,
      signal,
      inGeneration(this.#sandbox, options),
    );
  }

  /** Kills it and its children. One that has already ended is no error. */
  kill(options?: CallOptions): Promise<void> {
    return this.signal("KILL", options).catch(ignoreNotFound);
  }

  resize(cols: number, rows: number, options?: CallOptions): Promise<void> {
    return this.client.commands.resize(this.#sandbox.id, this.id, { ...options, cols, rows });
  }

  protected fetchInfo(options: CallOptions | undefined): Promise<models.Command> {
    return this.client.commands.get(this.#sandbox.id, this.id, options);
  }

  protected discard(): Promise<void> {
    return this.kill();
  }
}

/**
 * Generations only rise. So if a retry finds the sandbox in the one that was last seen before the
 * first attempt, the guest still knows that attempt's key. A stale record can only refuse a retry.
 */
function inGeneration<T extends CallOptions>(sandbox: Sandbox, options: T | undefined) {
  return Object.assign({ generation: sandbox.info.generation }, options) as T;
}

function commandRequest(sandbox: Sandbox, line: CommandLine, options: StartOptions) {
  const program = typeof line === "string" ? { command: line } : { argv: [...line] };
  return Object.assign(inGeneration(sandbox, options), program);
}

/** After someone else's rollback, a fresh record lets later commands be retried again. */
async function refreshIfStale(sandbox: Sandbox, error: unknown): Promise<never> {
  if (error instanceof HistoryChangedError)
    await sandbox.refresh({ retrySeconds: 0 }).catch(() => {});
  throw error;
}

export function startCommand(
  sandbox: Sandbox,
  line: CommandLine,
  options: StartOptions,
): Promise<Command> {
  return createOrUndo(
    commandRequest(sandbox, line, options),
    async (request) =>
      new Command(sandbox, await sandbox.client.commands.start(sandbox.id, request), "created"),
    (command) => command.kill(),
  ).catch((error) => refreshIfStale(sandbox, error));
}

export async function runCommand(
  sandbox: Sandbox,
  line: CommandLine,
  options: RunOptions,
): Promise<CommandResult> {
  const { onStdout, onStderr, maxOutputBytes, check, ...start } = options;
  const kill = (events: CommandEvents) => {
    return new Command(sandbox, events.start, "created").kill().finally(events.close);
  };
  const events = await createOrUndo(
    commandRequest(sandbox, line, start),
    (request) => sandbox.client.commands.stream(sandbox.id, request),
    kill,
  ).catch((error) => refreshIfStale(sandbox, error));
  const unregister = onInterrupt(() => kill(events));
  let hasCallbackFailed = false;
  const observed = (callback: typeof onStdout) =>
    callback &&
    (async (text: string) => {
      try {
        await callback(text);
      } catch (error) {
        hasCallbackFailed = true;
        throw error;
      }
    });
  try {
    return await gatherResult(events, {
      maxOutputBytes,
      check,
      onStdout: observed(onStdout),
      onStderr: observed(onStderr),
    });
  } catch (error) {
    // After any other error, the command has ended or cannot be reached.
    if (hasCallbackFailed || start.signal?.aborted) await kill(events).catch(warnOfLeak);
    throw error;
  } finally {
    unregister();
    await haltIfExiting();
  }
}
