import type { models } from "@coppice/sdk";
import { useState } from "react";
import { useInvalidate, useSession } from "../api";
import { capitalize, splitList } from "../format";
import { DurationSelect, Field, FormDialog, fromPairs, PairsField, toPairs } from "../ui";

/** The last two are an operator's keys, which have no parent and no limits. */
const ACCESS = {
  read: "It can read records, output, files and logs.",
  use: "It can read, and also run commands, change files and reach ports.",
  manage: "It can use sandboxes, and also create, branch, change and delete them.",
  tenant: "It can do everything in its tenant, and outlives your key.",
  admin: "It can run the cluster and make any tenant's keys, and outlives your key.",
};
type Access = keyof typeof ACCESS;
type Reach = "same" | "sandbox" | "labels";

const DEFAULT_TTL_S = 30 * 86400;

export function CreateKeyDialog({
  tenant,
  onCreated,
  onClose,
}: {
  tenant: string;
  onCreated: (key: models.NewKey) => void;
  onClose: () => void;
}) {
  const { client, key: own } = useSession();
  const invalidate = useInvalidate("keys");
  const choices = (Object.keys(ACCESS) as Access[]).filter((access) =>
    access === "tenant" || access === "admin"
      ? own.admin
      : tenant === own.tenant && own.scopes.includes(access),
  );
  const [description, setDescription] = useState("");
  const [access, setAccess] = useState(choices[0] ?? "read");
  const [reach, setReach] = useState<Reach>("same");
  const [sandbox, setSandbox] = useState("");
  const [labels, setLabels] = useState(() => toPairs({ "": "" }));
  const [volumes, setVolumes] = useState("");
  const [ttl, setTtl] = useState(own.expires_at ? null : DEFAULT_TTL_S);
  const isChild = access !== "tenant" && access !== "admin";

  async function create() {
    const common = { description, ttl_s: ttl ?? undefined };
    const granted = reach === "same" ? [] : splitList(volumes);
    const request = isChild
      ? client.keys.create({
          ...common,
          scopes: [access],
          // An empty limit is sent as it is, for the server to refuse: it must not widen the key.
          sandbox: reach === "sandbox" ? sandbox.trim() : undefined,
          labels: reach === "labels" ? fromPairs(labels) : undefined,
          volumes: granted.length > 0 ? granted : undefined,
        })
      : client.cluster.keys.create({ ...common, tenant, admin: access === "admin" });
    onCreated(await request);
    void invalidate();
  }

  return (
    <FormDialog title={`New key for ${tenant}`} submit="Create" onSubmit={create} onClose={onClose}>
      <Field label="Description">
        <input
          placeholder="What it is for"
          maxLength={256}
          value={description}
          onChange={({ target }) => setDescription(target.value)}
        />
      </Field>
      <Field label="Access" hint={ACCESS[access]}>
        <select value={access} onChange={({ target }) => setAccess(target.value as Access)}>
          {choices.map((choice) => (
            <option key={choice} value={choice}>
              {choice === "tenant" ? "The whole tenant" : capitalize(choice)}
            </option>
          ))}
        </select>
      </Field>
      {isChild && (
        <Field label="Reaches">
          <select value={reach} onChange={({ target }) => setReach(target.value as Reach)}>
            <option value="same">All that your key does</option>
            <option value="labels">The sandboxes with certain labels</option>
            <option value="sandbox">One sandbox</option>
          </select>
        </Field>
      )}
      {isChild && reach === "sandbox" && (
        <Field label="Sandbox">
          <input
            placeholder="Its name or id"
            required
            value={sandbox}
            onChange={({ target }) => setSandbox(target.value)}
          />
        </Field>
      )}
      {isChild && reach === "labels" && (
        <PairsField label="Labels" value={labels} onChange={setLabels} />
      )}
      {isChild && reach !== "same" && (
        <Field
          label="Volumes"
          hint="Optional. It gets no other volume. Add :ro to one that it may only read."
        >
          <input
            placeholder="dataset:ro, results"
            value={volumes}
            onChange={({ target }) => setVolumes(target.value)}
          />
        </Field>
      )}
      <Field label="Expires after" hint={isChild && "It also ends when your own key does."}>
        <DurationSelect
          never={isChild && own.expires_at ? "When your key does" : "Never"}
          value={ttl}
          onChange={setTtl}
        />
      </Field>
    </FormDialog>
  );
}
