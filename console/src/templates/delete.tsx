import { useClient, useInvalidate } from "../api";
import { toast, useConfirm } from "../ui";

/** Returns a function that asks before it deletes a template. */
export function useDeleteTemplate(onDeleted?: () => void) {
  const [client, confirm, reload] = [useClient(), useConfirm(), useInvalidate("templates")];
  return (name: string) =>
    confirm({
      title: `Delete the template ${name}?`,
      submit: "Delete",
      body: (
        <>
          <p>
            All its versions, tags, build logs and warm pools are lost, and no more sandboxes can be
            made from it.
          </p>
          <p>The sandboxes and snapshots that came from it are not harmed.</p>
        </>
      ),
      async run() {
        await client.templates.delete(name);
        onDeleted?.();
        await reload();
        toast(`Deleted the template ${name}`);
      },
    });
}
