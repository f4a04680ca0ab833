import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { Plus, Webhook } from "lucide-react";
import { useState } from "react";
import { useClient, useInvalidate } from "../api";
import {
  Button,
  Card,
  Dialog,
  Empty,
  Muted,
  Page,
  QueryView,
  RowLink,
  ShownOnce,
  Table,
} from "../ui";
import { describeEvents, POLL_MS, WebhookStatus, webhookName } from "./summary";
import { WebhookDialog } from "./WebhookDialog";

export function WebhookList() {
  const client = useClient();
  const invalidate = useInvalidate("webhooks");
  const [creating, setCreating] = useState(false);
  const [secret, setSecret] = useState<string>();
  const query = useQuery({
    queryKey: ["webhooks"],
    queryFn: ({ signal }) => client.webhooks.list({ signal }).all(),
    refetchInterval: POLL_MS,
  });

  async function create(request: models.CreateWebhook) {
    setSecret((await client.webhooks.create(request)).secret);
    void invalidate();
  }

  return (
    <Page
      title="Webhooks"
      description="Coppice posts your sandboxes' events to these URLs, signed, and retries for a day."
      actions={
        <Button variant="primary" icon={Plus} onClick={() => setCreating(true)}>
          New webhook
        </Button>
      }
    >
      <Card flush>
        <QueryView
          query={query}
          empty={
            <Empty icon={Webhook} title="No webhooks yet">
              Add one to have your service hear when a sandbox fails, is suspended or is deleted.
            </Empty>
          }
        >
          {(webhooks) => (
            <Table
              label="Webhooks"
              rows={webhooks}
              rowKey={({ id }) => id}
              columns={[
                {
                  header: "Webhook",
                  cell: (webhook) => (
                    <RowLink href={`/webhooks/${webhook.id}`}>{webhookName(webhook)}</RowLink>
                  ),
                },
                { header: "URL", optional: true, cell: ({ url }) => <code>{url}</code> },
                {
                  header: "Events",
                  optional: true,
                  cell: (webhook) => <Muted>{describeEvents(webhook)}</Muted>,
                },
                {
                  header: "Status",
                  width: "7.5rem",
                  cell: (webhook) => <WebhookStatus webhook={webhook} />,
                },
              ]}
            />
          )}
        </QueryView>
      </Card>
      {creating && <WebhookDialog save={create} onClose={() => setCreating(false)} />}
      {secret && !creating && (
        <Dialog
          title="The webhook's signing secret"
          onClose={() => setSecret(undefined)}
          footer={<Button onClick={() => setSecret(undefined)}>Done</Button>}
        >
          <p>Verify each delivery with this secret and any Standard Webhooks library.</p>
          <ShownOnce secret={secret} />
        </Dialog>
      )}
    </Page>
  );
}
