import type * as models from "../generated/models.ts";
import type { Pager } from "../http/pager.ts";
import type { CallOptions } from "../http/transport.ts";
import { ReadOnlyFiles, readWhole } from "./files.ts";
import { Handle, type HandleOptions, withClient } from "./handle.ts";

/** A saved moment of a sandbox. Reading it starts no VM. */
export class Snapshot extends Handle<models.Snapshot> {
  /** Finds a snapshot by its id or name. A block does not delete it. */
  static async get(snapshot: string, options: HandleOptions = {}): Promise<Snapshot> {
    const [client, call] = withClient(options);
    return new Snapshot(client, await client.snapshots.get(snapshot, call), "found");
  }

  static list(options: models.ListSnapshotsQuery & HandleOptions = {}): Pager<Snapshot> {
    const [client, query] = withClient(options);
    return client.snapshots.list(query).map((info) => new Snapshot(client, info, "found"));
  }

  get files(): ReadOnlyFiles {
    return new ReadOnlyFiles(this.client, this.client.snapshots.files, this.id);
  }

  diff(options?: models.DiffSnapshotQuery & CallOptions): Pager<models.DiffEntry> {
    return this.client.snapshots.diff(this.id, options);
  }

  /** A unified diff that `git apply` takes. It holds a guest's bytes as they are. */
  patch(options: models.GetSnapshotPatchQuery & CallOptions = {}): Promise<Uint8Array> {
    const open = () => this.client.snapshots.patch(this.id, options);
    return readWhole(this.client, options, open, (patch) => patch.bytes());
  }

  delete(options?: CallOptions): Promise<void> {
    return this.client.snapshots.delete(this.id, options);
  }

  protected fetchInfo(options: CallOptions | undefined): Promise<models.Snapshot> {
    return this.client.snapshots.get(this.id, options);
  }

  protected discard(): Promise<void> {
    return this.delete();
  }
}
