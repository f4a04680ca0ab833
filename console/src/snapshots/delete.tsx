import type { models } from "@coppice/sdk";
import { useClient, useInvalidate } from "../api";
import { displayName } from "../format";
import { toast, useConfirm } from "../ui";

/** Returns a function that asks before it deletes a snapshot. */
export function useDeleteSnapshot(onDeleted?: () => void) {
  const [client, confirm, reload] = [useClient(), useConfirm(), useInvalidate("snapshots")];
  return (snapshot: models.Snapshot) =>
    confirm({
      title: `Delete the snapshot ${displayName(snapshot)}?`,
      submit: "Delete",
      body: (
        <>
          <p>
            The files and memory that it holds are lost for good. Nothing can be started from it or
            rolled back to it again
            {snapshot.kind === "step" && ", and the steps that have it become unsaved"}.
          </p>
          <p>The sandboxes that came from it are not harmed.</p>
        </>
      ),
      async run() {
        await client.snapshots.delete(snapshot.id);
        onDeleted?.();
        await reload();
        toast(`Deleted the snapshot ${displayName(snapshot)}`);
      },
    });
}
