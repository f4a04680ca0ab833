import type { models } from "@coppice/sdk";
import { useState } from "react";
import {
  Checkbox,
  Field,
  FieldGroup,
  FormDialog,
  fromPairs,
  Grid,
  PairsField,
  toPairs,
} from "../ui";

const EVENT_TYPES = [
  "sandbox.starting",
  "sandbox.running",
  "sandbox.paused",
  "sandbox.suspending",
  "sandbox.suspended",
  "sandbox.resuming",
  "sandbox.failed",
  "sandbox.deleted",
  "sandbox.unreachable",
  "sandbox.reachable",
  "sandbox.updated",
  "sandbox.snapshotted",
  "sandbox.checkpoints_failing",
  "sandbox.checkpoints_recovered",
  "sandbox.history_expired",
  "snapshot.expired",
];

/** Makes a webhook, or edits one. */
export function WebhookDialog({
  webhook,
  save,
  onClose,
}: {
  webhook?: models.Webhook;
  save: (fields: models.CreateWebhook) => Promise<unknown>;
  onClose: () => void;
}) {
  const [url, setUrl] = useState(webhook?.url ?? "");
  const [description, setDescription] = useState(webhook?.description ?? "");
  const [events, setEvents] = useState(webhook?.events ?? []);
  const [allEvents, setAllEvents] = useState(events.length === 0);
  const [labels, setLabels] = useState(() => toPairs(webhook?.labels ?? {}));
  const [secret, setSecret] = useState("");
  const types = new Set([...EVENT_TYPES, ...(webhook?.events ?? [])]);

  return (
    <FormDialog
      title={webhook ? "Edit the webhook" : "New webhook"}
      submit={webhook ? "Save" : "Create"}
      wide
      // To the API, no types means all of them.
      disabled={!allEvents && events.length === 0}
      onSubmit={() =>
        save({
          url,
          description,
          events: allEvents ? [] : events,
          labels: fromPairs(labels),
          secret: secret || undefined,
        })
      }
      onClose={onClose}
    >
      <Field label="URL">
        <input
          type="url"
          placeholder="https://app.example.com/coppice"
          required
          value={url}
          onChange={({ target }) => setUrl(target.value)}
        />
      </Field>
      <Field label="Description">
        <input
          placeholder="Optional"
          maxLength={256}
          value={description}
          onChange={({ target }) => setDescription(target.value)}
        />
      </Field>
      <FieldGroup label="Events">
        <Checkbox label="Send all events" checked={allEvents} onChange={setAllEvents} />
        {!allEvents && (
          <Grid min={250} gap={4}>
            {[...types].map((type) => (
              <Checkbox
                key={type}
                label={<code>{type}</code>}
                checked={events.includes(type)}
                onChange={(on) =>
                  setEvents(on ? [...events, type] : events.filter((other) => other !== type))
                }
              />
            ))}
          </Grid>
        )}
      </FieldGroup>
      <PairsField
        label="Labels"
        hint="It is sent only the events of sandboxes that have all of these."
        value={labels}
        onChange={setLabels}
      />
      {webhook && (
        <Field
          label="New signing secret"
          hint="Leave this empty to keep the present one. Have your receiver accept both first."
        >
          <input
            type="password"
            autoComplete="new-password"
            placeholder="whsec_…"
            onChange={({ target }) => setSecret(target.value.trim())}
          />
        </Field>
      )}
    </FormDialog>
  );
}
