import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { useClient } from "../../api";
import { capitalize } from "../../format";
import { Card, Muted, QueryView, Time } from "../../ui";
import { summarize } from "../Failure";
import styles from "./Overview.module.css";

const MAX_EVENTS = 8;

/** The latest things that happened to a sandbox, newest first. */
export function Activity({ sandbox }: { sandbox: models.Sandbox }) {
  const client = useClient();
  const events = useQuery({
    queryKey: [
      "sandbox",
      sandbox.id,
      "events",
      sandbox.state,
      sandbox.generation,
      sandbox.parent_snapshot,
    ],
    async queryFn({ signal }) {
      const filter = { sandbox: sandbox.id, from: sandbox.created_at, newest_first: true };
      const latest = [];
      for await (const event of client.events.list({ ...filter, pageSize: MAX_EVENTS, signal })) {
        if (latest.push(event) === MAX_EVENTS) break;
      }
      return latest;
    },
    placeholderData: (previous) => previous,
  });

  return (
    <Card title="Activity">
      <QueryView query={events} empty={<Muted>Nothing has happened in the last 7 days.</Muted>}>
        {(events) => (
          <ol className={styles.activity}>
            {events.map(({ id, type, at, reason }) => (
              <li key={id}>
                <span>
                  {capitalize(type.replace(/^sandbox\./, "").replace(/[._]/g, " "))}
                  {reason && <small>{summarize(reason)}</small>}
                </span>
                <Muted>
                  <Time at={at} />
                </Muted>
              </li>
            ))}
          </ol>
        )}
      </QueryView>
    </Card>
  );
}
