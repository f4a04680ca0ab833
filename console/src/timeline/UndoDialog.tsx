import type { models } from "@coppice/sdk";
import { useQueryClient } from "@tanstack/react-query";
import { useState } from "react";
import { useClient } from "../api";
import { displayName, plural } from "../format";
import { VolumesNotice } from "../snapshots/VolumesNotice";
import { FormDialog, toast } from "../ui";
import { LatestSteps } from "./StepText";
import { stepsFrom, timelineQuery } from "./steps";

interface Props {
  sandbox: models.Sandbox;
  steps: readonly models.Step[];
  /** The number of the earliest step to undo. */
  first: number;
  onClose: () => void;
}

/** Lists the steps that an undo takes back, and checks that they are still the latest. */
export function UndoDialog({ sandbox, steps, first, onClose }: Props) {
  const [client, queries] = [useClient(), useQueryClient()];
  const [shown, setShown] = useState(() => stepsFrom(steps, first));
  const timeline = timelineQuery(client, sandbox.id);

  async function readAgain() {
    await queries.cancelQueries(timeline);
    return queries.fetchQuery(timeline);
  }

  async function undo() {
    // The API counts back from the latest step, and an agent may have made more meanwhile.
    const now = await readAgain();
    if (now.partial) throw new Error("Some steps cannot be listed just now. Try again shortly.");
    const latest = stepsFrom(now.steps, first);
    const numbers = (list: models.Step[]) => list.map((step) => step.number).join();
    if (numbers(latest) !== numbers(shown)) {
      setShown(latest);
      throw new Error("The timeline has changed. Check the list above, and try again.");
    }
    await client.sandboxes.undo(sandbox.id, { steps: shown.length });
    // The undo has happened, so a failure to check it must not invite another.
    const after = await readAgain().catch(() => undefined);
    const missed = after?.steps.some((step) => step.number === shown[0]?.number && !step.undone);
    if (missed)
      toast(
        `A command began just then, so the undo stopped short of step ${shown[0]?.number}.`,
        "danger",
      );
    else toast(`Undid ${plural(shown.length, "step")}`);
  }

  return (
    <FormDialog
      title={`Undo ${plural(shown.length, "step")}?`}
      submit="Undo"
      danger
      disabled={shown.length === 0}
      onSubmit={undo}
      onClose={onClose}
    >
      <p>
        The files, memory and processes of <strong>{displayName(sandbox)}</strong> go back to how
        they were before {shown.length === 1 ? "this command" : "these commands"}. Whatever else
        changed since then is taken back too.
      </p>
      <LatestSteps steps={shown} max={6} />
      <VolumesNotice sandbox={sandbox} />
      <p>
        The present is saved first, so you can reverse this from the last undone step. What a
        command did outside the sandbox, such as a <code>git push</code>, stays done.
      </p>
    </FormDialog>
  );
}
