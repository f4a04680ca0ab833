import type { models } from "@coppice/sdk";
import { GitBranch } from "lucide-react";
import { useMemo } from "react";
import { useLocation } from "wouter";
import type { Comparison } from "../diff/comparison";
import { plural } from "../format";
import {
  Badge,
  Checkbox,
  Empty,
  Muted,
  Notice,
  QueryView,
  StateBadge,
  Time,
  useSearchParam,
} from "../ui";
import { ListBox } from "../ui/ListBox";
import { type GraphRow, layOutLineage } from "./graph";
import styles from "./LineageView.module.css";
import { titleOf, useLineage } from "./lineage";
import { NodeDetail, pageOfNode } from "./NodeDetail";
import panes from "./panes.module.css";
import { type Marker, Rail } from "./Rail";
import { EndBadge, hasFailed, markerOf, StepTitle } from "./StepText";

const ROW_HEIGHT = 34;

type Subject = Comparison["subject"];

/** All that a sandbox or a snapshot is related to, as a graph, beside the selected node. */
export function LineageView({ subject }: { subject: Subject }) {
  return (
    <QueryView query={useLineage(subject)}>
      {({ items, truncated }) => (
        <>
          {truncated && (
            <Notice>
              This lineage is too large to draw whole, so only the nearest part is here. Open
              another sandbox to see what lies around that one.
            </Notice>
          )}
          <Graph subject={subject} nodes={items} />
        </>
      )}
    </QueryView>
  );
}

function Graph({ subject, nodes }: { subject: Subject; nodes: models.LineageNode[] }) {
  const [, navigate] = useLocation();
  const [id, setId] = useSearchParam("node");
  const [steps, setSteps] = useSearchParam("steps");
  const withSteps = steps !== "hidden";
  const rows = useMemo(
    () => layOutLineage(nodes, subject.id, withSteps),
    [nodes, subject.id, withSteps],
  );
  const rowOf = (id: string | null) => rows.find(({ node }) => node.id === id);
  const selected = rowOf(id) ?? rowOf(subject.id);
  const sandboxes = nodes.filter((node) => node.type === "sandbox");
  const snapshots = nodes.filter((node) => node.kind === "user");

  if (rows.length < 2 && withSteps) {
    return (
      <Empty icon={GitBranch} title="Nothing is related to this yet">
        Branches, snapshots and the steps of a timeline are drawn here as a graph.
      </Empty>
    );
  }
  return (
    <div className={panes.frame}>
      <div className={styles.graph}>
        <header className={panes.bar}>
          <h2>Lineage</h2>
          <span className="truncate">
            {plural(sandboxes.length, "sandbox", "sandboxes")}
            {snapshots.length > 0 && `, ${plural(snapshots.length, "snapshot")}`}
          </span>
          <div className={styles.toggle}>
            <Checkbox
              label="Steps"
              checked={withSteps}
              onChange={(checked) => setSteps(checked ? null : "hidden", { replace: true })}
            />
          </div>
        </header>
        <ListBox
          label="Lineage"
          items={rows}
          itemKey={({ node }) => node.id}
          rowHeight={ROW_HEIGHT}
          selected={selected}
          onSelect={({ node }, options) => setId(node.id, options)}
          onOpen={({ node }) => navigate(pageOfNode(node))}
        >
          {(row) => <NodeRow row={row} isSubject={row.node.id === subject.id} />}
        </ListBox>
      </div>
      <div className={styles.detail}>
        {selected && (
          <NodeDetail key={selected.node.id} node={selected.node} sandboxes={sandboxes} />
        )}
      </div>
    </div>
  );
}

function markerOfNode({ type, kind, step }: models.LineageNode): Marker {
  if (step) return markerOf(step);
  return type === "sandbox" ? "sandbox" : kind === "user" ? "snapshot" : "fork";
}

function NodeRow({ row, isSubject }: { row: GraphRow; isSubject: boolean }) {
  const { node, through, entry } = row;
  const marker = markerOfNode(node);
  return (
    <>
      <Rail rails={row} marker={marker} height={ROW_HEIGHT} />
      {entry === "left" && <span className="sr-only">Branch, at depth {through.length}:</span>}
      {node.step ? (
        <StepTitle step={node.step} />
      ) : (
        <span className={`${styles.name} truncate`} data-marker={marker}>
          {titleOf(node)}
        </span>
      )}
      {node.step && hasFailed(node.step) && <EndBadge step={node.step} />}
      {node.step?.undone && <Badge>Undone</Badge>}
      {node.state && <StateBadge state={node.state} />}
      {marker === "snapshot" && <Muted>snapshot</Muted>}
      {isSubject && <Badge tone="info">You are here</Badge>}
      {marker !== "sandbox" && (
        <span className={styles.time}>
          <Time at={node.step?.at ?? node.created_at} />
        </span>
      )}
    </>
  );
}
