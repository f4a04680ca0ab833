import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { Link2 } from "lucide-react";
import { useState } from "react";
import { useAction, useCan, useClient, useSession } from "../../api";
import { displayName } from "../../format";
import {
  Button,
  CodeBlock,
  Dialog,
  DurationSelect,
  Field,
  FieldGroup,
  Grid,
  Muted,
  Notice,
  QueryView,
  Segmented,
  Stack,
  Time,
  useConfirm,
} from "../../ui";
import styles from "./ShareDialog.module.css";

const DAY = 86_400;
const MAX_SECONDS = 30 * DAY;

const ACCESS = {
  read: {
    label: "Read-only",
    hint: "They can see its commands, terminals and files, and change nothing. That includes earlier output, and deleted files that a step or a snapshot still has.",
  },
  use: {
    label: "With its terminal",
    hint: "They can see all of its past and present, and also run commands, change files, read its variables and open its ports. They cannot delete, branch or share it.",
  },
};

/** The code is in the fragment, which a browser sends to no server. */
function linkOf(sandbox: models.Sandbox, code: string): string {
  return `${location.origin}${import.meta.env.BASE_URL}sandboxes/${sandbox.id}#code=${code}`;
}

export function ShareDialog({
  sandbox,
  onClose,
}: {
  sandbox: models.Sandbox;
  onClose: () => void;
}) {
  const client = useClient();
  const can = useCan();
  const { key } = useSession();
  // A link cannot outlast the key that makes it, so it then ends a minute before that key.
  const keySeconds = key.expires_at ? (Date.parse(key.expires_at) - Date.now()) / 1000 : Infinity;
  const [scope, setScope] = useState<keyof typeof ACCESS>("read");
  const [ttl, setTtl] = useState<number | null>(DAY);
  const [description, setDescription] = useState("");
  const [made, setMade] = useState<models.NewShare>();
  const queryKey = ["sandbox", sandbox.id, "shares"];
  const shares = useQuery({
    queryKey,
    queryFn: ({ signal }) => client.sandboxes.shares(sandbox.id, { pageSize: 1000, signal }).all(),
  });
  const create = useAction(
    () => {
      const ttl_s = ttl && Math.max(1, Math.min(ttl, Math.floor(keySeconds) - 60));
      return client.sandboxes.share(sandbox.id, { scope, ttl_s, description });
    },
    { invalidate: [queryKey], onSuccess: setMade },
  );
  const confirm = useConfirm();
  const revoke = (share: models.Key) =>
    confirm({
      title: "Revoke this link?",
      body: "Everyone who has it loses access at once, even on a page that is open. The commands that they started keep running.",
      submit: "Revoke",
      async run() {
        await client.keys.revoke(share.id);
        if (share.id === made?.id) setMade(undefined);
        await shares.refetch();
      },
    });
  const scopes = can("use") ? (["read", "use"] as const) : (["read"] as const);

  return (
    <Dialog title={`Share ${displayName(sandbox)}`} onClose={onClose}>
      <Stack>
        <form
          className={styles.form}
          onSubmit={(event) => {
            event.preventDefault();
            if (!create.isPending) create.mutate();
          }}
        >
          <FieldGroup label="Access for anyone who has the link" hint={ACCESS[scope].hint}>
            <Segmented
              label="Access"
              value={scope}
              onChange={setScope}
              options={scopes.map((value) => ({ value, label: ACCESS[value].label }))}
            />
          </FieldGroup>
          <Grid min={160} gap={12}>
            <Field label="Expires after">
              <DurationSelect value={ttl} onChange={setTtl} max={MAX_SECONDS} />
            </Field>
            <Field label="Who it is for" hint="They can read this too.">
              <input
                placeholder="Optional"
                maxLength={256}
                value={description}
                onChange={({ target }) => setDescription(target.value)}
              />
            </Field>
          </Grid>
          <Button type="submit" variant="primary" icon={Link2} busy={create.isPending}>
            Create a link
          </Button>
        </form>
        {made && (
          <Stack gap={8}>
            <CodeBlock code={linkOf(sandbox, made.code)} label="the link" />
            <Notice tone="success">
              Copy the link now, since it is never shown again. It expires{" "}
              <Time at={made.expires_at} />.
            </Notice>
          </Stack>
        )}
        <section className={styles.links}>
          <h3>Active links</h3>
          <QueryView query={shares} empty={<Muted>There are none.</Muted>}>
            {(shares) => (
              <ul>
                {shares.toReversed().map((share) => (
                  <li key={share.id}>
                    <div>
                      <div className="truncate">{share.description || share.id}</div>
                      <small>
                        {ACCESS[share.scopes.includes("use") ? "use" : "read"].label} · expires{" "}
                        <Time at={share.expires_at} />
                      </small>
                    </div>
                    <Button
                      size="sm"
                      aria-label={`Revoke ${share.description || share.id}`}
                      onClick={() => revoke(share)}
                    >
                      Revoke
                    </Button>
                  </li>
                ))}
              </ul>
            )}
          </QueryView>
        </section>
      </Stack>
    </Dialog>
  );
}
