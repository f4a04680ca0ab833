import type * as models from "../generated/models.ts";
import type { Download } from "../http/download.ts";
import { gatewayFailure } from "../http/failure.ts";
import type { Pager } from "../http/pager.ts";
import { type CallOptions, Resource } from "../http/transport.ts";
import type { Tunnel } from "../platform.ts";

/** `sandbox` is an id or a name. */
export class SandboxesApi extends Resource {
  /** Resolves once the sandbox takes commands. */
  create(request?: models.CreateSandbox & CallOptions): Promise<models.Sandbox> {
    return this.http.call("create_sandbox", [], request);
  }

  list(options?: models.ListSandboxesQuery & CallOptions): Pager<models.Sandbox> {
    return this.http.list("list_sandboxes", [], options);
  }

  get(sandbox: string, options?: CallOptions): Promise<models.Sandbox> {
    return this.http.call("get_sandbox", [sandbox], options);
  }

  /** What the patch leaves out stays as it is, and null removes a value. */
  update(sandbox: string, patch: models.UpdateSandbox & CallOptions): Promise<models.Sandbox> {
    return this.http.call("update_sandbox", [sandbox], patch);
  }

  delete(sandbox: string, options?: CallOptions): Promise<void> {
    return this.http.call("delete_sandbox", [sandbox], options);
  }

  /** Deletes the sandboxes that match, and returns them. An empty filter is refused. */
  async deleteMany(filter: models.DeleteSandboxesQuery & CallOptions): Promise<models.Sandbox[]> {
    return (await this.http.call("delete_sandboxes", [], filter)).items;
  }

  /** Stops its vCPUs. This frees no memory. */
  pause(sandbox: string, options?: CallOptions): Promise<models.Sandbox> {
    return this.http.call("pause", [sandbox], options);
  }

  /** Saves it to the store, and frees what it held on its worker. */
  suspend(sandbox: string, options?: CallOptions): Promise<models.Sandbox> {
    return this.http.call("suspend", [sandbox], options);
  }

  resume(sandbox: string, request?: models.ResumeSandbox & CallOptions): Promise<models.Sandbox> {
    return this.http.call("resume", [sandbox], request);
  }

  rollback(
    sandbox: string,
    request: models.RollbackSandbox & CallOptions,
  ): Promise<models.Sandbox> {
    return this.http.call("rollback", [sandbox], request);
  }

  /** Makes running copies: all that were asked for, or none. */
  branch(sandbox: string, request?: models.BranchSandbox & CallOptions): Promise<models.Branches> {
    return this.http.call("branch", [sandbox], request);
  }

  undo(sandbox: string, request?: models.UndoSteps & CallOptions): Promise<models.Sandbox> {
    return this.http.call("undo", [sandbox], request);
  }

  timeline(sandbox: string, options?: models.ListStepsQuery & CallOptions): Pager<models.Step> {
    return this.http.list("list_steps", [sandbox], options);
  }

  /** The sandboxes and snapshots that it is related to, nearest first. */
  lineage(sandbox: string, options?: CallOptions): Promise<models.Lineage> {
    return this.http.call("get_sandbox_lineage", [sandbox], options);
  }

  diff(sandbox: string, options?: models.DiffSandboxQuery & CallOptions): Pager<models.DiffEntry> {
    return this.http.list("diff_sandbox", [sandbox], options);
  }

  /** A unified diff that `git apply` takes. It holds a guest's bytes as they are. */
  patch(sandbox: string, options?: models.GetSandboxPatchQuery & CallOptions): Promise<Download> {
    return this.http.download("get_sandbox_patch", [sandbox], options);
  }

  /** Resolves once the snapshot is durable. The sandbox keeps running. */
  snapshot(
    sandbox: string,
    request?: models.CreateSnapshot & CallOptions,
  ): Promise<models.Snapshot> {
    return this.http.call("create_snapshot", [sandbox], request);
  }

  /** Replaces the whole policy. */
  setNetwork(sandbox: string, policy: models.Network & CallOptions): Promise<models.Sandbox> {
    return this.http.call("set_network", [sandbox], policy);
  }

  networkLog(sandbox: string, options?: CallOptions): Pager<models.NetworkRecord> {
    return this.http.list("network_log", [sandbox], options);
  }

  metrics(sandbox: string, options?: CallOptions): Promise<models.Metrics> {
    return this.http.call("get_metrics", [sandbox], options);
  }

  metricSeries(
    sandbox: string,
    options?: models.ListMetricsQuery & CallOptions,
  ): Pager<models.MetricSample> {
    return this.http.list("list_metrics", [sandbox], options);
  }

  /** A URL and a token that open this one port to whoever has them. */
  portUrl(
    sandbox: string,
    port: number,
    request?: models.CreatePortUrl & CallOptions,
  ): Promise<models.PortUrl> {
    return this.http.call("create_port_url", [sandbox, String(port)], request);
  }

  /**
   * Sends an HTTP request to a port through the gateway's own address, so it needs no DNS. It is
   * neither retried nor redirected. `sandbox` must be an id, and `token` is from `portUrl`.
   *
   * It returns whatever the server answers, and throws the gateway's errors, such as `PortClosedError`.
   */
  async request(
    sandbox: string,
    port: number,
    token: string,
    path: string,
    init: RequestInit = {},
  ): Promise<Response> {
    if (!path.startsWith("/")) throw new TypeError("the path must start with /");
    const headers = new Headers(init.headers);
    headers.set("coppice-sandbox-id", sandbox);
    headers.set("coppice-port", String(port));
    headers.set("coppice-port-token", token);
    // Following a redirect would let the guest send this request, with its token, anywhere.
    const response = await this.http.fetchWithoutKey(path, {
      ...init,
      headers,
      redirect: "manual",
    });
    const failure = await gatewayFailure(response);
    if (failure) throw failure;
    return response;
  }

  /** Resolves once something in the sandbox has accepted a TCP connection. It needs Node. */
  tunnel(sandbox: string, port: number, options?: CallOptions): Promise<Tunnel> {
    return this.http.tunnel([sandbox, String(port)], options);
  }

  /** Ends every token and signed URL that was given out for it. */
  revokeTokens(sandbox: string, options?: CallOptions): Promise<void> {
    return this.http.call("revoke_tokens", [sandbox], options);
  }

  /** Makes the code of a link that shows this one sandbox in the console. `keys.revoke` ends it. */
  share(sandbox: string, request?: models.CreateShare & CallOptions): Promise<models.NewShare> {
    return this.http.call("create_share", [sandbox], request);
  }

  shares(sandbox: string, options?: models.ListSharesQuery & CallOptions): Pager<models.Key> {
    return this.http.list("list_shares", [sandbox], options);
  }
}
