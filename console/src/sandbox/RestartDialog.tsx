import type { models } from "@coppice/sdk";
import { useState } from "react";
import { useClient, useInvalidate } from "../api";
import { Field, FormDialog, Grid } from "../ui";

/** Boots a failed or suspended sandbox from its disk, which is also the way to change its size. */
export function RestartDialog({
  sandbox,
  onClose,
}: {
  sandbox: models.Sandbox;
  onClose: () => void;
}) {
  const client = useClient();
  const reread = useInvalidate("sandbox", sandbox.id);
  const [size, setSize] = useState({
    vcpus: String(sandbox.vcpus),
    memory_mib: String(sandbox.memory_mib),
    disk_mib: String(sandbox.disk_mib),
  });
  const input = (field: keyof typeof size, min: number, step = 1) => (
    <input
      type="number"
      required
      min={min}
      step={step}
      value={size[field]}
      onChange={({ target }) => setSize({ ...size, [field]: target.value })}
    />
  );

  async function restart() {
    await client.sandboxes.resume(sandbox.id, {
      disk_only: true,
      vcpus: Number(size.vcpus),
      memory_mib: Number(size.memory_mib),
      disk_mib: Number(size.disk_mib),
    });
    void reread();
  }

  const failed = sandbox.state === "failed";
  return (
    <FormDialog
      title="Restart from disk"
      submit="Restart"
      danger={!failed}
      onSubmit={restart}
      onClose={onClose}
    >
      <p>
        The sandbox boots afresh, and keeps its files.{" "}
        {failed
          ? "Its processes are gone, so you will have to start them again."
          : "Its processes, and all that they hold in memory, are lost."}
      </p>
      <Grid min={110} gap={12}>
        <Field label="vCPUs">{input("vcpus", 1)}</Field>
        <Field label="Memory (MiB)">{input("memory_mib", 128, 2)}</Field>
        <Field label="Disk (MiB)">{input("disk_mib", sandbox.disk_mib)}</Field>
      </Grid>
    </FormDialog>
  );
}
