import { useQuery, useQueryClient } from "@tanstack/react-query";
import { refresh } from "./queries";
import { useClient, useSandboxEvents } from "./SessionProvider";

/** Some fields, such as `idle_since` and `last_checkpoint_at`, change with no event. */
const POLL_MS = 15_000;

/** A sandbox's whole record, kept up to date. */
export function useSandbox(idOrName: string) {
  const client = useClient();
  const queries = useQueryClient();
  const queryKey = ["sandbox", idOrName];
  const query = useQuery({
    queryKey,
    queryFn: ({ signal }) => client.sandboxes.get(idOrName, { signal }),
    refetchInterval: POLL_MS,
  });
  const reread = () => refresh(queries, queryKey, true);
  useSandboxEvents(({ id, name }) => {
    if (id === idOrName || name === idOrName || id === query.data?.id) void reread();
  }, reread);
  return query;
}
