import { Send } from "lucide-react";
import { Link } from "wouter";
import { useClient, usePages } from "../api";
import { capitalize, formatDuration } from "../format";
import {
  Badge,
  Card,
  Empty,
  LoadMore,
  Muted,
  QueryView,
  Segmented,
  Table,
  Time,
  type Tone,
  useSearchParam,
} from "../ui";
import { POLL_MS } from "./summary";

const OUTCOMES: Record<string, Tone> = {
  delivered: "success",
  failed: "warning",
  abandoned: "danger",
};

/** A webhook's latest attempts, newest first. */
export function Deliveries({ webhook }: { webhook: string }) {
  const client = useClient();
  const [outcome, setOutcome] = useSearchParam("outcome");
  const query = usePages(
    ["webhooks", webhook, "deliveries", outcome],
    (cursor, signal) =>
      client.webhooks.deliveries(webhook, { outcome: outcome ?? undefined, signal }).page(cursor),
    { refetchInterval: POLL_MS },
  );

  return (
    <Card
      flush
      title="Deliveries"
      actions={
        <Segmented
          label="Outcome"
          value={outcome ?? ""}
          onChange={(outcome) => setOutcome(outcome, { replace: true })}
          options={["", ...Object.keys(OUTCOMES)].map((value) => ({
            value,
            label: capitalize(value || "all"),
          }))}
        />
      }
    >
      <QueryView
        query={query}
        empty={
          <Empty
            icon={Send}
            title={outcome ? "No attempt has ended that way" : "No deliveries yet"}
          >
            Each attempt to send an event is listed here.
          </Empty>
        }
      >
        {(deliveries) => (
          <Table
            label="Deliveries"
            rows={deliveries}
            rowKey={({ event, at, attempt }) => `${event} ${at} ${attempt}`}
            columns={[
              {
                header: "Outcome",
                width: "7rem",
                cell: ({ outcome }) => (
                  <Badge tone={OUTCOMES[outcome]}>{capitalize(outcome)}</Badge>
                ),
              },
              { header: "Event", cell: ({ event_type }) => <code>{event_type}</code> },
              {
                header: "Sandbox",
                width: "11rem",
                optional: true,
                cell: ({ sandbox }) =>
                  sandbox && (
                    <Link href={`/sandboxes/${sandbox}`} className="mono">
                      {sandbox}
                    </Link>
                  ),
              },
              {
                header: "Response",
                optional: true,
                cell: ({ status, error, duration_ms }) => (
                  <span title={error ?? undefined}>
                    {status ?? error} <Muted>in {formatDuration(duration_ms / 1000)}</Muted>
                  </span>
                ),
              },
              {
                header: "Attempt",
                width: "4.5rem",
                align: "end",
                optional: true,
                cell: ({ attempt }) => attempt,
              },
              {
                header: "When",
                width: "6.25rem",
                align: "end",
                cell: ({ at }) => <Time at={at} />,
              },
            ]}
          />
        )}
      </QueryView>
      <LoadMore query={query} />
    </Card>
  );
}
