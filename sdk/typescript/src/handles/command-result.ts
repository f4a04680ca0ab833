import type { CommandEvent, CommandEvents } from "../api/commands.ts";
import {
  CoppiceError,
  GuestError,
  HistoryChangedError,
  NotFoundError,
  ProtocolError,
  SandboxFailedError,
} from "../errors.ts";
import type * as models from "../generated/models.ts";
import { MAX_OUTPUT_BYTES, OutputBuffer } from "./output-buffer.ts";

const QUOTED_CHARACTERS = 2000;

export interface OutputOptions {
  /** Called with each piece of stdout as it arrives. A promise that it returns is awaited. */
  onStdout?: ((text: string) => unknown) | undefined;
  onStderr?: ((text: string) => unknown) | undefined;
  /** How much of each of stdout and stderr the result holds. The default is 16 MiB. */
  maxOutputBytes?: number | undefined;
}

export interface WaitOptions extends OutputOptions {
  /** Throw `CommandFailedError` unless the command exits with 0. */
  check?: boolean | undefined;
}

export class CommandResult {
  readonly id: string;
  /** Bytes that are not UTF-8 become U+FFFD. */
  readonly stdout: string;
  readonly stderr: string;
  /** Null if the command did not exit by itself. */
  readonly exit_code: number | null;
  readonly signal: number | null;
  readonly reason: models.ExitReason;
  /** Whether output is missing: its middle was cut, or the sandbox dropped it before it was read. */
  readonly truncated: boolean;
  readonly #output: Record<"stdout" | "stderr", OutputBuffer>;

  constructor(
    id: string,
    exit: models.Exit,
    output: Record<"stdout" | "stderr", OutputBuffer>,
    hasGap: boolean,
  ) {
    this.#output = output;
    this.id = id;
    this.stdout = output.stdout.text();
    this.stderr = output.stderr.text();
    this.exit_code = exit.exit_code ?? null;
    this.signal = exit.signal ?? null;
    this.reason = exit.reason;
    this.truncated = hasGap || output.stdout.truncated || output.stderr.truncated;
  }

  get ok(): boolean {
    return this.reason === "exited" && this.exit_code === 0;
  }

  get stdoutBytes(): Uint8Array {
    return this.#output.stdout.bytes();
  }

  get stderrBytes(): Uint8Array {
    return this.#output.stderr.bytes();
  }

  /** Throws `CommandFailedError` unless the command exited with 0. */
  check(): this {
    if (!this.ok) throw new CommandFailedError(this);
    return this;
  }
}

/** A command that was checked did not exit with 0. */
export class CommandFailedError extends CoppiceError {
  declare readonly result: CommandResult;

  constructor(result: CommandResult) {
    const { reason, exit_code, signal } = result;
    const cause = reason === "signaled" ? `signal ${signal}` : reason;
    const ending = reason === "exited" ? `exited with ${exit_code}` : `was killed (${cause})`;
    const output = printable((result.stderr || result.stdout).slice(-QUOTED_CHARACTERS).trimEnd());
    super(`command ${result.id} ${ending}${output && `:\n${output}`}`);
    attachResult(this, result);
  }
}

/** The command's sandbox died, was deleted or was rolled back while the command ran. */
export class CommandLostError extends GuestError {
  /** What the command had printed until then. */
  declare readonly result: CommandResult;

  constructor(result: CommandResult) {
    const message = `command ${result.id} was lost: its sandbox died, was deleted or was rolled back`;
    super({ code: "command_lost", message, retryable: false });
    attachResult(this, result);
  }
}

/** It is not enumerable, so that printing the error does not print megabytes of output. */
function attachResult(error: Error, result: CommandResult): void {
  Object.defineProperty(error, "result", { value: result });
}

/** A message ends up in a terminal, which a guest's control characters must not drive. */
function printable(text: string): string {
  return text.replace(/[^\P{Cc}\n\t]/gu, "\ufffd");
}

/** An open connection reports these as the reason `lost`, but one that reconnects gets the error. */
const LOSSES = [SandboxFailedError, NotFoundError, HistoryChangedError];

function lossAsExit(error: unknown): CommandEvent {
  if (!LOSSES.some((type) => error instanceof type)) throw error;
  return { type: "exit", id: "", reason: "lost" };
}

/** Reads a command's events to their end. */
export async function gatherResult(
  events: CommandEvents,
  options: WaitOptions,
): Promise<CommandResult> {
  const { onStdout, onStderr, maxOutputBytes = MAX_OUTPUT_BYTES, check } = options;
  const output = {
    stdout: new OutputBuffer(maxOutputBytes),
    stderr: new OutputBuffer(maxOutputBytes),
  };
  let hasGap = false;
  try {
    for (;;) {
      const event = await events.read().catch(lossAsExit);
      if (!event) throw new ProtocolError("the command's events have no exit");
      if (event.type === "gap") {
        hasGap = true;
      } else if (event.type === "exit") {
        const result = new CommandResult(events.start.id, event, output, hasGap);
        if (result.reason === "lost") throw new CommandLostError(result);
        return check ? result.check() : result;
      } else {
        output[event.type].push(event.content);
        const callback = event.type === "stdout" ? onStdout : onStderr;
        if (callback) await callback(event.text);
      }
    }
  } finally {
    events.close();
  }
}
