/** The cluster has no stream of events, so its pages poll. */

import type { Client } from "@coppice/sdk";
import { useQuery, useQueryClient } from "@tanstack/react-query";
import { useClient } from "../api";

/** Every query of the operator's pages starts with this key, so one call refreshes them all. */
export const CLUSTER = ["cluster"] as const;

/** Each of an admin's reads is audited, so the pages ask seldom, and not at all while hidden. */
const POLL_MS = 5000;

export function useClusterQuery<T>(
  key: readonly string[],
  read: (client: Client, options: { signal: AbortSignal }) => Promise<T>,
  pollMs = POLL_MS,
) {
  const client = useClient();
  return useQuery({
    queryKey: [...CLUSTER, ...key],
    queryFn: ({ signal }) => read(client, { signal }),
    refetchInterval: pollMs,
  });
}

/** This answers even while there is no leader. It then has a `problem`. */
export function useCluster() {
  return useClusterQuery(["status"], (client, options) => client.cluster.get(options));
}

export function useWorkerSandboxes(worker: string, pollMs?: number) {
  return useClusterQuery(
    ["workers", worker, "sandboxes"],
    (client, options) => client.cluster.workers.sandboxes(worker, options).all(),
    pollMs,
  );
}

/** Returns a function that makes a change, and then refreshes the pages whatever came of it. */
export function useClusterChange() {
  const client = useClient();
  const queries = useQueryClient();
  return async <T>(change: (client: Client) => Promise<T>): Promise<T> => {
    try {
      return await change(client);
    } finally {
      void queries.invalidateQueries({ queryKey: CLUSTER });
    }
  };
}
