import type { models } from "@coppice/sdk";
import { FileBrowser } from "../files/FileBrowser";
import { Card, Notice } from "../ui";
import { NotRunning } from "./NotRunning";

export default function FilesTab({ sandbox }: { sandbox: models.Sandbox }) {
  const { id, state, generation, history_until } = sandbox;
  const resumable = state === "paused" || state === "suspended";
  const stored = resumable || state === "failed" || !!history_until;
  if (state !== "running" && !stored) {
    return (
      <Card>
        <NotRunning sandbox={sandbox} to="show its files" />
      </Card>
    );
  }
  return (
    <>
      {resumable && (
        <Notice>
          These files are read from its disk, and cannot be changed while it is {state}.
        </Notice>
      )}
      <FileBrowser source={{ kind: "sandbox", id, generation, stored }} />
    </>
  );
}
