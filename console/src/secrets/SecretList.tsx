import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { LockKeyhole, Pencil, Plus, Trash2 } from "lucide-react";
import { useState } from "react";
import { useCan, useClient, useInvalidate } from "../api";
import {
  Button,
  Card,
  Empty,
  Muted,
  menuColumn,
  Page,
  QueryView,
  Table,
  Time,
  toast,
  useConfirm,
} from "../ui";
import { reference, SecretDialog } from "./SecretDialog";

export default function SecretList() {
  const client = useClient();
  const confirm = useConfirm();
  const invalidate = useInvalidate("secrets");
  const canManage = useCan()("manage", "tenant");
  const [editing, setEditing] = useState<models.Secret | "new">();
  const query = useQuery({
    queryKey: ["secrets", "list"],
    queryFn: ({ signal }) => client.secrets.list({ signal }).all(),
  });

  const askToDelete = ({ name }: models.Secret) =>
    confirm({
      title: `Delete ${name}?`,
      body: (
        <p>
          Its value cannot be recovered. Sandboxes' requests that need it will be refused, and
          template builds that use it will end.
        </p>
      ),
      submit: "Delete",
      async run() {
        await client.secrets.delete(name).finally(invalidate);
        toast(`Deleted ${name}`);
      },
    });

  return (
    <Page
      title="Secrets"
      description="Coppice adds these to a sandbox's requests on their way out, so the guest never holds them."
      actions={
        canManage && (
          <Button variant="primary" icon={Plus} onClick={() => setEditing("new")}>
            New secret
          </Button>
        )
      }
    >
      <Card flush>
        <QueryView
          query={query}
          empty={
            <Empty icon={LockKeyhole} title="No secrets yet">
              Store a token here, and name it as <code>{reference("NAME")}</code> in the credentials
              of a sandbox's network policy.
            </Empty>
          }
        >
          {(secrets) => (
            <Table
              label="Secrets"
              rows={secrets}
              rowKey={({ name }) => name}
              columns={[
                { header: "Name", cell: ({ name }) => <code>{name}</code> },
                {
                  header: "May be sent to",
                  cell: ({ hosts }) => (
                    <span title={hosts.join("\n")}>
                      {hosts.includes("*")
                        ? "Any host"
                        : hosts.join(", ") || <Muted>No host</Muted>}
                    </span>
                  ),
                },
                {
                  header: "Updated",
                  width: "8rem",
                  optional: true,
                  cell: ({ updated_at }) => <Time at={updated_at} />,
                },
                canManage &&
                  menuColumn<models.Secret>(
                    (secret) => secret.name,
                    (secret) => [
                      { label: "Replace", icon: Pencil, onSelect: () => setEditing(secret) },
                      {
                        label: "Delete",
                        icon: Trash2,
                        danger: true,
                        onSelect: () => askToDelete(secret),
                      },
                    ],
                  ),
              ]}
            />
          )}
        </QueryView>
      </Card>
      {editing && (
        <SecretDialog
          secret={editing === "new" ? undefined : editing}
          taken={query.data?.map(({ name }) => name) ?? []}
          onClose={() => setEditing(undefined)}
        />
      )}
    </Page>
  );
}
