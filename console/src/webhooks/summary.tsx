/** How a webhook is described, in the list and on its own page. */

import type { models } from "@coppice/sdk";
import { Badge } from "../ui";

/** Deliveries cause no event, so the pages ask for them this often. */
export const POLL_MS = 3000;

/** Its URL's path often holds a token, so a title never shows that. */
export function webhookName({ description, url }: models.Webhook): string {
  return description || (URL.canParse(url) ? new URL(url).host : "Webhook");
}

export function WebhookStatus({ webhook }: { webhook: models.Webhook }) {
  if (!webhook.enabled) return <Badge dot>Disabled</Badge>;
  return (
    <Badge dot tone={webhook.last_error ? "danger" : "success"}>
      {webhook.last_error ? "Failing" : "Active"}
    </Badge>
  );
}

export function describeEvents({ events }: models.Webhook): string {
  return events.join(", ") || "All events";
}
