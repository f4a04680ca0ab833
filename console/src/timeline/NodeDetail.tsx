import type { models } from "@coppice/sdk";
import { ArrowRight, GitBranch, GitCompareArrows } from "lucide-react";
import { useState } from "react";
import { Link } from "wouter";
import { useCan, useSandbox, useSession } from "../api";
import { displayName } from "../format";
import { BranchDialog } from "../sandboxes/BranchDialog";
import { describeKind } from "../snapshots/kinds";
import { Button, ButtonLink, Facts, Field, Id, Muted, Row, Stack, StateBadge, Time } from "../ui";
import { titleOf } from "./lineage";
import { EndBadge, StepCommand } from "./StepText";

type Node = models.LineageNode;

export function pageOfNode({ id, type, sandbox, step }: Node): string {
  if (step) return `/sandboxes/${sandbox}/timeline?step=${step.number}`;
  return type === "sandbox" ? `/sandboxes/${id}` : `/snapshots/${id}`;
}

/** What a node of a lineage is, and what can be done with it. */
export function NodeDetail({ node, sandboxes }: { node: Node; sandboxes: readonly Node[] }) {
  const { key } = useSession();
  const owner = sandboxes.find(({ id }) => id === node.sandbox);
  const canBranch = useCan()("manage") && !key.sandbox && owner && owner.state !== "deleted";
  const [branching, setBranching] = useState(false);
  const isSandbox = node.type === "sandbox";
  const others = sandboxes.filter(({ id, state }) => id !== node.id && state !== "deleted");

  return (
    <Stack>
      <Stack gap={8}>
        <Row>
          <h2 className="truncate">{titleOf(node)}</h2>
          {node.state && <StateBadge state={node.state} />}
          {node.step && <EndBadge step={node.step} />}
        </Row>
        {node.step && <StepCommand step={node.step} source="lineage" />}
        {node.kind && !node.step && <Muted>{describeKind(node.kind).lifetime}</Muted>}
      </Stack>
      <Facts
        items={[
          [isSandbox ? "Sandbox" : "Snapshot", <Id key="id" value={node.id} />],
          !isSandbox &&
            owner && [
              "Taken of",
              <Link key="owner" href={pageOfNode(owner)}>
                {displayName(owner)}
              </Link>,
            ],
          ["Created", <Time key="created" at={node.created_at} />],
        ]}
      />
      <Row>
        <ButtonLink href={pageOfNode(node)} icon={ArrowRight}>
          Open
        </ButtonLink>
        {canBranch && (
          <Button icon={GitBranch} onClick={() => setBranching(true)}>
            Branch from here
          </Button>
        )}
      </Row>
      {others.length > 0 && <CompareWith node={node} sandboxes={others} />}
      {branching && owner && (
        <BranchFrom
          sandboxId={owner.id}
          snapshot={isSandbox ? undefined : node.id}
          onClose={() => setBranching(false)}
        />
      )}
    </Stack>
  );
}

function CompareWith({ node, sandboxes }: { node: Node; sandboxes: readonly Node[] }) {
  const [chosen, setChosen] = useState<string>();
  const other = chosen ?? sandboxes[0]?.id;
  return (
    <Stack gap={8}>
      <Field label="Compare with">
        <select value={other} onChange={({ target }) => setChosen(target.value)}>
          {sandboxes.map((sandbox) => (
            <option key={sandbox.id} value={sandbox.id}>
              {displayName(sandbox)}
            </option>
          ))}
        </select>
      </Field>
      <Row>
        <ButtonLink href={`/sandboxes/${other}/changes?from=${node.id}`} icon={GitCompareArrows}>
          Compare
        </ButtonLink>
      </Row>
    </Stack>
  );
}

/** The dialog needs the sandbox's whole record, which a lineage does not have. */
function BranchFrom(props: {
  sandboxId: string;
  snapshot: string | undefined;
  onClose: () => void;
}) {
  const { sandboxId, ...dialog } = props;
  const { data: sandbox } = useSandbox(sandboxId);
  return sandbox && <BranchDialog sandboxes={[sandbox]} {...dialog} />;
}
