import type { Client } from "../api/client.ts";
import { BuildFailedError, ProtocolError, TransportError } from "../errors.ts";
import type * as models from "../generated/models.ts";
import type { CallOptions } from "../http/transport.ts";
import { requireNode } from "../platform.ts";
import { Handle, type HandleOptions, ignoreNotFound, scoped, withClient } from "./handle.ts";
import { createOrUndo } from "./interrupt.ts";

/** A context that is already uploaded is used only if it will outlast the longest build. */
const LONGEST_BUILD_MS = 5 * 3600 * 1000;

export interface StartBuildOptions extends models.BuildTemplate, HandleOptions {
  /**
   * A local directory to send as the context, less what its `.dockerignore` names. Its `Dockerfile`
   * is built, unless `dockerfile` gives the text of another. It needs Node.
   */
  directory?: string | undefined;
}

export interface LogOptions {
  /** Called with each line of the log. A promise that it returns is awaited. */
  onLog?: ((line: models.BuildLine) => unknown) | undefined;
}

/** A build of a template. A block that started it cancels it, unless it has ended. */
export class Build extends Handle<models.Build> {
  static async get(build: string, options: HandleOptions = {}): Promise<Build> {
    const [client, call] = withClient(options);
    return new Build(client, await client.builds.get(build, call), "found");
  }

  /** Its log from the first line, until the build ends. */
  async *logs(options?: CallOptions): AsyncGenerator<models.BuildLine> {
    for await (const event of await this.client.builds.events(this.id, options)) {
      if (event.type === "line") yield event.line;
      else this.info = event.build;
    }
  }

  /** Resolves once the template is ready, or throws `BuildFailedError`. An abort leaves it building. */
  async wait({ onLog, ...options }: LogOptions & CallOptions = {}): Promise<models.Build> {
    for await (const line of this.logs(options)) await onLog?.(line);
    const { state, error } = this.info;
    if (state === "ready") return this.info;
    if (!error) throw new ProtocolError(`build ${this.id} ended as ${state}, with no error`);
    const message = `build ${this.id} failed: ${error.message}`;
    throw new BuildFailedError({ code: "build_failed", message, retryable: false });
  }

  async cancel(options?: CallOptions): Promise<void> {
    this.info = await this.client.builds.cancel(this.id, options);
  }

  protected fetchInfo(options: CallOptions | undefined): Promise<models.Build> {
    return this.client.builds.get(this.id, options);
  }

  protected async discard(): Promise<void> {
    if (this.info.state === "building") await this.cancel();
  }
}

export const Template = {
  /** Builds a version of a template, and resolves once it is ready. An abort or Ctrl-C cancels it. */
  build(
    name: string,
    { onLog, ...options }: StartBuildOptions & LogOptions,
  ): Promise<models.Build> {
    const { signal } = options;
    return scoped(Template.startBuild(name, options), (build) =>
      build.wait({ onLog, signal }).catch((error) => {
        // The build does not need this program, and a cancel would not get through.
        if (error instanceof TransportError) build.keep();
        throw error;
      }),
    );
  },

  /** Resolves once the build has begun. `name` may end in `:TAG`. */
  async startBuild(name: string, options: StartBuildOptions): Promise<Build> {
    const [client, { directory, ...request }] = withClient(options);
    const [, template = name, tag] = name.match(/^(.*?):(.*)$/) ?? [];
    if (tag !== undefined) request.tags = [...(request.tags ?? []), tag];
    if (directory !== undefined) {
      const { dockerfile, name } = await uploadContext(client, directory, request);
      request.dockerfile = dockerfile;
      request.context = [name, ...(request.context ?? [])];
    }
    return createOrUndo(
      request,
      async (request) =>
        new Build(client, await client.builds.create(template, request), "created"),
      (build) => build.cancel(),
    );
  },
};

async function uploadContext(
  client: Client,
  directory: string,
  { dockerfile, signal, retrySeconds }: StartBuildOptions,
) {
  const node = requireNode("building from a directory");
  const context = await node.packBuildContext(directory, dockerfile ?? undefined);
  const options = { signal, retrySeconds };
  try {
    const stored = await client.builds.getFile(context.name, options).catch(ignoreNotFound);
    if (!stored || Date.parse(stored.expires_at) < Date.now() + LONGEST_BUILD_MS) {
      await client.builds.putFile(context.name, context.open, options);
    }
    return context;
  } finally {
    await context.remove();
  }
}
