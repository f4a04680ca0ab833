import type { models } from "@coppice/sdk";
import { Braces, Plus, X } from "lucide-react";
import { useState } from "react";
import { useAction } from "../../api";
import {
  Button,
  Card,
  Facts,
  Field,
  FormDialog,
  IconButton,
  Muted,
  Stack,
  useConfirm,
} from "../../ui";
import { useChangePolicy } from "./change";
import styles from "./Network.module.css";
import { formatRule, type RuleList, withoutRule, withRule } from "./rules";

const LISTS = { allow: "Allow", deny: "Deny", allow_udp: "Allow UDP" } satisfies Record<
  RuleList,
  string
>;

const CREDENTIAL_EXAMPLE = `{"host": "api.example.com", "header": "Authorization", "value": "Bearer \${secret.KEY}"}`;

export function Policy({ sandbox, editable }: { sandbox: models.Sandbox; editable: boolean }) {
  const { allow = [], deny = [], allow_udp = [], credentials = [] } = sandbox.network ?? {};
  const [editing, setEditing] = useState(false);
  const rules = (list: RuleList) =>
    [LISTS[list], <Rules key={list} sandbox={sandbox} list={list} editable={editable} />] as const;
  const headers = credentials.map(
    ({ host, path_prefix, header }) =>
      `${header ?? "Basic authentication"} for ${host}${path_prefix ?? ""}`,
  );

  return (
    <Card
      title="Policy"
      description="The sandbox reaches only what a rule allows, and a rule that denies wins."
      actions={
        editable && (
          <Button size="sm" icon={Braces} onClick={() => setEditing(true)}>
            Edit as JSON
          </Button>
        )
      }
    >
      <Stack>
        {allow.length + deny.length + allow_udp.length + headers.length === 0 ? (
          <Muted>It has no rules, so it can reach nothing.</Muted>
        ) : (
          <Facts
            items={[
              allow.length > 0 && rules("allow"),
              allow_udp.length > 0 && rules("allow_udp"),
              deny.length > 0 && rules("deny"),
              headers.length > 0 && [
                "Credentials",
                headers.map((text) => <div key={text}>{text}</div>),
              ],
            ]}
          />
        )}
        {editable && <AddRule sandbox={sandbox} />}
      </Stack>
      {editing && <JsonDialog sandbox={sandbox} onClose={() => setEditing(false)} />}
    </Card>
  );
}

function Rules({
  sandbox,
  list,
  editable,
}: {
  sandbox: models.Sandbox;
  list: RuleList;
  editable: boolean;
}) {
  const changePolicy = useChangePolicy(sandbox);
  const confirm = useConfirm();
  const remove = (rule: string) =>
    confirm({
      title: `Remove ${rule}?`,
      body:
        list === "deny"
          ? "The sandbox can then reach this, if another rule allows it."
          : "The connections that only this rule allows are reset at once.",
      submit: "Remove",
      run: () => changePolicy((policy) => withoutRule(policy, list, rule)),
    });
  return (
    <ul className={styles.rules}>
      {[...new Set(sandbox.network?.[list]?.map(formatRule))].map((rule) => (
        <li key={rule}>
          <code>{rule}</code>
          {editable && (
            <IconButton size="sm" icon={X} label={`Remove ${rule}`} onClick={() => remove(rule)} />
          )}
        </li>
      ))}
    </ul>
  );
}

function AddRule({ sandbox }: { sandbox: models.Sandbox }) {
  const changePolicy = useChangePolicy(sandbox);
  const [list, setList] = useState<RuleList>("allow");
  const [rule, setRule] = useState("");
  const add = useAction(() => changePolicy((policy) => withRule(policy, list, rule.trim())), {
    onSuccess: () => setRule(""),
  });
  return (
    <form
      className={styles.add}
      onSubmit={(event) => {
        event.preventDefault();
        add.mutate();
      }}
    >
      <select
        aria-label="Kind of rule"
        value={list}
        onChange={({ target }) => setList(target.value as RuleList)}
      >
        {Object.entries(LISTS).map(([value, label]) => (
          <option key={value} value={value}>
            {label}
          </option>
        ))}
      </select>
      <input
        className="mono"
        aria-label="Rule"
        placeholder={
          list === "allow_udp" ? "time.example.com:123" : "pypi.org, *.example.com or github.com:22"
        }
        required
        autoCapitalize="off"
        spellCheck={false}
        value={rule}
        onChange={({ target }) => setRule(target.value)}
      />
      <Button type="submit" icon={Plus} busy={add.isPending}>
        Add
      </Button>
    </form>
  );
}

const toJson = (policy: models.Network = {}) =>
  JSON.stringify({ allow: [], deny: [], credentials: [], ...policy }, null, 2);

function JsonDialog({ sandbox, onClose }: { sandbox: models.Sandbox; onClose: () => void }) {
  const changePolicy = useChangePolicy(sandbox);
  const [base] = useState(toJson(sandbox.network));
  const [text, setText] = useState(base);
  const save = () =>
    changePolicy((current) => {
      if (toJson(current) !== base)
        throw new Error("Someone has changed the policy meanwhile. Close this, and edit it again.");
      const policy = JSON.parse(text);
      if (policy?.constructor !== Object) throw new Error("A policy must be a JSON object.");
      return policy;
    });
  return (
    <FormDialog title="Edit the policy" submit="Save" wide onSubmit={save} onClose={onClose}>
      <Field
        label="Policy"
        hint={
          <>
            Connections that it no longer allows are reset. A credential looks like{" "}
            <code>{CREDENTIAL_EXAMPLE}</code>.
          </>
        }
      >
        <textarea
          className="mono"
          rows={16}
          value={text}
          onChange={({ target }) => setText(target.value)}
        />
      </Field>
    </FormDialog>
  );
}
