import type { models } from "@coppice/sdk";
import { useState } from "react";
import { useClient, useInvalidate } from "../../api";

export interface SettingsDialogProps {
  sandbox: models.Sandbox;
  onClose: () => void;
}

/**
 * A form's changes to a sandbox. Only the fields that the user touched are sent, so a change that
 * someone made to another field stays, and the time limit starts again only when it is set.
 */
export function usePatch(sandbox: models.Sandbox) {
  const client = useClient();
  const reread = useInvalidate("sandbox", sandbox.id);
  const [patch, setPatch] = useState<models.UpdateSandbox>({});
  return {
    patch,
    set: (change: models.UpdateSandbox) => setPatch({ ...patch, ...change }),
    async save(more: models.UpdateSandbox = {}) {
      await client.sandboxes.update(sandbox.id, { ...patch, ...more });
      await reread();
    },
  };
}

/** The merge patch that turns `before` into `after`. */
export function mergePatch(
  before: Record<string, string>,
  after: Record<string, string>,
): Record<string, string | null> {
  const removed = Object.keys(before).filter((name) => !Object.hasOwn(after, name));
  const changed = Object.entries(after).filter(([name, value]) => before[name] !== value);
  return Object.fromEntries([...removed.map((name) => [name, null]), ...changed]);
}
