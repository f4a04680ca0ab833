import { UnauthorizedError } from "../errors.ts";
import type * as models from "../generated/models.ts";
import { abortable } from "../http/abort.ts";
import type { Pager } from "../http/pager.ts";
import type { CallOptions } from "../http/transport.ts";
import { isStream } from "../http/upload.ts";
import type { Tunnel } from "../platform.ts";
import { Branches } from "./branches.ts";
import {
  Command,
  type CommandLine,
  type RunOptions,
  runCommand,
  type StartOptions,
  startCommand,
} from "./command.ts";
import type { CommandResult } from "./command-result.ts";
import { readWhole, SandboxFiles } from "./files.ts";
import { Handle, type HandleOptions, ignoreNotFound, scoped, withClient } from "./handle.ts";
import { type Cell, type CellOptions, Contexts, runCell } from "./interpreter.ts";
import { createOrUndo } from "./interrupt.ts";
import { Snapshot } from "./snapshot.ts";

/** The command line sends the same script, and the console recognises a terminal by it. */
const LOGIN_SHELL = "command -v bash >/dev/null && exec bash -l; exec sh -l";

export type CreateOptions = models.CreateSandbox & HandleOptions;
export type BranchOptions = Omit<models.BranchSandbox, "count"> & CallOptions;
export interface MapOptions {
  /** How to make the branches. */
  branch?: BranchOptions | undefined;
  /** Aborting it deletes the branches. */
  signal?: AbortSignal | undefined;
}
export type TerminalOptions = Omit<StartOptions, "pty"> &
  Partial<models.TerminalSize> & {
    /** A login shell, by default. */
    command?: CommandLine;
  };

/** A Linux microVM. */
export class Sandbox extends Handle<models.Sandbox> {
  readonly #portTokens = new Map<number, string>();

  /** Resolves once it takes commands. A block deletes it, and otherwise it outlives the program. */
  static async create(options: CreateOptions = {}): Promise<Sandbox> {
    const [client, fields] = withClient(options);
    return createOrUndo(
      fields,
      async (request) => new Sandbox(client, await client.sandboxes.create(request), "created"),
      (sandbox) => sandbox.delete(),
    );
  }

  /** Finds a sandbox by its id or name, and wakes nothing. A block does not delete it. */
  static async get(sandbox: string, options: HandleOptions = {}): Promise<Sandbox> {
    const [client, call] = withClient(options);
    return new Sandbox(client, await client.sandboxes.get(sandbox, call), "found");
  }

  /** The same as `get`. */
  static connect(sandbox: string, options?: HandleOptions): Promise<Sandbox> {
    return Sandbox.get(sandbox, options);
  }

  static list(options: models.ListSandboxesQuery & HandleOptions = {}): Pager<Sandbox> {
    const [client, query] = withClient(options);
    return client.sandboxes.list(query).map((info) => new Sandbox(client, info, "found"));
  }

  // Commands

  /** Runs a command to its end, whatever its exit code. An abort or Ctrl-C kills it. */
  run(command: CommandLine, options: RunOptions = {}): Promise<CommandResult> {
    return runCommand(this, command, options);
  }

  /** Starts a command in the background. */
  start(command: CommandLine, options: StartOptions = {}): Promise<Command> {
    return startCommand(this, command, options);
  }

  /** Starts a shell on a terminal, all of whose output is `stdout`. */
  terminal({
    command = LOGIN_SHELL,
    cols = 80,
    rows = 24,
    ...options
  }: TerminalOptions = {}): Promise<Command> {
    return this.start(command, { ...options, pty: { cols, rows } });
  }

  /** Finds a command by its id. A block does not kill it. */
  async command(id: string, options?: models.GetCommandQuery & CallOptions): Promise<Command> {
    return new Command(this, await this.client.commands.get(this.id, id, options), "found");
  }

  commands(options?: models.ListCommandsQuery & CallOptions): Pager<models.Command> {
    return this.client.commands.list(this.id, options);
  }

  /** Runs a cell in a sandbox of the template `code-interpreter-v1`. An abort interrupts it. */
  runCode(code: string, options: CellOptions = {}): Promise<Cell> {
    return runCell(this, code, options);
  }

  get contexts(): Contexts {
    return new Contexts(this);
  }

  // Files, ports and the network

  get files(): SandboxFiles {
    return new SandboxFiles(this.client, this.client.files, this.id);
  }

  /** A URL and a token that open this one port to whoever has them. */
  portUrl(port: number, options?: models.CreatePortUrl & CallOptions): Promise<models.PortUrl> {
    return this.client.sandboxes.portUrl(this.id, port, options);
  }

  /** Like `fetch`, for a server in the sandbox. It follows no redirect, and throws if the port is closed. */
  async request(port: number, path = "/", init: RequestInit = {}): Promise<Response> {
    const send = (token: string) => this.client.sandboxes.request(this.id, port, token, path, init);
    const known = this.#portTokens.get(port);
    // The token may have expired or been revoked, and a stream cannot be sent again with a new one.
    if (known !== undefined && !isStream(init.body)) {
      try {
        return await send(known);
      } catch (error) {
        if (!(error instanceof UnauthorizedError)) throw error;
      }
    }
    const { token } = await this.portUrl(port, { signal: init.signal ?? undefined });
    this.#portTokens.set(port, token);
    return send(token);
  }

  /** Opens a TCP connection to a port. It needs Node. */
  tunnel(port: number, options?: CallOptions): Promise<Tunnel> {
    return this.client.sandboxes.tunnel(this.id, port, options);
  }

  /** Ends every token and signed URL that was given out for it. */
  revokeTokens(options?: CallOptions): Promise<void> {
    return this.client.sandboxes.revokeTokens(this.id, options);
  }

