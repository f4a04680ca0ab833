import type { models } from "@coppice/sdk";
import {
  Camera,
  CircleDashed,
  FolderOpen,
  GitBranch,
  GitCompareArrows,
  Maximize2,
  Minimize2,
  Redo2,
  Undo2,
} from "lucide-react";
import { useState } from "react";
import { useLocation } from "wouter";
import { useCan, useSession } from "../api";
import { DiffView } from "../diff/DiffView";
import { formatDuration } from "../format";
import { CommandOutput } from "../sandbox/output/CommandOutput";
import { BranchDialog } from "../sandboxes/BranchDialog";
import { RollbackDialog } from "../snapshots/RollbackDialog";
import { SnapshotDialog } from "../snapshots/SnapshotDialog";
import {
  Badge,
  Button,
  Empty,
  IconButton,
  Loading,
  Menu,
  Muted,
  Row,
  Time,
  useDebounced,
  useSearchParam,
} from "../ui";
import panes from "./panes.module.css";
import styles from "./StepDetail.module.css";
import { EndBadge, StepCommand } from "./StepText";
import { durationOf, stepsFrom } from "./steps";
import { UndoDialog } from "./UndoDialog";

interface Props {
  sandbox: models.Sandbox;
  steps: readonly models.Step[];
  step: models.Step;
}

/** One step's command, with its output and its changes side by side. */
export function StepDetail({ sandbox, steps, step }: Props) {
  const seconds = durationOf(step);
  // Holding an arrow key passes over many steps, and each would open a stream and start a diff.
  const hasSettled = useDebounced(step.number, 120) === step.number;
  const [only, setOnly] = useSearchParam("only");
  const widen = (pane: "output" | "files") => (
    <IconButton
      size="sm"
      icon={only === pane ? Minimize2 : Maximize2}
      label={only === pane ? "Show the output and the files" : `Show only the ${pane}`}
      onClick={() => setOnly(only === pane ? null : pane, { replace: true })}
    />
  );
  return (
    <>
      <header className={styles.header}>
        <Row justify="between">
          <Row>
            <h2>Step {step.number}</h2>
            <EndBadge step={step} />
            {step.undone && <Badge>Undone</Badge>}
            <Muted>
              {seconds !== undefined && `${formatDuration(seconds)} · `}
              <Time at={step.started_at} />
            </Muted>
          </Row>
          <StepActions key={step.number} sandbox={sandbox} steps={steps} step={step} />
        </Row>
        <StepCommand step={step} source="timeline" />
      </header>
      <div className={styles.columns} data-only={only ?? undefined}>
        <div className={styles.output}>
          <header className={panes.bar}>
            <h3>Output</h3>
            <span />
            {widen("output")}
          </header>
          <div>
            {hasSettled && (
              <CommandOutput key={step.number} sandboxId={sandbox.id} commandId={step.command} />
            )}
          </div>
        </div>
        <div className={styles.changes}>
          {hasSettled && step.before && step.snapshot ? (
            <DiffView
              key={step.number}
              subject={{ kind: "snapshot", id: step.snapshot }}
              from={step.before}
              actions={widen("files")}
            />
          ) : (
            <>
              <header className={panes.bar}>
                <h3>Files</h3>
                <span />
                {widen("files")}
              </header>
              {hasSettled && <WhyNoChanges step={step} />}
            </>
          )}
        </div>
      </div>
    </>
  );
}

function WhyNoChanges({ step }: { step: models.Step }) {
  if (step.state === "saving") return <Loading label="Saving this step…" />;
  return step.state === "running" ? (
    <Empty icon={CircleDashed} title="The command is still running">
      The files that it changed appear when it ends.
    </Empty>
  ) : (
    <Empty icon={CircleDashed} title="This step was not saved">
      A snapshot from before or after it is missing, so its changes are not known.
    </Empty>
  );
}

type OpenDialog =
  | { kind: "undo"; first: number }
  | { kind: "rollback"; snapshot: string; target: string }
  | { kind: "branch" | "keep"; snapshot: string };

function StepActions({ sandbox, steps, step }: Props) {
  const [, navigate] = useLocation();
  const [dialog, setDialog] = useState<OpenDialog>();
  const { key } = useSession();
  const canManage = useCan()("manage");
  const isLive = sandbox.state !== "deleted";
  const canChange = canManage && isLive;
  const { number, snapshot, undo_snapshot, undone } = step;
  const hasLater = stepsFrom(steps, number + 1).length > 0;
  const undoFrom = (first: number) => () => setDialog({ kind: "undo", first });
  const rollBack = (snapshot: string, target: string) => () =>
    setDialog({ kind: "rollback", snapshot, target });
  const onClose = () => setDialog(undefined);

  return (
    <Row gap={6}>
      {canChange && !undone && (
        <Button size="sm" icon={Undo2} onClick={undoFrom(hasLater ? number + 1 : number)}>
          {hasLater ? "Undo to here" : "Undo this step"}
        </Button>
      )}
      {canChange && undone && undo_snapshot && (
        <Button
          size="sm"
          icon={Redo2}
          onClick={rollBack(undo_snapshot, "how it was just before the undo")}
        >
          Reverse the undo
        </Button>
      )}
      {canChange && undone && !undo_snapshot && snapshot && (
        <Button size="sm" icon={Redo2} onClick={rollBack(snapshot, `the end of step ${number}`)}>
          Return to here
        </Button>
      )}
      {canChange && !key.sandbox && snapshot && (
        <Button size="sm" icon={GitBranch} onClick={() => setDialog({ kind: "branch", snapshot })}>
          Branch from here
        </Button>
      )}
      <Menu
        label={`More actions for step ${number}`}
        items={[
          canChange &&
            !undone &&
            hasLater && {
              label: "Undo to before this step",
              icon: Undo2,
              onSelect: undoFrom(number),
            },
          canChange &&
            undone &&
            undo_snapshot != null &&
            snapshot != null && {
              label: "Return to here",
              icon: Redo2,
              onSelect: rollBack(snapshot, `the end of step ${number}`),
            },
          snapshot != null && {
            label: "Browse its files",
            icon: FolderOpen,
            onSelect: () => navigate(`/snapshots/${snapshot}/files`),
          },
          snapshot != null && {
            label: "See all changes since",
            icon: GitCompareArrows,
            onSelect: () => navigate(`/sandboxes/${sandbox.id}/changes?from=${snapshot}`),
          },
          canManage &&
            snapshot != null && {
              label: "Keep as a snapshot",
              icon: Camera,
              onSelect: () => setDialog({ kind: "keep", snapshot }),
            },
        ]}
      />
      {dialog?.kind === "undo" && (
        <UndoDialog sandbox={sandbox} steps={steps} first={dialog.first} onClose={onClose} />
      )}
      {dialog?.kind === "rollback" && (
        <RollbackDialog
          sandbox={sandbox}
          snapshot={dialog.snapshot}
          target={dialog.target}
          onClose={onClose}
        />
      )}
      {dialog?.kind === "branch" && (
        <BranchDialog sandboxes={[sandbox]} snapshot={dialog.snapshot} onClose={onClose} />
      )}
      {dialog?.kind === "keep" && <SnapshotDialog keep={dialog.snapshot} onClose={onClose} />}
    </Row>
  );
}
