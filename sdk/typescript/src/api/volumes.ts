import type * as models from "../generated/models.ts";
import type { Pager } from "../http/pager.ts";
import { type CallOptions, Resource } from "../http/transport.ts";
import { FilesApi } from "./files.ts";

export class VolumeVersionsApi extends Resource {
  /** Names the volume's present content. */
  create(
    volume: string,
    request: models.CreateVolumeVersion & CallOptions,
  ): Promise<models.VolumeVersion> {
    return this.http.call("create_volume_version", [volume], request);
  }

  list(
    volume: string,
    options?: models.ListVolumeVersionsQuery & CallOptions,
  ): Pager<models.VolumeVersion> {
    return this.http.list("list_volume_versions", [volume], options);
  }

  get(volume: string, version: string, options?: CallOptions): Promise<models.VolumeVersion> {
    return this.http.call("get_volume_version", [volume, version], options);
  }

  delete(volume: string, version: string, options?: CallOptions): Promise<void> {
    return this.http.call("delete_volume_version", [volume, version], options);
  }
}

/** `volume` is an id or a name. */
export class VolumesApi extends Resource {
  readonly files = new FilesApi(this.http, "volume");
  readonly versions = new VolumeVersionsApi(this.http);

  create(request: models.CreateVolume & CallOptions): Promise<models.Volume> {
    return this.http.call("create_volume", [], request);
  }

  list(options?: models.ListVolumesQuery & CallOptions): Pager<models.Volume> {
    return this.http.list("list_volumes", [], options);
  }

  get(volume: string, options?: CallOptions): Promise<models.Volume> {
    return this.http.call("get_volume", [volume], options);
  }

  /** Its versions go too. It is refused while a sandbox mounts the volume. */
  delete(volume: string, options?: CallOptions): Promise<void> {
    return this.http.call("delete_volume", [volume], options);
  }

  rollback(volume: string, request: models.RollbackVolume & CallOptions): Promise<models.Volume> {
    return this.http.call("rollback_volume", [volume], request);
  }
}
