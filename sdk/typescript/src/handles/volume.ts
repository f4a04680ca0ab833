import type * as models from "../generated/models.ts";
import type { Pager } from "../http/pager.ts";
import type { CallOptions } from "../http/transport.ts";
import { Files, ReadOnlyFiles } from "./files.ts";
import { Handle, type HandleOptions, withClient } from "./handle.ts";
import { createOrUndo } from "./interrupt.ts";

/** Files that outlive sandboxes, and that many of them can mount at once. */
export class Volume extends Handle<models.Volume> {
  static async create(
    name: string,
    options: Omit<models.CreateVolume, "name"> & HandleOptions = {},
  ): Promise<Volume> {
    const [client, fields] = withClient(options);
    return createOrUndo(
      { ...fields, name },
      async (request) => new Volume(client, await client.volumes.create(request), "created"),
      (volume) => volume.delete(),
    );
  }

  /** Finds a volume by its id or name. A block does not delete it. */
  static async get(volume: string, options: HandleOptions = {}): Promise<Volume> {
    const [client, call] = withClient(options);
    return new Volume(client, await client.volumes.get(volume, call), "found");
  }

  static list(options: models.ListVolumesQuery & HandleOptions = {}): Pager<Volume> {
    const [client, query] = withClient(options);
    return client.volumes.list(query).map((info) => new Volume(client, info, "found"));
  }

  get files(): Files {
    return new Files(this.client, this.client.volumes.files, this.id);
  }

  /** Names its present content. */
  createVersion(name: string, options?: CallOptions): Promise<models.VolumeVersion> {
    return this.client.volumes.versions.create(this.id, { ...options, name });
  }

  versions(options?: models.ListVolumeVersionsQuery & CallOptions): Pager<models.VolumeVersion> {
    return this.client.volumes.versions.list(this.id, options);
  }

  /** The files of one of its versions. */
  at(version: string): ReadOnlyFiles {
    return new ReadOnlyFiles(this.client, this.client.volumes.files, `${this.id}@${version}`);
  }

  async rollback(version: string, options?: CallOptions): Promise<void> {
    this.info = await this.client.volumes.rollback(this.id, { ...options, version });
  }

  /** Its versions go too. It is refused while a sandbox mounts the volume. */
  delete(options?: CallOptions): Promise<void> {
    return this.client.volumes.delete(this.id, options);
  }

  protected fetchInfo(options: CallOptions | undefined): Promise<models.Volume> {
    return this.client.volumes.get(this.id, options);
  }

  protected discard(): Promise<void> {
    return this.delete();
  }
}
