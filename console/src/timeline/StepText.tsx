/** The pieces with which every view writes a step. */

import type { models } from "@coppice/sdk";
import { escapeControls } from "../diff/escape";
import { formatBytes, formatNumber } from "../format";
import { outcome } from "../sandbox/commands/command";
import { Badge, Muted } from "../ui";
import type { Marker } from "./Rail";
import styles from "./StepText.module.css";

/** The API cuts a command at the last whole character within this many bytes, and does not say so. */
const CUT_AT = { timeline: 1024, lineage: 120 };
const MAX_CHARACTER_BYTES = 4;

export function hasFailed(step: models.Step): boolean {
  return outcome(step).tone === "danger";
}

export function markerOf(step: models.Step): Marker {
  return step.reason == null ? "running" : hasFailed(step) ? "failed" : "step";
}

/** A step's number and its command, on one line. */
export function StepTitle({ step }: { step: models.Step }) {
  const line = escapeControls(
    step.text
      .trim()
      .split("\n")
      .map((line) => line.trim())
      .join(" ↵ "),
  );
  return (
    <span className={styles.title} data-undone={step.undone}>
      <span>{step.number}</span>
      <code className="truncate" title={line}>
        {line}
      </code>
    </span>
  );
}

/** A step's command, with its line breaks. `source` is the route that the step was read from. */
export function StepCommand({ step, source }: { step: models.Step; source: keyof typeof CUT_AT }) {
  const limit = CUT_AT[source];
  const mayBeCut = new TextEncoder().encode(step.text).length > limit - MAX_CHARACTER_BYTES;
  return (
    <>
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it. */}
      <pre className={styles.command} tabIndex={0}>
        {step.text.trim().split("\n").map(escapeControls).join("\n")}
      </pre>
      {mayBeCut && <Muted>A command is cut here after {formatBytes(limit)}.</Muted>}
    </>
  );
}

export function EndBadge({ step }: { step: models.Step }) {
  const { text, tone } = outcome(step);
  return <Badge tone={tone}>{text}</Badge>;
}

/** The last `max` of some steps, and how many came before them. */
export function LatestSteps({ steps, max }: { steps: readonly models.Step[]; max: number }) {
  const earlier = steps.length - max;
  return (
    <ol className={styles.latest}>
      {earlier > 0 && <li className={styles.earlier}>{formatNumber(earlier)} earlier, and then</li>}
      {steps.slice(-max).map((step) => (
        <li key={step.number}>
          <StepTitle step={step} />
          <EndBadge step={step} />
        </li>
      ))}
    </ol>
  );
}
