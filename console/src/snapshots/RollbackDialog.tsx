import type { models } from "@coppice/sdk";
import { useQueryClient } from "@tanstack/react-query";
import { useState } from "react";
import { useClient } from "../api";
import { displayName } from "../format";
import { Checkbox, FormDialog, toast } from "../ui";
import { VolumesNotice } from "./VolumesNotice";

const SAFETY_DAYS = 7;
const SAFETY_SNAPSHOT = { labels: { saved: "before-rollback" }, ttl_s: SAFETY_DAYS * 86400 };

interface Props {
  sandbox: models.Sandbox;
  snapshot: string;
  /** What the snapshot is to the user, such as "the end of step 4". */
  target: string;
  onClose: () => void;
}

/** Rolls a sandbox back. Unlike an undo, a rollback saves nothing, so this offers to do that first. */
export function RollbackDialog({ sandbox, snapshot, target, onClose }: Props) {
  const [client, queries] = [useClient(), useQueryClient()];
  const [keepsPresent, setKeepsPresent] = useState(sandbox.state !== "failed");
  const name = displayName(sandbox);

  async function rollBack() {
    const source = keepsPresent ? await lastingCopy() : snapshot;
    const saved = keepsPresent && (await client.sandboxes.snapshot(sandbox.id, SAFETY_SNAPSHOT));
    await client.sandboxes.rollback(sandbox.id, { snapshot: source });
    for (const queryKey of [["sandbox", sandbox.id], ["snapshots"], ["lineage"]]) {
      queries.invalidateQueries({ queryKey });
    }
    toast(`Rolled back ${name}${saved ? `. How it was is in the snapshot ${saved.id}` : ""}`);
  }

  /** A new snapshot replaces an automatic one that no step holds, which here is the target. */
  async function lastingCopy() {
    const { kind } = await client.snapshots.get(snapshot);
    if (kind === "user" || kind === "step") return snapshot;
    const request = { ...SAFETY_SNAPSHOT, labels: { saved: "rollback-target" } };
    return (await client.snapshots.keep(snapshot, request)).id;
  }

  return (
    <FormDialog
      title={`Roll back ${name}?`}
      submit="Roll back"
      danger
      onSubmit={rollBack}
      onClose={onClose}
    >
      <p>
        <strong>{name}</strong> returns to {target}. Its present files, memory and processes are
        replaced, and its running commands end.
      </p>
      <VolumesNotice sandbox={sandbox} />
      <Checkbox
        label="Take a snapshot of the present first"
        hint={
          keepsPresent
            ? `It stays under Snapshots for ${SAFETY_DAYS} days, so that you can come back.`
            : "Without it, whatever has changed since its last snapshot is lost."
        }
        checked={keepsPresent}
        onChange={setKeepsPresent}
      />
    </FormDialog>
  );
}
