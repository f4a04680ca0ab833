import type { models } from "@coppice/sdk";
import { Ban, KeyRound, Plus } from "lucide-react";
import { useState } from "react";
import { Link } from "wouter";
import { describeAccess, useCan, useInvalidate, usePages, useSession } from "../api";
import { plural } from "../format";
import {
  Badge,
  Button,
  Card,
  CodeBlock,
  Dialog,
  Empty,
  Labels,
  LoadMore,
  Muted,
  menuColumn,
  Page,
  QueryView,
  ShownOnce,
  Table,
  Time,
  toast,
  useConfirm,
  useSearchParam,
} from "../ui";
import { CreateKeyDialog } from "./CreateKeyDialog";
import { TenantSelect } from "./TenantSelect";

const keyName = (key: models.Key) => key.description || key.id;

export default function KeyList() {
  const { client, key: own } = useSession();
  const can = useCan();
  const confirm = useConfirm();
  const invalidate = useInvalidate("keys");
  const [creating, setCreating] = useState(false);
  const [created, setCreated] = useState<models.NewKey>();

  // An admin reaches another tenant's keys by the cluster's routes.
  const [chosen, setTenant] = useSearchParam("tenant");
  const tenant = (own.admin && chosen) || own.tenant;
  const isOwnTenant = tenant === own.tenant;
  const query = usePages(["keys", tenant], (cursor, signal) =>
    (isOwnTenant
      ? client.keys.list({ signal })
      : client.cluster.keys.list({ tenant, signal })
    ).page(cursor),
  );

  const askToRevoke = (key: models.Key) =>
    confirm({
      title: `Revoke ${keyName(key)}?`,
      body: (
        <>
          <p>
            It stops working at once, and so do all keys, share links and port URLs that were made
            with it. This cannot be undone. Sandboxes that it created will stay.
          </p>
          {[own.id, own.parent].includes(key.id) && (
            <p>
              <strong>The key that you are using ends with it, so you will be signed out.</strong>
            </p>
          )}
        </>
      ),
      submit: "Revoke",
      async run() {
        await (isOwnTenant ? client.keys : client.cluster.keys).revoke(key.id).finally(invalidate);
        toast(`Revoked ${keyName(key)}`);
      },
    });

  return (
    <Page
      title="Keys"
      description="Give each program a key that can do only its part."
      actions={
        <>
          {own.admin && <TenantSelect value={tenant} onChange={setTenant} />}
          <Button variant="primary" icon={Plus} onClick={() => setCreating(true)}>
            New key
          </Button>
        </>
      }
    >
      <Card flush>
        <QueryView
          query={query}
          empty={
            <Empty icon={KeyRound} title="No keys yet">
              Nobody can use the tenant {tenant} until it has one.
            </Empty>
          }
        >
          {(keys) => (
            <Table
              label="Keys"
              rows={keys}
              rowKey={({ id }) => id}
              columns={[
                {
                  header: "Key",
                  cell: (key) => (
                    <>
                      {key.id === own.id && (
                        <>
                          <Badge tone="success">In use here</Badge>{" "}
                        </>
                      )}
                      {key.share && (
                        <>
                          <Badge tone="info">Share link</Badge>{" "}
                        </>
                      )}
                      {key.description || <code>{key.id}</code>}
                    </>
                  ),
                },
                {
                  header: "Id",
                  width: "11rem",
                  optional: true,
                  cell: ({ id }) => (
                    <Muted>
                      <code>{id}</code>
                    </Muted>
                  ),
                },
                { header: "Access", width: "5.25rem", cell: describeAccess },
                {
                  header: "Reaches",
                  width: "20%",
                  optional: true,
                  cell: (key) => <Reach of={key} />,
                },
                {
                  header: "Expires",
                  width: "7rem",
                  optional: true,
                  cell: ({ expires_at }) =>
                    expires_at ? <Time at={expires_at} /> : <Muted>Never</Muted>,
                },
                menuColumn(keyName, (key: models.Key) => [
                  (key.id !== own.id || can("manage")) && {
                    label: "Revoke",
                    icon: Ban,
                    danger: true,
                    onSelect: () => askToRevoke(key),
                  },
                ]),
              ]}
            />
          )}
        </QueryView>
        <LoadMore query={query} />
      </Card>
      {creating && (
        <CreateKeyDialog
          tenant={tenant}
          onCreated={setCreated}
          onClose={() => setCreating(false)}
        />
      )}
      {created && !creating && (
        <Dialog
          title="Your new key"
          onClose={() => setCreated(undefined)}
          footer={<Button onClick={() => setCreated(undefined)}>Done</Button>}
        >
          <ShownOnce secret={created.secret} />
          <p>
            The command line and the SDKs read it from <code>COPPICE_API_KEY</code>. They also need
            this gateway's address:
          </p>
          <CodeBlock code={`export COPPICE_URL=${location.origin}`} label="the address" />
        </Dialog>
      )}
    </Page>
  );
}

function Reach({ of: key }: { of: models.Key }) {
  const { sandbox, labels, volumes } = key;
  return (
    <>
      {sandbox ? (
        <Link href={`/sandboxes/${sandbox}`} className="mono">
          {sandbox}
        </Link>
      ) : Object.keys(labels).length > 0 ? (
        <Labels labels={labels} max={2} />
      ) : (
        <Muted>{key.admin ? "The whole cluster" : "The whole tenant"}</Muted>
      )}
      {volumes && volumes.length > 0 && <Muted> and {plural(volumes.length, "volume")}</Muted>}
    </>
  );
}
