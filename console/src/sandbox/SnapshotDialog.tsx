import type { models } from "@coppice/sdk";
import { useState } from "react";
import { useClient, useInvalidate } from "../api";
import { displayName } from "../format";
import { DurationSelect, Field, FormDialog, Muted, toast } from "../ui";

export function SnapshotDialog({
  sandbox,
  onClose,
}: {
  sandbox: models.Sandbox;
  onClose: () => void;
}) {
  const client = useClient();
  const reread = useInvalidate("sandbox", sandbox.id);
  const [name, setName] = useState("");
  const [ttl, setTtl] = useState<number | null>(null);

  async function take() {
    const snapshot = await client.sandboxes.snapshot(sandbox.id, {
      name: name.trim() || null,
      ttl_s: ttl,
    });
    toast(`Saved the snapshot ${displayName(snapshot)}`);
    void reread();
  }

  return (
    <FormDialog
      title="Take a snapshot"
      submit="Take the snapshot"
      onSubmit={take}
      onClose={onClose}
    >
      <Muted>
        A snapshot holds this sandbox's memory and disk, and outlives it. You can roll back to it,
        or start new sandboxes from it.
      </Muted>
      <Field label="Name" hint="Optional.">
        <input value={name} onChange={({ target }) => setName(target.value)} />
      </Field>
      <Field label="Delete it after">
        <DurationSelect value={ttl} onChange={setTtl} />
      </Field>
    </FormDialog>
  );
}
