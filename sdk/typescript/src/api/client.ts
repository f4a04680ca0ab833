import { type CallOptions, type ClientOptions, Resource, Transport } from "../http/transport.ts";
import { KeysApi, SecretsApi } from "./access.ts";
import { ClusterApi } from "./cluster.ts";
import { CommandsApi } from "./commands.ts";
import { EventsApi, WebhooksApi } from "./events.ts";
import { SandboxFilesApi } from "./files.ts";
import { SandboxesApi } from "./sandboxes.ts";
import { SnapshotsApi } from "./snapshots.ts";
import { BuildsApi, TemplatesApi } from "./templates.ts";
import { PoolsApi, TenantApi, UsageApi } from "./tenant.ts";
import { VolumesApi } from "./volumes.ts";

/**
 * A method for every route of the API. Each takes ids and returns plain records, whose fields have
 * the API's names. A client holds no connection of its own, so it needs no closing.
 */
export class Client extends Resource {
  readonly sandboxes = new SandboxesApi(this.http);
  readonly commands = new CommandsApi(this.http);
  readonly files = new SandboxFilesApi(this.http);
  readonly snapshots = new SnapshotsApi(this.http);
  readonly volumes = new VolumesApi(this.http);
  readonly templates = new TemplatesApi(this.http);
  readonly builds = new BuildsApi(this.http);
  readonly secrets = new SecretsApi(this.http);
  readonly events = new EventsApi(this.http);
  readonly webhooks = new WebhooksApi(this.http);
  readonly keys = new KeysApi(this.http);
  readonly usage = new UsageApi(this.http);
  readonly tenant = new TenantApi(this.http);
  readonly pools = new PoolsApi(this.http);
  readonly cluster = new ClusterApi(this.http);

  constructor(options: ClientOptions = {}) {
    super(new Transport(options));
  }

  get url(): string {
    return this.http.url;
  }

  get retrySeconds(): number {
    return this.http.retrySeconds;
  }

  /** Resolves if the gateway is running. */
  async health(options?: CallOptions): Promise<void> {
    await (await this.http.download("health", [], options)).bytes();
  }

  /** Resolves once the gateway serves requests. */
  async ready(options?: CallOptions): Promise<void> {
    await (await this.http.download("readiness", [], options)).bytes();
  }
}

let shared: Client | undefined;

/** The client of calls that are given none. */
export function defaultClient(): Client {
  shared ??= new Client();
  return shared;
}
