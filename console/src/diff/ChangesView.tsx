import type { models } from "@coppice/sdk";
import { ArrowLeftRight, ArrowRight } from "lucide-react";
import { useState } from "react";
import { useLocation } from "wouter";
import { displayName } from "../format";
import { stepsSinceFork, titleOf, useLineage } from "../timeline/lineage";
import panes from "../timeline/panes.module.css";
import { LatestSteps } from "../timeline/StepText";
import { Field, FormDialog, IconButton, setSearchParams, useSearchParams, withQuery } from "../ui";
import styles from "./ChangesView.module.css";
import { type Comparison, pageOf } from "./comparison";
import { DiffView } from "./DiffView";

const SHOWN_STEPS = 3;
/** No id or name has a space. */
const ASK = "something else";

/**
 * Compares a sandbox or a snapshot with where it came from, or with the one that `?from=` names.
 * For two branches it also shows the commands that each has run since they parted.
 */
export function ChangesView({ subject, name }: { subject: Comparison["subject"]; name: string }) {
  const [, navigate] = useLocation();
  const [params] = useSearchParams();
  const from = params.get("from") ?? undefined;
  const nodes = useLineage(subject).data?.items ?? [];
  const other = from ? nodes.find((node) => node.id === from || node.name === from) : undefined;
  const [earlier, later] = other ? stepsSinceFork(nodes, [other.id, subject.id]) : [[], []];

  function swap({ id, type }: models.LineageNode) {
    const page = pageOf({ kind: type === "sandbox" ? "sandbox" : "snapshot", id });
    navigate(withQuery(`${page}/changes?${params}`, { from: subject.id }));
  }

  return (
    <>
      <div className={styles.sides}>
        <section aria-label="From">
          <header>
            <SourceSelect
              from={from}
              chosen={other}
              nodes={nodes.filter(({ id }) => id !== subject.id)}
            />
          </header>
          {earlier.length > 0 && <LatestSteps steps={earlier} max={SHOWN_STEPS} />}
        </section>
        <div className={styles.between}>
          {other ? (
            <IconButton
              icon={ArrowLeftRight}
              label="Swap the two sides"
              onClick={() => swap(other)}
            />
          ) : (
            <ArrowRight size={15} />
          )}
        </div>
        <section aria-label="To">
          <header>
            <span>To</span>
            <strong className="truncate">{name}</strong>
          </header>
          {later.length > 0 && <LatestSteps steps={later} max={SHOWN_STEPS} />}
        </section>
      </div>
      <div className={panes.single}>
        <DiffView key={from} subject={subject} from={from} />
      </div>
    </>
  );
}

interface SourceSelectProps {
  from: string | undefined;
  /** The node that `from` names, if it is a relative. */
  chosen: models.LineageNode | undefined;
  nodes: readonly models.LineageNode[];
}

function SourceSelect({ from, chosen, nodes }: SourceSelectProps) {
  const [typed, setTyped] = useState<string>();
  const choose = (from: string) => setSearchParams({ from, file: null });
  const sandboxes = nodes.filter(({ type, state }) => type === "sandbox" && state !== "deleted");
  const snapshots = nodes.filter(({ kind }) => kind === "user");
  const isListed = chosen && (sandboxes.includes(chosen) || snapshots.includes(chosen));
  const value = chosen?.id ?? from ?? "";

  return (
    <>
      <span aria-hidden="true">From</span>
      <select
        aria-label="Compare from"
        value={value}
        onChange={({ target }) => (target.value === ASK ? setTyped("") : choose(target.value))}
      >
        <option value="">Where it came from</option>
        {from && !isListed && <option value={value}>{chosen ? titleOf(chosen) : from}</option>}
        {Object.entries({ Sandboxes: sandboxes, Snapshots: snapshots }).map(
          ([label, group]) =>
            group.length > 0 && (
              <optgroup key={label} label={label}>
                {group.map((node) => (
                  <option key={node.id} value={node.id}>
                    {displayName(node)}
                  </option>
                ))}
              </optgroup>
            ),
        )}
        <option value={ASK}>Something else…</option>
      </select>
      {typed !== undefined && (
        <FormDialog
          title="Compare with something else"
          submit="Compare"
          onSubmit={() => choose(typed.trim())}
          onClose={() => setTyped(undefined)}
        >
          <Field label="Sandbox or snapshot" hint="Its name or its id.">
            <input required value={typed} onChange={({ target }) => setTyped(target.value)} />
          </Field>
        </FormDialog>
      )}
    </>
  );
}
