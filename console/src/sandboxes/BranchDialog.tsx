import type { models } from "@coppice/sdk";
import { useRef, useState } from "react";
import { useLocation } from "wouter";
import { useClient, useIdempotentPost } from "../api";
import { plural } from "../format";
import { Field, FormDialog, fromPairs, Muted, type Pair, PairsField, toast } from "../ui";
import { forEachSandbox, nameOrCount } from "./bulk";

/** Makes running copies of sandboxes, and then shows the copy, or the list with the copies on top. */
export function BranchDialog({
  sandboxes,
  snapshot,
  onClose,
}: {
  sandboxes: readonly models.Sandbox[];
  /** Copies this earlier moment, and not the present. */
  snapshot?: string;
  onClose: () => void;
}) {
  const client = useClient();
  const post = useIdempotentPost();
  const [path, navigate] = useLocation();
  const [count, setCount] = useState("1");
  const [labels, setLabels] = useState<Pair[]>([]);
  /** The branches by source. If some sources fail, a second try leaves the others alone. */
  const made = useRef(new Map<string, models.Sandbox[]>()).current;

  async function branch() {
    const request = { count: Number(count), labels: fromPairs(labels), snapshot };
    const remaining = sandboxes.filter(({ id }) => !made.has(id));
    await forEachSandbox(remaining, "branch", async ({ id }) => {
      const { items } = await post([id, request], (options) =>
        client.sandboxes.branch(id, { ...request, ...options }),
      );
      made.set(id, items);
    });
    const branches = [...made.values()].flat();
    toast(`Made ${plural(branches.length, "branch", "branches")} of ${nameOrCount(sandboxes)}`);
    return branches;
  }

  function show([first, second]: models.Sandbox[]) {
    onClose();
    if (path !== "/sandboxes") navigate(first && !second ? `/sandboxes/${first.id}` : "/sandboxes");
  }

  return (
    <FormDialog
      title={`Branch ${nameOrCount(sandboxes)}`}
      submit="Branch"
      onSubmit={branch}
      onSuccess={show}
      onClose={onClose}
    >
      <Muted>
        A branch is a running copy, with the files, memory and processes that its source{" "}
        {snapshot ? "had at that moment" : "has now"}. The source does not change.
      </Muted>
      <Field label={sandboxes.length > 1 ? "Branches of each" : "Branches"}>
        <input
          type="number"
          min={1}
          max={100}
          required
          value={count}
          onChange={(event) => setCount(event.target.value)}
        />
      </Field>
      <PairsField
        label="Labels"
        hint="These are added to the source's labels."
        value={labels}
        onChange={setLabels}
      />
    </FormDialog>
  );
}
