import type { models } from "@coppice/sdk";
import { useState } from "react";
import { useClient, useInvalidate } from "../api";
import { splitList } from "../format";
import { Field, FormDialog, Notice, toast } from "../ui";

/** How a network policy names a secret. */
export function reference(name: string): string {
  return `\${secret.${name}}`;
}

/** Stores a new secret, or replaces one. No route gives a value back, so it is always typed anew. */
export function SecretDialog({
  secret,
  taken,
  onClose,
}: {
  secret?: models.Secret;
  /** The names of the secrets that exist. */
  taken: readonly string[];
  onClose: () => void;
}) {
  const client = useClient();
  const invalidate = useInvalidate("secrets");
  const [name, setName] = useState(secret?.name ?? "");
  const [hosts, setHosts] = useState(secret?.hosts.join(", ") ?? "");
  const [value, setValue] = useState("");
  const [existing] = useState(taken);
  const replaces = existing.includes(name);

  async function save() {
    await client.secrets.set(name, { value, hosts: splitList(hosts) }).finally(invalidate);
    toast(`Saved ${name}`);
  }

  return (
    <FormDialog
      title={secret ? `Replace ${secret.name}` : "New secret"}
      submit={replaces ? "Replace" : "Save"}
      onSubmit={save}
      onClose={onClose}
    >
      {!secret && (
        <Field
          label="Name"
          hint={
            <>
              A policy refers to it as <code>{reference(name || "NAME")}</code>.
            </>
          }
        >
          <input
            placeholder="GITHUB_TOKEN"
            pattern="[\w\-]+"
            title="Use letters, digits, _ and -."
            required
            value={name}
            onChange={({ target }) => setName(target.value.trim())}
          />
        </Field>
      )}
      <Field label="Value" hint="Once it is saved, nobody can read it back.">
        <input
          type="password"
          autoComplete="new-password"
          required
          onChange={({ target }) => setValue(target.value)}
        />
      </Field>
      <Field label="Hosts" hint="It is sent to no other host. Write * for any host.">
        <input
          placeholder="github.com, *.githubusercontent.com"
          required
          value={hosts}
          onChange={({ target }) => setHosts(target.value)}
        />
      </Field>
      {replaces && (
        <Notice tone="warning">
          The present value of {name} will be lost. Sandboxes use the new one from their next
          request.
        </Notice>
      )}
    </FormDialog>
  );
}
