import type * as models from "../generated/models.ts";
import type { Pager } from "../http/pager.ts";
import { type CallOptions, Resource } from "../http/transport.ts";

export class WorkersApi extends Resource {
  list(options?: CallOptions): Pager<models.Worker> {
    return this.http.list("list_workers", [], options);
  }

  get(worker: string, options?: CallOptions): Promise<models.Worker> {
    return this.http.call("get_worker", [worker], options);
  }

  /** What it holds, and how far a drain has got with each. */
  sandboxes(worker: string, options?: CallOptions): Pager<models.WorkerSandbox> {
    return this.http.list("list_worker_sandboxes", [worker], options);
  }

  /** Stops placing sandboxes on it. */
  cordon(
    worker: string,
    request?: models.ChangeWorker & CallOptions,
  ): Promise<models.WorkerChange> {
    return this.http.call("cordon", [worker], request);
  }

  uncordon(
    worker: string,
    request?: models.ChangeWorker & CallOptions,
  ): Promise<models.WorkerChange> {
    return this.http.call("uncordon", [worker], request);
  }

  /** Resolves once each of its sandboxes has moved, or is stuck. */
  drain(worker: string, request?: models.ChangeWorker & CallOptions): Promise<models.WorkerChange> {
    return this.http.call("drain", [worker], request);
  }

  /** Revokes it, and rolls its sandboxes back to their last snapshots. */
  declareLost(
    worker: string,
    request?: models.ChangeWorker & CallOptions,
  ): Promise<models.WorkerChange> {
    return this.http.call("declare_lost", [worker], request);
  }
}

/** The schedulers. */
export class MembersApi extends Resource {
  list(options?: CallOptions): Pager<models.Member> {
    return this.http.list("list_members", [], options);
  }

  /** Resolves once the scheduler has caught up and votes. */
  add(request: models.AddMember & CallOptions): Promise<models.Member> {
    return this.http.call("add_member", [], request);
  }

  remove(member: string, options?: CallOptions): Promise<void> {
    return this.http.call("remove_member", [member], options);
  }
}

export class BackupsApi extends Resource {
  create(options?: CallOptions): Promise<models.Backup> {
    return this.http.call("take_backup", [], options);
  }

  list(options?: CallOptions): Pager<models.Backup> {
    return this.http.list("list_backups", [], options);
  }

  delete(backup: string, options?: CallOptions): Promise<void> {
    return this.http.call("delete_backup", [backup], options);
  }
}

/** Each setter replaces the whole group of settings. */
export class TenantsApi extends Resource {
  list(options?: CallOptions): Pager<models.Tenant> {
    return this.http.list("list_tenants", [], options);
  }

  get(tenant: string, options?: CallOptions): Promise<models.Tenant> {
    return this.http.call("get_tenant", [tenant], options);
  }

  set(tenant: string, request: models.SetQuota & CallOptions): Promise<models.Tenant> {
    return this.http.call("set_tenant", [tenant], request);
  }

  setDefaults(tenant: string, request: models.SetDefaults & CallOptions): Promise<models.Tenant> {
    return this.http.call("set_defaults", [tenant], request);
  }

  setMaxima(tenant: string, request: models.SetMaxima & CallOptions): Promise<models.Tenant> {
    return this.http.call("set_maxima", [tenant], request);
  }
}

/** The keys of every tenant. */
export class ClusterKeysApi extends Resource {
  /** Its `secret` is shown only this once. */
  create(request?: models.CreateKey & CallOptions): Promise<models.NewKey> {
    return this.http.call("create_key", [], request);
  }

  list(options?: models.ListKeysQuery & CallOptions): Pager<models.Key> {
    return this.http.list("list_keys", [], options);
  }

  revoke(key: string, options?: CallOptions): Promise<void> {
    return this.http.call("revoke_key", [key], options);
  }
}

/** All of these need an admin key. */
export class ClusterApi extends Resource {
  readonly workers = new WorkersApi(this.http);
  readonly members = new MembersApi(this.http);
  readonly backups = new BackupsApi(this.http);
  readonly tenants = new TenantsApi(this.http);
  readonly keys = new ClusterKeysApi(this.http);

  get(options?: CallOptions): Promise<models.Cluster> {
    return this.http.call("get_cluster", [], options);
  }

  /** The events of every tenant, and of the workers. */
  events(options?: models.ListClusterEventsQuery & CallOptions): Pager<models.LifecycleEvent> {
    return this.http.list("list_cluster_events", [], options);
  }

  /** Each snapshot class in use, and the workers that can restore it. */
  classes(options?: CallOptions): Pager<models.ClassUse> {
    return this.http.list("list_classes", [], options);
  }

  /** Reads every live snapshot back. */
  verify(options?: CallOptions): Promise<models.Verification> {
    return this.http.call("verify", [], options);
  }

  /** Runs one round of compaction and garbage collection. */
  collect(options?: CallOptions): Promise<models.Collection> {
    return this.http.call("collect", [], options);
  }

  /** Ends the hold that a restore puts on garbage collection. */
  releaseCollection(options?: CallOptions): Promise<void> {
    return this.http.call("release_collection", [], options);
  }

  /** Revokes a worker's or a gateway's certificates. */
  revokeNode(request: models.RevokeNode & CallOptions): Promise<models.Revocation> {
    return this.http.call("revoke_node", [], request);
  }
}
