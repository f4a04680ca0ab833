import type * as models from "../generated/models.ts";
import { parseJson } from "../http/bytes.ts";
import type { EventFormat, EventStream, StreamOptions } from "../http/event-stream.ts";
import type { Pager } from "../http/pager.ts";
import { type CallOptions, Resource } from "../http/transport.ts";

const CHANGES: EventFormat<models.Change> = {
  parse: ({ event, data }) => (event === "sandbox" ? parseJson(data) : undefined),
};

export class EventsApi extends Resource {
  /** The events of the last 7 days. */
  list(options?: models.ListEventsQuery & CallOptions): Pager<models.LifecycleEvent> {
    return this.http.list("list_events", [], options);
  }

  /** Follows the changes to your sandboxes. None that happens after this resolves is missed. */
  follow(
    options: models.FollowChangesQuery & CallOptions & StreamOptions = {},
  ): Promise<EventStream<models.Change>> {
    return this.http.stream("follow_changes", [], options, CHANGES);
  }
}

export class WebhooksApi extends Resource {
  /** The answer has the secret that signs its deliveries. */
  create(request: models.CreateWebhook & CallOptions): Promise<models.NewWebhook> {
    return this.http.call("create_webhook", [], request);
  }

  list(options?: CallOptions): Pager<models.Webhook> {
    return this.http.list("list_webhooks", [], options);
  }

  get(webhook: string, options?: CallOptions): Promise<models.Webhook> {
    return this.http.call("get_webhook", [webhook], options);
  }

  update(webhook: string, request: models.UpdateWebhook & CallOptions): Promise<models.Webhook> {
    return this.http.call("update_webhook", [webhook], request);
  }

  delete(webhook: string, options?: CallOptions): Promise<void> {
    return this.http.call("delete_webhook", [webhook], options);
  }

  /** The latest attempts, newest first. */
  deliveries(
    webhook: string,
    options?: models.ListDeliveriesQuery & CallOptions,
  ): Pager<models.Delivery> {
    return this.http.list("list_deliveries", [webhook], options);
  }
}
