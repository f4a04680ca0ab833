import type * as models from "../generated/models.ts";
import { parseJson } from "../http/bytes.ts";
import type { EventFormat, EventStream, StreamOptions } from "../http/event-stream.ts";
import type { Pager } from "../http/pager.ts";
import { type CallOptions, Resource } from "../http/transport.ts";
import type { Content } from "../http/upload.ts";

export type BuildEvent =
  | { type: "line"; id: string; line: models.BuildLine }
  | { type: "end"; id: string; build: models.Build };

const BUILD_EVENTS: EventFormat<BuildEvent> = {
  last: "end",
  parse({ event: type, id, data }) {
    if (type === "line") return { type, id, line: parseJson(data) };
    return type === "end" ? { type, id, build: parseJson(data) } : undefined;
  },
};

export class TemplatesApi extends Resource {
  list(options?: CallOptions): Pager<models.Template> {
    return this.http.list("list_templates", [], options);
  }

  get(template: string, options?: CallOptions): Promise<models.Template> {
    return this.http.call("get_template", [template], options);
  }

  /** Deletes its builds and pools too. No sandbox or snapshot is harmed. */
  delete(template: string, options?: CallOptions): Promise<void> {
    return this.http.call("delete_template", [template], options);
  }

  /** Makes or moves a tag. `target` is a build's id, or another of the template's tags. */
  setTag(
    template: string,
    tag: string,
    request: models.SetTag & CallOptions,
  ): Promise<models.Build> {
    return this.http.call("set_tag", [template, tag], request);
  }

  deleteTag(template: string, tag: string, options?: CallOptions): Promise<void> {
    return this.http.call("delete_tag", [template, tag], options);
  }
}

export class BuildsApi extends Resource {
  /** Resolves once the build has begun. */
  create(template: string, request: models.BuildTemplate & CallOptions): Promise<models.Build> {
    return this.http.call("build_template", [template], request);
  }

  /** Newest first. */
  list(template: string, options?: CallOptions): Pager<models.Build> {
    return this.http.list("list_builds", [template], options);
  }

  get(build: string, options?: CallOptions): Promise<models.Build> {
    return this.http.call("get_build", [build], options);
  }

  /** Resolves once the build has ended, whether or not this call ended it. */
  cancel(build: string, options?: CallOptions): Promise<models.Build> {
    return this.http.call("cancel_build", [build], options);
  }

  /** What it has logged so far. */
  log(build: string, options?: CallOptions): Pager<models.BuildLine> {
    return this.http.list("build_log", [build], options);
  }

  getFile(name: string, options?: CallOptions): Promise<models.BuildFile> {
    return this.http.call("get_build_file", [name], options);
  }

  /** Forgets the build files, and the results of earlier builds' steps. */
  clearCache(options?: CallOptions): Promise<void> {
    return this.http.call("clear_build_cache", [], options);
  }

  /** Its log from the first line, and then its end. */
  events(
    build: string,
    options: CallOptions & StreamOptions = {},
  ): Promise<EventStream<BuildEvent>> {
    return this.http.stream("follow_build", [build], options, BUILD_EVENTS);
  }

  /** Uploads a context or an image's archive, as a tar, for builds to name. */
  putFile(name: string, tar: Content, options: CallOptions = {}): Promise<models.BuildFile> {
    return this.http.upload("put_build_file", [name], options, tar);
  }
}
