import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { Pause, Pencil, Play, RotateCw, Trash2 } from "lucide-react";
import { useState } from "react";
import { useLocation } from "wouter";
import { useAction, useClient, useInvalidate } from "../api";
import {
  Button,
  Card,
  Facts,
  IconButton,
  Id,
  Labels,
  Notice,
  Page,
  QueryView,
  Time,
  toast,
  useConfirm,
} from "../ui";
import { Deliveries } from "./Deliveries";
import { describeEvents, POLL_MS, WebhookStatus, webhookName } from "./summary";
import { WebhookDialog } from "./WebhookDialog";

export function WebhookPage({ id }: { id: string }) {
  const client = useClient();
  const query = useQuery({
    queryKey: ["webhooks", id],
    queryFn: ({ signal }) => client.webhooks.get(id, { signal }),
    refetchInterval: POLL_MS,
  });
  const webhook = query.data;
  return (
    <Page
      title={webhook ? webhookName(webhook) : "Webhook"}
      crumbs={[{ label: "Webhooks", href: "/webhooks" }]}
      badge={webhook && <WebhookStatus webhook={webhook} />}
      actions={webhook && <Actions webhook={webhook} />}
    >
      <QueryView query={query}>{(webhook) => <Details webhook={webhook} />}</QueryView>
    </Page>
  );
}

function Actions({ webhook }: { webhook: models.Webhook }) {
  const { id } = webhook;
  const client = useClient();
  const confirm = useConfirm();
  const invalidate = useInvalidate("webhooks");
  const [, navigate] = useLocation();
  const [editing, setEditing] = useState(false);
  const update = (change: models.UpdateWebhook) =>
    client.webhooks.update(id, change).finally(invalidate);
  const enable = useAction(() => update({ enabled: true }));

  const askToDisable = () =>
    confirm({
      title: `Disable ${webhookName(webhook)}?`,
      body: (
        <p>It will never be sent the events that wait now, or that happen while it is disabled.</p>
      ),
      submit: "Disable",
      run: () => update({ enabled: false }),
    });

  const askToDelete = () =>
    confirm({
      title: `Delete ${webhookName(webhook)}?`,
      body: (
        <p>
          Its signing secret, its log of deliveries and the events that wait for it will be lost.
        </p>
      ),
      submit: "Delete",
      async run() {
        await client.webhooks.delete(id);
        toast(`Deleted ${webhookName(webhook)}`);
        navigate("/webhooks", { replace: true });
      },
    });

  return (
    <>
      <Button icon={Pencil} onClick={() => setEditing(true)}>
        Edit
      </Button>
      <Button
        icon={webhook.enabled ? Pause : Play}
        busy={enable.isPending}
        onClick={webhook.enabled ? askToDisable : () => enable.mutate()}
      >
        {webhook.enabled ? "Disable" : "Enable"}
      </Button>
      <IconButton icon={Trash2} label="Delete" onClick={askToDelete} />
      {editing && (
        <WebhookDialog webhook={webhook} save={update} onClose={() => setEditing(false)} />
      )}
    </>
  );
}

function Details({ webhook }: { webhook: models.Webhook }) {
  const { id, labels } = webhook;
  const client = useClient();
  // Any update makes the leader try the waiting events at once.
  const retry = useAction(() => client.webhooks.update(id, {}), { invalidate: [["webhooks"]] });
  return (
    <>
      {webhook.enabled && webhook.last_error && (
        <Notice
          tone="warning"
          title="Deliveries are failing"
          actions={
            <Button size="sm" icon={RotateCw} busy={retry.isPending} onClick={() => retry.mutate()}>
              Retry now
            </Button>
          }
        >
          The oldest event that waits happened <Time at={webhook.pending_since} />. Its last attempt
          ended with: {webhook.last_error}
        </Notice>
      )}
      <Card>
        <Facts
          items={[
            ["URL", <code key="url">{webhook.url}</code>],
            ["Events", describeEvents(webhook)],
            Object.keys(labels).length > 0 && ["Labels", <Labels key="labels" labels={labels} />],
            webhook.format === "e2b" && ["Format", "E2B's"],
            ["Id", <Id key="id" value={id} />],
            ["Created", <Time key="created" at={webhook.created_at} />],
          ]}
        />
      </Card>
      <Deliveries webhook={id} />
    </>
  );
}
