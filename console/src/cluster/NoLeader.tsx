import type { models } from "@coppice/sdk";
import { Notice } from "../ui";

export function NoLeader({ cluster: { problem } }: { cluster: models.Cluster }) {
  if (!problem) return null;
  return (
    <Notice tone="danger" title="No scheduler leads the cluster">
      Commands and files still work in running sandboxes, but nothing can be created or changed
      until a majority of the schedulers are back. This page shows only what the gateway knows by
      itself. It says: {problem.message}
    </Notice>
  );
}
