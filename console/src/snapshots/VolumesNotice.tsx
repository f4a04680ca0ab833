import type { models } from "@coppice/sdk";
import { Notice } from "../ui";

/** Warns that an undo or a rollback does not take back what a sandbox wrote to its volumes. */
export function VolumesNotice({ sandbox }: { sandbox: models.Sandbox }) {
  const writable = (sandbox.volumes ?? []).filter((mount) => !mount.read_only);
  if (writable.length === 0) return null;
  return (
    <Notice tone="warning">
      Volumes do not go back, so what was changed in{" "}
      <code>{writable.map((mount) => mount.path).join(", ")}</code> stays changed.
      {writable.some((mount) => mount.on_branch === "copy") &&
        " Only a copy that was made for this branch, and that no other sandbox mounts, goes back."}
    </Notice>
  );
}
