import type { models } from "@coppice/sdk";
import { LineageView } from "./LineageView";

export default function LineageTab({ sandbox }: { sandbox: models.Sandbox }) {
  return <LineageView key={sandbox.id} subject={{ kind: "sandbox", id: sandbox.id }} />;
}
