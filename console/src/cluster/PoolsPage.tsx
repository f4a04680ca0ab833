import type { models } from "@coppice/sdk";
import { Layers, Pencil, Plus, Trash2 } from "lucide-react";
import { useState } from "react";
import { formatMib, plural } from "../format";
import {
  Button,
  Card,
  Empty,
  Field,
  FormDialog,
  Grid,
  Muted,
  menuColumn,
  Page,
  QueryView,
  Stack,
  Table,
  useConfirm,
} from "../ui";
import { NoLeader } from "./NoLeader";
import { NumberField } from "./NumberField";
import { useCluster, useClusterChange } from "./queries";

/** What tells one of a template's pools from the others. */
function identity({ tenant = null, vcpus, memory_mib, disk_mib }: models.Pool) {
  return { tenant, vcpus, memory_mib, disk_mib };
}

function size({ vcpus, memory_mib, disk_mib }: models.Pool): string {
  return `${plural(vcpus, "vCPU")}, ${formatMib(memory_mib)}, ${formatMib(disk_mib)} disk`;
}

export function PoolsPage() {
  const query = useCluster();
  const [editing, setEditing] = useState<models.Pool | "new">();
  const create = (
    <Button variant="primary" icon={Plus} onClick={() => setEditing("new")}>
      New pool
    </Button>
  );
  return (
    <Page
      title="Warm pools"
      description="VMs that are started ahead of need, so that creating a sandbox does not wait for one."
      actions={create}
    >
      <QueryView query={query}>
        {(cluster) => (
          <Stack>
            <NoLeader cluster={cluster} />
            {!cluster.problem && (
              <Card flush>
                <PoolTable pools={cluster.pools} onEdit={setEditing} />
              </Card>
            )}
          </Stack>
        )}
      </QueryView>
      {editing && (
        <PoolDialog
          pool={editing === "new" ? undefined : editing}
          onClose={() => setEditing(undefined)}
        />
      )}
    </Page>
  );
}

function PoolTable({
  pools,
  onEdit,
}: {
  pools: readonly models.Pool[];
  onEdit: (pool: models.Pool) => void;
}) {
  const confirm = useConfirm();
  const change = useClusterChange();
  const remove = (pool: models.Pool) =>
    confirm({
      title: `Remove the pool of ${pool.template}?`,
      body: "Its waiting VMs are stopped, and new sandboxes of this size take longer to start. No sandbox is affected.",
      submit: "Remove",
      run: () =>
        change((client) => client.pools.set(pool.template, { ...identity(pool), target: 0 })),
    });

  if (pools.length === 0) {
    return (
      <Empty icon={Layers} title="No warm pools">
        Make one for the template and size that your agents ask for most. Its VMs hold memory while
        they wait.
      </Empty>
    );
  }
  return (
    <Table
      label="Warm pools"
      rows={pools}
      rowKey={(pool) => JSON.stringify([pool.template, identity(pool)])}
      columns={[
        { header: "Template", cell: ({ template }) => template },
        {
          header: "Tenant",
          width: "9rem",
          optional: true,
          cell: ({ tenant }) => tenant ?? <Muted>All</Muted>,
        },
        { header: "Size", optional: true, cell: size },
        {
          header: "Ready",
          width: "6.5rem",
          cell: ({ ready, wanted, target }) => (
            <>
              {ready} <Muted>of {wanted ?? target}</Muted>
            </>
          ),
        },
        {
          header: "Target",
          width: "11rem",
          optional: true,
          cell: ({ target, max_target }) =>
            max_target == null ? target : `${target} to ${max_target}, by demand`,
        },
        menuColumn<models.Pool>(
          (pool) => `${pool.template}, ${size(pool)}`,
          (pool) => [
            { label: "Resize", icon: Pencil, onSelect: () => onEdit(pool) },
            { label: "Remove", icon: Trash2, danger: true, onSelect: () => remove(pool) },
          ],
        ),
      ]}
    />
  );
}

type PoolDraft = { [Name in keyof models.SetPool]?: models.SetPool[Name] | null };

function PoolDialog({ pool, onClose }: { pool: models.Pool | undefined; onClose: () => void }) {
  const change = useClusterChange();
  const [template, setTemplate] = useState(pool?.template ?? "base");
  const [draft, setDraft] = useState<PoolDraft>(
    pool
      ? { ...identity(pool), target: pool.target, max_target: pool.max_target ?? null }
      : { target: 2 },
  );
  const number = (name: Exclude<keyof PoolDraft, "tenant">) => ({
    value: draft[name],
    onChange: (value: number | null) => setDraft({ ...draft, [name]: value }),
  });
  const save = () =>
    change((client) => client.pools.set(template, { ...draft, target: draft.target ?? 0 }));

  return (
    <FormDialog
      title={pool ? `Resize the pool of ${template}` : "New warm pool"}
      submit={pool ? "Save" : "Create"}
      onSubmit={save}
      onClose={onClose}
    >
      {!pool && (
        <>
          <Grid min={140}>
            <Field label="Template">
              <input
                required
                value={template}
                onChange={({ target }) => setTemplate(target.value.trim())}
              />
            </Field>
            <Field label="Its tenant">
              <input
                placeholder="Yours, or built in"
                value={draft.tenant ?? ""}
                onChange={({ target }) =>
                  setDraft({ ...draft, tenant: target.value.trim() || null })
                }
              />
            </Field>
          </Grid>
          <Grid min={100}>
            <NumberField label="vCPUs" blank="Default" min={1} {...number("vcpus")} />
            <NumberField label="Memory (MiB)" blank="Default" min={1} {...number("memory_mib")} />
            <NumberField label="Disk (MiB)" blank="Default" min={1} {...number("disk_mib")} />
          </Grid>
        </>
      )}
      <NumberField
        label="VMs to keep ready"
        hint={
          pool
            ? "Across all workers."
            : "Across all workers. If this template and size have a pool already, it is resized."
        }
        // Zero would remove a pool that cannot grow.
        min={draft.max_target ? 0 : 1}
        {...number("target")}
      />
      <NumberField
        label="Grow with demand up to"
        blank="It does not grow"
        min={1}
        {...number("max_target")}
      />
    </FormDialog>
  );
}
