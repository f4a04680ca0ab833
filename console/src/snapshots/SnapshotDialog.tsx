import type { models } from "@coppice/sdk";
import { useQueryClient } from "@tanstack/react-query";
import { useState } from "react";
import { useClient } from "../api";
import { displayName } from "../format";
import { DurationSelect, Field, FormDialog, fromPairs, type Pair, PairsField, toast } from "../ui";

type Source = { sandbox: models.Sandbox } | { keep: string };

/** Takes a snapshot of a `sandbox`, or makes the automatic snapshot `keep` into one that stays. */
export function SnapshotDialog({ onClose, ...source }: Source & { onClose: () => void }) {
  const [client, queries] = [useClient(), useQueryClient()];
  const [name, setName] = useState("");
  const [ttl, setTtl] = useState<number | null>(null);
  const [labels, setLabels] = useState<Pair[]>([]);

  async function save() {
    const request = { name: name.trim() || null, ttl_s: ttl, labels: fromPairs(labels) };
    const snapshot = await ("keep" in source
      ? client.snapshots.keep(source.keep, request)
      : client.sandboxes.snapshot(source.sandbox.id, request));
    for (const key of ["snapshots", "lineage"]) queries.invalidateQueries({ queryKey: [key] });
    toast(`Saved the snapshot ${displayName(snapshot)}`);
  }

  return (
    <FormDialog
      title={
        "keep" in source
          ? "Keep as a snapshot"
          : `Take a snapshot of ${displayName(source.sandbox)}`
      }
      submit="Save"
      onSubmit={save}
      onClose={onClose}
    >
      <p>A snapshot holds the files, memory and processes, and outlives its sandbox.</p>
      <Field label="Name" hint="Optional. It works wherever the id does.">
        <input maxLength={63} value={name} onChange={({ target }) => setName(target.value)} />
      </Field>
      <Field label="Delete after">
        <DurationSelect value={ttl} onChange={setTtl} />
      </Field>
      <PairsField label="Labels" value={labels} onChange={setLabels} />
    </FormDialog>
  );
}
