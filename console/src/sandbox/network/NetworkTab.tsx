import type { models } from "@coppice/sdk";
import { useCan } from "../../api";
import { Log } from "./Log";
import { Policy } from "./Policy";

export default function NetworkTab({ sandbox }: { sandbox: models.Sandbox }) {
  const editable = useCan()("manage") && sandbox.state !== "deleted";
  return (
    <>
      <Policy sandbox={sandbox} editable={editable} />
      <Log sandbox={sandbox} editable={editable} />
    </>
  );
}
