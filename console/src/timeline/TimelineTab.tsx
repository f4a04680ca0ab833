import type { models } from "@coppice/sdk";
import { ArrowDown, History, SquareTerminal } from "lucide-react";
import { useCallback, useMemo, useState } from "react";
import { useAction, useCan, useClient } from "../api";
import { formatDuration, formatNumber, plural } from "../format";
import { outcome } from "../sandbox/commands/command";
import { DEFAULT_STEPS } from "../sandboxes/defaults";
import {
  Button,
  ButtonLink,
  Empty,
  Notice,
  QueryView,
  setSearchParams,
  useSearchParam,
} from "../ui";
import { ListBox } from "../ui/ListBox";
import { layOutSteps } from "./graph";
import panes from "./panes.module.css";
import { Rail } from "./Rail";
import { StepDetail } from "./StepDetail";
import { markerOf, StepTitle } from "./StepText";
import { durationOf, useFileCounts, useTimeline } from "./steps";
import styles from "./TimelineTab.module.css";

const ROW_HEIGHT = 50;
/** The server stops counting a step's files here. */
const COUNTED_FILES = 10_000;

/** A sandbox's steps, beside the selected one's command, output and changes. */
export default function TimelineTab({ sandbox }: { sandbox: models.Sandbox }) {
  if (sandbox.timeline == null) return <TimelineOff sandbox={sandbox} />;
  return <TimelineOn key={sandbox.id} sandbox={sandbox} />;
}

function TimelineOff({ sandbox }: { sandbox: models.Sandbox }) {
  const client = useClient();
  const canTurnOn = useCan()("manage") && sandbox.state !== "deleted";
  const turnOn = useAction(() => client.sandboxes.update(sandbox.id, { timeline: DEFAULT_STEPS }), {
    invalidate: [["sandbox"]],
  });
  const action = canTurnOn && (
    <Button variant="primary" busy={turnOn.isPending} onClick={() => turnOn.mutate()}>
      Turn on the timeline
    </Button>
  );
  return (
    <Empty icon={History} title="This sandbox has no timeline" action={action}>
      A timeline saves the whole machine before and after each command. You can then see what a
      command changed, undo it, or branch from it.
    </Empty>
  );
}

function TimelineOn({ sandbox }: { sandbox: models.Sandbox }) {
  const canRun = useCan()("use") && sandbox.state !== "deleted";
  const action = canRun && (
    <ButtonLink href={`/sandboxes/${sandbox.id}/commands`} icon={SquareTerminal}>
      Run a command
    </ButtonLink>
  );
  return (
    <QueryView query={useTimeline(sandbox)}>
      {({ steps, partial }) => (
        <>
          {partial && (
            <Notice tone="warning">
              The leader or this sandbox's worker did not answer, so some steps may be missing.
            </Notice>
          )}
          {steps.length > 0 ? (
            <Steps sandbox={sandbox} steps={steps} />
          ) : (
            <Empty icon={History} title="No steps yet" action={action}>
              Each command appears here as it runs, with its output and the files that it changed.
            </Empty>
          )}
        </>
      )}
    </QueryView>
  );
}

/** With no `step` in the URL, the view follows the latest one. */
function Steps({ sandbox, steps }: { sandbox: models.Sandbox; steps: models.Step[] }) {
  const [number, setNumber] = useSearchParam("step");
  const selected =
    number === null
      ? (steps.findLast((step) => !step.undone) ?? steps.at(-1))
      : steps.find((step) => String(step.number) === number);
  // A step that the user has begun to look into must not give way to the next one.
  const stopFollowing = () =>
    number === null && setNumber(`${selected?.number}`, { replace: true });

  const rails = useMemo(() => layOutSteps(steps), [steps]);
  const [inView, setInView] = useState([0, 0]);
  const onRange = useCallback((first: number, last: number) => setInView([first, last + 1]), []);
  const counts = useFileCounts(sandbox.id, steps.slice(...inView));

  return (
    <div className={panes.frame}>
      <div className={styles.steps}>
        <header className={panes.bar}>
          <h2>Steps</h2>
          <span>{formatNumber(steps.length)}</span>
          {number !== null && (
            <Button
              size="sm"
              variant="ghost"
              icon={ArrowDown}
              onClick={() => setSearchParams({ step: null, file: null })}
            >
              Follow the latest
            </Button>
          )}
        </header>
        <ListBox
          label="Steps"
          items={steps}
          itemKey={(step) => step.number}
          rowHeight={ROW_HEIGHT}
          selected={selected}
          onSelect={(step, options) =>
            setSearchParams({ step: `${step.number}`, file: null }, options)
          }
          onRange={onRange}
        >
          {(step, index) => (
            <>
              {rails[index] && (
                <Rail rails={rails[index]} marker={markerOf(step)} height={ROW_HEIGHT} />
              )}
              <StepRow step={step} files={counts.get(step.number)} />
            </>
          )}
        </ListBox>
      </div>
      <section
        aria-label="The selected step"
        className={styles.detail}
        onFocus={stopFollowing}
        onPointerDown={stopFollowing}
      >
        {selected ? (
          <StepDetail sandbox={sandbox} steps={steps} step={selected} />
        ) : (
          <Empty icon={History} title="There is no such step">
            It may have expired, since this sandbox keeps its last{" "}
            {plural(sandbox.timeline ?? 0, "step")}.
          </Empty>
        )}
      </section>
    </div>
  );
}

function StepRow({ step, files }: { step: models.Step; files: number | null | undefined }) {
  const { text, tone } = outcome(step);
  const seconds = durationOf(step);
  const details = [
    seconds !== undefined && formatDuration(seconds, 1),
    files === COUNTED_FILES ? `${formatNumber(files)}+ files` : files && plural(files, "file"),
    step.undone && "undone",
    step.state === "unsaved" && "unsaved",
  ].filter(Boolean);
  return (
    <div className={styles.row}>
      <StepTitle step={step} />
      <p className="truncate">
        <span data-tone={tone === "success" ? "neutral" : tone}>{text}</span>
        {details.map((detail) => ` · ${detail}`).join("")}
      </p>
    </div>
  );
}
