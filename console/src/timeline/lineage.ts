/** Reading which sandboxes and snapshots are related. */

import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { useClient } from "../api";
import { type Comparison, routesOf } from "../diff/comparison";
import { displayName } from "../format";
import { describeKind } from "../snapshots/kinds";

/** No event announces a step, so a lineage is polled: a large one less often. */
const POLL_MS = 3000;
const POLL_MS_PER_NODE = 10;

export function useLineage(subject: Comparison["subject"]) {
  const routes = routesOf(useClient(), subject);
  return useQuery({
    queryKey: ["lineage", subject.id],
    queryFn: ({ signal }) => routes.lineage(subject.id, { signal }),
    refetchInterval: ({ state }) => POLL_MS + POLL_MS_PER_NODE * (state.data?.items.length ?? 0),
  });
}

export function titleOf(node: models.LineageNode): string {
  if (node.step) return `Step ${node.step.number}`;
  if (node.type === "sandbox" || node.kind === "user") return displayName(node);
  return describeKind(node.kind ?? "").label;
}

/** The steps that lead to each of two nodes and not to the other, oldest first. */
export function stepsSinceFork(nodes: readonly models.LineageNode[], ids: [string, string]) {
  const byId = new Map(nodes.map((node) => [node.id, node]));
  const [first, second] = ids.map((id) => {
    const ancestry = new Set<models.LineageNode>();
    for (let node = byId.get(id); node && !ancestry.has(node); node = byId.get(node.parent ?? "")) {
      ancestry.add(node);
    }
    return ancestry;
  }) as [Set<models.LineageNode>, Set<models.LineageNode>];
  const only = (own: typeof first, other: typeof first) =>
    [...own].flatMap((node) => (node.step && !other.has(node) ? node.step : [])).reverse();
  return [only(first, second), only(second, first)] as const;
}
