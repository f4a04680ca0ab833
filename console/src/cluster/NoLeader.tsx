import type { models } from "@coppice/sdk";
import { capitalize } from "../format";
import { Notice } from "../ui";

export function NoLeader({ cluster: { problem } }: { cluster: models.Cluster }) {
  if (!problem) return null;
  return (
    <Notice tone="danger" title="No scheduler leads the cluster">
      <p>{capitalize(problem.message)}.</p>
      <p>
        Commands and files still work in running sandboxes. Until there is a leader, nothing can be
        created or changed, and the workers' state is unknown.
      </p>
    </Notice>
  );
}
