/**
 * Lays out steps and lineages as rows of a graph that runs down the page.
 *
 * A node's branches come directly below it, one lane to the right, and then its own line goes on.
 * So every lane to the left of a row passes through that row, and a row can be drawn without its
 * neighbours. That lets a long graph render only the rows in view.
 *
 * ```text
 * ● npm install
 * ◆ branch point
 * ├─● patch -p1 < a.diff
 * │ ■ try-a
 * ■ main
 * ```
 */

import type { models } from "@coppice/sdk";

type Node = models.LineageNode;

export interface Stroke {
  /** Which of the charts' colours it has. Each sandbox has its own. */
  color: number;
  undone: boolean;
}

/** The lines of one row. Its node is in the lane after those of `through`. */
export interface Rails {
  /** The line in each lane to the node's left, or null where that lane has ended. */
  through: readonly (Stroke | null)[];
  /** The node's own style, and that of the line which leads to it. */
  stroke: Stroke;
  /** Where that line comes from: nowhere, the row above, or the lane to the left. */
  entry: "none" | "above" | "left";
  /** The line that goes on from the node to the rows below. */
  exit: Stroke | null;
}

export interface GraphRow extends Rails {
  node: Node;
}

/**
 * From this lane on, the child with the most descendants keeps its parent's lane. Each further lane
 * then at least halves what is left to draw, so no lineage is wider than about 16 lanes.
 */
const CROWDED_LANE = 3;

/** The lines of a timeline. Undone steps stand in a lane beside those that still count. */
export function layOutSteps(steps: readonly models.Step[]): Rails[] {
  const done = { color: 0, undone: false };
  const undone = { color: 0, undone: true };
  const [first, last] = [steps.findIndex(isDone), steps.findLastIndex(isDone)];
  return steps.map((step, index) => {
    const next = steps[index + 1];
    const trunk = index >= first && index < last ? done : null;
    if (isDone(step)) {
      const exit = trunk ?? (next ? undone : null);
      return { through: [], stroke: done, entry: index > first ? "above" : "none", exit };
    }
    const entry = index === 0 ? "none" : steps[index - 1]?.undone ? "above" : "left";
    return { through: [trunk], stroke: undone, entry, exit: next?.undone ? undone : null };
  });
}

function isDone(step: models.Step): boolean {
  return !step.undone;
}

/**
 * The rows of a lineage. An automatic snapshot is drawn only where the graph forks, and so is a
 * step unless `withSteps` is set. The node `subject` is always drawn. Nothing here recurses, since
 * a chain may have thousands of links.
 */
export function layOutLineage(all: readonly Node[], subject: string, withSteps: boolean) {
  const isWanted = ({ id, type, kind, step }: Node) =>
    id === subject || type === "sandbox" || kind === "user" || (withSteps && step != null);
  const children = simplify(groupByParent(all), isWanted);
  const order = parentsFirst(children);

  const colors = new Map<unknown, number>();
  for (const { sandbox } of order) colors.set(sandbox, colors.get(sandbox) ?? colors.size);
  const strokeOf = ({ sandbox, step }: Node): Stroke => ({
    color: colors.get(sandbox) ?? 0,
    undone: step?.undone ?? false,
  });

  const sizes = new Map<Node, number>();
  /** The nodes from which their own sandbox, as it is now, descends. */
  const current = new Set<Node>();
  const heirOf = (node: Node) =>
    children.get(node)?.find((child) => child.sandbox === node.sandbox && current.has(child));
  const sizeOf = (node: Node) => sizes.get(node) ?? 0;
  for (const node of order.toReversed()) {
    sizes.set(node, children.get(node)?.reduce((sum, child) => sum + sizeOf(child), 1) ?? 1);
    if (node.type === "sandbox" || heirOf(node)) current.add(node);
  }

  const rows: GraphRow[] = [];
  const pending: Pick<GraphRow, "node" | "through" | "entry">[] = (children.get(null) ?? [])
    .map((node) => ({ node, through: [], entry: "none" as const }))
    .reverse();
  for (let next = pending.pop(); next; next = pending.pop()) {
    const { node, through } = next;
    const below = children.get(node) ?? [];
    const largest = below.reduce((a, b) => (a && sizeOf(a) > sizeOf(b) ? a : b), below[0]);
    const trunk = (through.length < CROWDED_LANE && heirOf(node)) || largest;
    const exit = trunk ? strokeOf(trunk) : null;
    rows.push({ ...next, stroke: strokeOf(node), exit });
    if (trunk) pending.push({ node: trunk, through, entry: "above" });
    const beside = [...through, exit];
    for (const child of below.toReversed()) {
      if (child !== trunk) pending.push({ node: child, through: beside, entry: "left" });
    }
  }
  return rows;
}

/** Each node's children, oldest first. The roots are under null. */
type Children = Map<Node | null, Node[]>;

function groupByParent(nodes: readonly Node[]): Children {
  const byId = new Map(nodes.map((node) => [node.id, node]));
  const sorted = nodes.toSorted((a, b) => Date.parse(a.created_at) - Date.parse(b.created_at));
  return Map.groupBy(sorted, (node) => byId.get(node.parent ?? "") ?? null);
}

function parentsFirst(children: Children): Node[] {
  const order = [...(children.get(null) ?? [])];
  for (const node of order) order.push(...(children.get(node) ?? []));
  return order;
}

/** Replaces each unwanted node with what descends from it, unless that would hide a fork. */
function simplify(children: Children, isWanted: (node: Node) => boolean): Children {
  const simple: Children = new Map();
  const standIns = new Map<Node, Node | undefined>();
  const keptUnder = (node: Node | null) =>
    (children.get(node) ?? []).flatMap((child) => standIns.get(child) ?? []);
  for (const node of parentsFirst(children).reverse()) {
    const kept = keptUnder(node);
    const isFork = kept.length > 1 || kept.some((child) => child.sandbox !== node.sandbox);
    const isKept = isFork || isWanted(node);
    if (isKept) simple.set(node, kept);
    standIns.set(node, isKept ? node : kept[0]);
  }
  return simple.set(null, keptUnder(null));
}
