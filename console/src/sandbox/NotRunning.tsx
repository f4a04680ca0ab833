import type { models } from "@coppice/sdk";
import { CirclePause, Play } from "lucide-react";
import { useAction, useCan, useClient } from "../api";
import { Button, Empty } from "../ui";

/** Stands in for what only a running sandbox has. `to` completes "It must be running to…". */
export function NotRunning({ sandbox, to }: { sandbox: models.Sandbox; to: string }) {
  const client = useClient();
  const can = useCan();
  const resume = useAction(() => client.sandboxes.resume(sandbox.id), {
    invalidate: [["sandbox", sandbox.id]],
  });
  const action = can("manage") && ["paused", "suspended"].includes(sandbox.state) && (
    <Button variant="primary" icon={Play} busy={resume.isPending} onClick={() => resume.mutate()}>
      Resume it
    </Button>
  );
  const title = `This sandbox ${sandbox.state === "failed" ? "has" : "is"} ${sandbox.state}`;
  return (
    <Empty icon={CirclePause} title={title} action={action}>
      It must be running to {to}.
    </Empty>
  );
}
