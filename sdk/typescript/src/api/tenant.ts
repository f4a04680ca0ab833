import type * as models from "../generated/models.ts";
import type { Pager } from "../http/pager.ts";
import { type CallOptions, Resource } from "../http/transport.ts";

export class TenantApi extends Resource {
  /** The key's tenant, with its quota, usage, defaults and maxima. */
  get(options?: CallOptions): Promise<models.Tenant> {
    return this.http.call("get_own_tenant", [], options);
  }

  /** Replaces all of the defaults. */
  setDefaults(request: models.SetDefaults & CallOptions): Promise<models.Tenant> {
    return this.http.call("set_own_defaults", [], request);
  }
}

export class UsageApi extends Resource {
  /** What sandboxes have reserved and used, with all its pages joined. */
  async get(options?: models.GetUsageQuery & CallOptions): Promise<models.UsageReport> {
    const report = await this.http.call("get_usage", [], options);
    while (report.next_cursor) {
      // The default range moves with the clock, and every page must cover the same one.
      const rest = { ...options, from: report.from, to: report.to, cursor: report.next_cursor };
      const page = await this.http.call("get_usage", [], rest);
      report.items = report.items.concat(page.items);
      report.next_cursor = page.next_cursor ?? null;
    }
    return report;
  }
}

export class PoolsApi extends Resource {
  list(options?: CallOptions): Pager<models.Pool> {
    return this.http.list("list_pools", [], options);
  }

  /** Sets the size of a template's warm pool. It needs an admin key. */
  set(template: string, request: models.SetPool & CallOptions): Promise<models.Pool> {
    return this.http.call("set_pool", [template], request);
  }
}
