import type * as models from "../generated/models.ts";
import { decode, fromBase64, parseJson, toBytes } from "../http/bytes.ts";
import type { EventFormat, EventStream, StreamOptions } from "../http/event-stream.ts";
import type { Pager } from "../http/pager.ts";
import { type CallOptions, Resource } from "../http/transport.ts";

const MAX_STDIN_BYTES = 1 << 20;

/** A piece of what a command printed. */
export class Output {
  readonly type: "stdout" | "stderr";
  readonly id: string;
  /** Bytes that are not UTF-8 become U+FFFD. */
  readonly text: string;
  /** The exact output: the text, unless it is not UTF-8. */
  readonly content: string | Uint8Array;

  constructor(type: "stdout" | "stderr", id: string, output: models.Output) {
    this.type = type;
    this.id = id;
    this.content = "text" in output ? output.text : fromBase64(output.base64);
    this.text = typeof this.content === "string" ? this.content : decode(this.content);
  }

  /** The exact bytes. */
  get data(): Uint8Array {
    return toBytes(this.content);
  }
}

export type CommandEvent =
  | Output
  | ({ type: "gap"; id: string } & models.Gap)
  | ({ type: "exit"; id: string } & models.Exit);

/** It ends after `exit`. Its `start` is the command as it was when the stream began. */
export type CommandEvents = EventStream<CommandEvent, models.Command>;

export type StartCommand = Omit<models.RunCommand, "wait_s">;

const COMMAND_EVENTS: EventFormat<CommandEvent> = {
  last: "exit",
  parse({ event: type, id, data }) {
    if (type === "exit") return Object.assign(parseJson<models.Exit>(data), { type, id } as const);
    if (type === "gap") return { type, id, ...parseJson<models.Gap>(data) };
    const isOutput = type === "stdout" || type === "stderr";
    return isOutput ? new Output(type, id, parseJson(data)) : undefined;
  },
};

/** Pass the sandbox's `generation` to have a command, its input or a signal retried. */
export class CommandsApi extends Resource {
  /** Starts a command in the background. */
  start(sandbox: string, request: StartCommand & CallOptions): Promise<models.Command> {
    return this.http.call("run_command", [sandbox], request);
  }

  /** Resolves with the output once the command ends. If `wait_s` passes first, it runs on. */
  run(
    sandbox: string,
    request: StartCommand & { wait_s: number } & CallOptions,
  ): Promise<models.CommandResult> {
    return this.http.call("run_command", [sandbox], request) as Promise<models.CommandResult>;
  }

  /** Starts a command and follows it. Closing the stream leaves the command running. */
  stream(
    sandbox: string,
    request: StartCommand & CallOptions & Omit<StreamOptions, "after">,
  ): Promise<CommandEvents> {
    return this.http.stream(
      "run_command",
      [sandbox],
      request,
      COMMAND_EVENTS,
      (command: models.Command) => ["follow_command", [sandbox, command.id]],
    );
  }

  list(sandbox: string, options?: models.ListCommandsQuery & CallOptions): Pager<models.Command> {
    return this.http.list("list_commands", [sandbox], options);
  }

  get(
    sandbox: string,
    command: string,
    options?: models.GetCommandQuery & CallOptions,
  ): Promise<models.Command> {
    return this.http.call("get_command", [sandbox, command], options);
  }

  /** Follows a command from the start of its output, or from `after`. */
  events(
    sandbox: string,
    command: string,
    options: models.FollowCommandQuery & CallOptions & StreamOptions = {},
  ): Promise<CommandEvents> {
    return this.http.stream("follow_command", [sandbox, command], options, COMMAND_EVENTS);
  }

  /** Writes to a command that has `stdin_open` or a terminal, in as many requests as it takes. */
  async writeStdin(
    sandbox: string,
    command: string,
    data: string | Uint8Array,
    { close, idempotencyKey, ...options }: models.WriteStdinQuery & CallOptions = {},
  ): Promise<void> {
    const bytes = toBytes(data);
    let offset = 0;
    do {
      const end = offset + MAX_STDIN_BYTES;
      const params = {
        ...options,
        ...(close && end >= bytes.length && { close }),
        idempotencyKey: idempotencyKey && `${idempotencyKey}.${offset}`,
      };
      await this.http.upload(
        "write_stdin",
        [sandbox, command],
        params,
        bytes.subarray(offset, end),
      );
      offset = end;
    } while (offset < bytes.length);
  }

  /** Sends a signal, given by its number or by a name such as `"TERM"`. */
  signal(
    sandbox: string,
    command: string,
    signal: models.Signal,
    options?: CallOptions,
  ): Promise<void> {
    // This one body cannot share an object with the options, whose `signal` is the AbortSignal.
    const json: models.SendSignal = { signal };
    return this.http.send("signal_command", [sandbox, command], options, { json, read: () => {} });
  }

  resize(sandbox: string, command: string, size: models.TerminalSize & CallOptions): Promise<void> {
    return this.http.call("resize_terminal", [sandbox, command], size);
  }
}
