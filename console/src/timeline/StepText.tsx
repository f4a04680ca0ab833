/** The pieces with which every view writes a step. */

import type { models } from "@coppice/sdk";
import { escapeControls } from "../diff/escape";
import { formatNumber } from "../format";
import { outcome } from "../sandbox/commands/command";
import { Badge } from "../ui";
import type { Marker } from "./Rail";
import styles from "./StepText.module.css";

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

/** A step's whole command, with its line breaks. */
export function StepCommand({ step }: { step: models.Step }) {
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it.
    <pre className={styles.command} tabIndex={0}>
      {step.text.trim().split("\n").map(escapeControls).join("\n")}
    </pre>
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