  /** Replaces the whole policy. */
  async setNetwork(policy: models.Network & CallOptions): Promise<void> {
    this.info = await this.client.sandboxes.setNetwork(this.id, policy);
  }

  networkLog(options?: CallOptions): Pager<models.NetworkRecord> {
    return this.client.sandboxes.networkLog(this.id, options);
  }

  metrics(options?: CallOptions): Promise<models.Metrics> {
    return this.client.sandboxes.metrics(this.id, options);
  }

  // Its life

  /** What the patch leaves out stays as it is, and null removes a value. */
  async update(patch: models.UpdateSandbox & CallOptions): Promise<void> {
    this.info = await this.client.sandboxes.update(this.id, patch);
  }

  /** Stops its vCPUs. This frees no memory. */
  async pause(options?: CallOptions): Promise<void> {
    this.info = await this.client.sandboxes.pause(this.id, options);
  }

  /** Saves it to the store, and frees what it held on its worker. */
  async suspend(options?: CallOptions): Promise<void> {
    this.info = await this.client.sandboxes.suspend(this.id, options);
  }

  async resume(options?: models.ResumeSandbox & CallOptions): Promise<void> {
    this.info = await this.client.sandboxes.resume(this.id, options);
  }

  delete(options?: CallOptions): Promise<void> {
    return this.client.sandboxes.delete(this.id, options);
  }

  // Snapshots, branches and the timeline

  /** Resolves once the snapshot is durable. The sandbox keeps running. */
  snapshot(options: models.CreateSnapshot & CallOptions = {}): Promise<Snapshot> {
    const { client, id } = this;
    return createOrUndo(
      options,
      async (request) =>
        new Snapshot(client, await client.sandboxes.snapshot(id, request), "created"),
      (snapshot) => snapshot.delete(),
    );
  }

  async rollback(to: Snapshot | string, options?: CallOptions): Promise<void> {
    const snapshot = typeof to === "string" ? to : to.id;
    this.info = await this.client.sandboxes.rollback(this.id, { ...options, snapshot });
  }

  /** Makes running copies: all of them, or none. The block that owns this sandbox does not own them. */
  branch(count = 1, options: BranchOptions = {}): Promise<Branches> {
    const { client, id } = this;
    return createOrUndo(
      { ...options, count },
      async (request) => {
        const { items, snapshot } = await client.sandboxes.branch(id, request);
        return new Branches(
          items.map((info) => new Sandbox(client, info, "created")),
          snapshot,
        );
      },
      (branches) => branches.gather((branch) => branch.discard()),
    );
  }

  /**
   * Runs a command or a function in new branches, all at once, and gathers the results in order. Give
   * a count, or for a function an item for each branch. The branches are then deleted, except those
   * on which the function called `keep`.
   */
  map(
    command: CommandLine,
    count: number,
    options?: MapOptions & RunOptions,
  ): Promise<CommandResult[]>;
  map<T>(
    work: (branch: Sandbox, index: number) => T | Promise<T>,
    count: number,
    options?: MapOptions,
  ): Promise<T[]>;
  map<Item, T>(
    work: (branch: Sandbox, item: Item) => T | Promise<T>,
    items: readonly Item[],
    options?: MapOptions,
  ): Promise<T[]>;
  async map(
    work: CommandLine | ((branch: Sandbox, item: never) => unknown),
    items: number | readonly unknown[],
    { branch, ...options }: MapOptions & RunOptions = {},
  ): Promise<unknown[]> {
    const count = typeof items === "number" ? items : items.length;
    if (count === 0) return [];
    const itemAt = (index: number) => (typeof items === "number" ? index : items[index]) as never;
    const { signal } = options;
    return scoped(this.branch(count, { signal, ...branch }), (branches) => {
      const results: Promise<unknown[]> =
        typeof work === "function"
          ? branches.gather((sandbox, index) => work(sandbox, itemAt(index)))
          : branches.run(work, options);
      return abortable(results, signal);
    });
  }

  /** Its steps, oldest first. A sandbox has them if it was given a `timeline`. */
  timeline(options?: models.ListStepsQuery & CallOptions): Pager<models.Step> {
    return this.client.sandboxes.timeline(this.id, options);
  }

  /** Goes back to before the last commands. A rollback to `info.last_undo.snapshot` reverses that. */
  async undo(steps = 1, options?: CallOptions): Promise<void> {
    this.info = await this.client.sandboxes.undo(this.id, { ...options, steps });
  }

  /** The paths that differ from `from`, which by default is what it was created or branched from. */
  diff(options?: models.DiffSandboxQuery & CallOptions): Pager<models.DiffEntry> {
    return this.client.sandboxes.diff(this.id, options);
  }

  /** A unified diff that `git apply` takes. It holds a guest's bytes as they are. */
  patch(options: models.GetSandboxPatchQuery & CallOptions = {}): Promise<Uint8Array> {
    const open = () => this.client.sandboxes.patch(this.id, options);
    return readWhole(this.client, options, open, (patch) => patch.bytes());
  }

  protected fetchInfo(options: CallOptions | undefined): Promise<models.Sandbox> {
    return this.client.sandboxes.get(this.id, options);
  }

  /** The copies of volumes that were made for a branch go with it, unless something else mounts them. */
  protected async discard(): Promise<void> {
    await this.delete().catch(ignoreNotFound);
    const { volumes } = this.client;
    for (const mount of this.info.volumes?.filter((it) => it.on_branch === "copy") ?? []) {
      const volume = await volumes.get(mount.volume).catch(ignoreNotFound);
      if (volume?.made_for === this.id && !volume.mounted_by?.length)
        await volumes.delete(volume.id);
    }
  }
}
