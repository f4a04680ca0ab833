import type { models } from "@coppice/sdk";
import { Plus } from "lucide-react";
import { useState } from "react";
import { useLocation } from "wouter";
import { Button, Card, Field, FormDialog, Page, QueryView, RowLink, Table } from "../ui";
import { LimitFields } from "./LimitFields";
import { HELD, QUOTA } from "./limits";
import { useClusterChange, useClusterQuery } from "./queries";
import { Share } from "./Share";

export function TenantsPage() {
  const query = useClusterQuery(["tenants"], (client, options) =>
    client.cluster.tenants.list(options).all(),
  );
  const [creating, setCreating] = useState(false);
  return (
    <Page
      title="Tenants"
      description="What each holds now, out of its quota. No tenant can see another's sandboxes."
      actions={
        <Button variant="primary" icon={Plus} onClick={() => setCreating(true)}>
          New tenant
        </Button>
      }
    >
      <QueryView query={query}>
        {(tenants) => (
          <Card flush>
            <Table
              label="Tenants"
              rows={tenants}
              rowKey={({ name }) => name}
              columns={[
                {
                  header: "Name",
                  cell: ({ name }) => <RowLink href={`/cluster/tenants/${name}`}>{name}</RowLink>,
                },
                ...HELD.map(({ name, label, format }) => ({
                  header: label,
                  optional: name !== "sandboxes",
                  cell: (tenant: models.Tenant) => (
                    <Share
                      label={`${label} of ${tenant.name}`}
                      used={tenant.usage[name] ?? 0}
                      limit={tenant.quota[name]}
                      format={format}
                    />
                  ),
                })),
              ]}
            />
          </Card>
        )}
      </QueryView>
      {creating && <NewTenantDialog onClose={() => setCreating(false)} />}
    </Page>
  );
}

function NewTenantDialog({ onClose }: { onClose: () => void }) {
  const change = useClusterChange();
  const [, navigate] = useLocation();
  const [name, setName] = useState("");
  const [quota, setQuota] = useState<models.Quota>({});

  async function create() {
    await change(async ({ cluster: { tenants } }) => {
      // The same call replaces the quota of a tenant that exists.
      const taken = (await tenants.list().all()).some((tenant) => tenant.name === name);
      if (taken) throw new Error(`There is already a tenant called ${name}.`);
      await tenants.set(name, quota);
    });
  }

  return (
    <FormDialog
      title="New tenant"
      submit="Create"
      onSubmit={create}
      onSuccess={() => navigate(`/cluster/tenants/${name}`)}
      onClose={onClose}
    >
      <Field
        label="Name"
        hint="Lower-case letters and digits. A tenant cannot be renamed or deleted."
      >
        <input required value={name} onChange={({ target }) => setName(target.value.trim())} />
      </Field>
      <LimitFields limits={QUOTA} values={quota} onChange={setQuota} />
    </FormDialog>
  );
}
