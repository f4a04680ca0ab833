import { useSandbox } from "../../api";
import { QueryView } from "../../ui";
import { Screen } from "./Screen";

/** A command's output, streaming while it runs. It fills its parent, and never wakes the sandbox. */
export function CommandOutput({ sandboxId, commandId }: { sandboxId: string; commandId: string }) {
  return (
    <QueryView query={useSandbox(sandboxId)}>
      {(sandbox) => <Screen sandbox={sandbox} commandId={commandId} />}
    </QueryView>
  );
}
