import type * as models from "../generated/models.ts";
import type { Download } from "../http/download.ts";
import type { Pager } from "../http/pager.ts";
import { type CallOptions, Resource } from "../http/transport.ts";
import { ReadOnlyFilesApi } from "./files.ts";

/** `snapshot` is an id or a name. `sandboxes.snapshot` makes one. */
export class SnapshotsApi extends Resource {
  readonly files = new ReadOnlyFilesApi(this.http, "snapshot");

  /** The snapshots of steps are listed only with `kind: "step"`. */
  list(options?: models.ListSnapshotsQuery & CallOptions): Pager<models.Snapshot> {
    return this.http.list("list_snapshots", [], options);
  }

  get(snapshot: string, options?: CallOptions): Promise<models.Snapshot> {
    return this.http.call("get_snapshot", [snapshot], options);
  }

  delete(snapshot: string, options?: CallOptions): Promise<void> {
    return this.http.call("delete_snapshot", [snapshot], options);
  }

  /** Makes a `user` snapshot with the same content, for example to keep a step under a name. */
  keep(snapshot: string, request?: models.CreateSnapshot & CallOptions): Promise<models.Snapshot> {
    return this.http.call("keep_snapshot", [snapshot], request);
  }

  /** The sandboxes and snapshots that it is related to, nearest first. */
  lineage(snapshot: string, options?: CallOptions): Promise<models.Lineage> {
    return this.http.call("get_snapshot_lineage", [snapshot], options);
  }

  diff(
    snapshot: string,
    options?: models.DiffSnapshotQuery & CallOptions,
  ): Pager<models.DiffEntry> {
    return this.http.list("diff_snapshot", [snapshot], options);
  }

  /** A unified diff that `git apply` takes. It holds a guest's bytes as they are. */
  patch(snapshot: string, options?: models.GetSnapshotPatchQuery & CallOptions): Promise<Download> {
    return this.http.download("get_snapshot_patch", [snapshot], options);
  }

  /** Its disk, as a raw image. */
  exportDisk(snapshot: string, options?: CallOptions): Promise<Download> {
    return this.http.download("export_disk", [snapshot], options);
  }
}
