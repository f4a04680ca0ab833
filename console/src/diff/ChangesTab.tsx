import type { models } from "@coppice/sdk";
import { displayName } from "../format";
import { ChangesView } from "./ChangesView";

export default function ChangesTab({ sandbox }: { sandbox: models.Sandbox }) {
  const subject = { kind: "sandbox", id: sandbox.id } as const;
  return <ChangesView key={sandbox.id} subject={subject} name={displayName(sandbox)} />;
}
