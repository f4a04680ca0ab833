import type { models } from "@coppice/sdk";
import { Copy, History, Plus, Tag, Trash2 } from "lucide-react";
import { useState } from "react";
import { useCan, useClient, useInvalidate, usePages } from "../api";
import { displayName, formatBytes, formatNumber, formatTime } from "../format";
import {
  Button,
  Card,
  Empty,
  Field,
  FormDialog,
  LoadMore,
  menuColumn,
  QueryView,
  RowLink,
  Table,
  Time,
  toast,
  useConfirm,
  withQuery,
} from "../ui";
import { CreateVolumeDialog } from "./CreateVolumeDialog";

export function Versions({ volume, readOnly }: { volume: models.Volume; readOnly: boolean }) {
  const client = useClient();
  const can = useCan();
  const confirm = useConfirm();
  const [creating, setCreating] = useState(false);
  const [copyOf, setCopyOf] = useState<string>();
  const refresh = useInvalidate("volume", volume.id);
  const versions = usePages(["volume", volume.id, "versions"], (cursor, signal) =>
    client.volumes.versions.list(volume.id, { signal }).page(cursor),
  );
  const writable = can("manage") && !readOnly;

  const rollBack = ({ name, created_at }: models.VolumeVersion) =>
    confirm({
      title: `Roll back to ${name}?`,
      body: `All that changed in the volume after ${formatTime(created_at)} is lost, unless another version holds it. Every sandbox that mounts the volume sees the change.`,
      submit: "Roll back",
      async run() {
        await client.volumes.rollback(volume.id, { version: name });
        toast(`Rolled back to ${name}`);
        await refresh();
      },
    });
  const remove = ({ name }: models.VolumeVersion) =>
    confirm({
      title: `Delete the version ${name}?`,
      body: "The files that only this version holds are lost for good. The volume's present content stays.",
      submit: "Delete",
      run: () => client.volumes.versions.delete(volume.id, name).then(refresh),
    });
  const menuOf = (version: models.VolumeVersion) => [
    writable && { label: "Roll back to it", icon: History, onSelect: () => rollBack(version) },
    can("manage", "tenant") && {
      label: "Copy to a new volume",
      icon: Copy,
      onSelect: () => setCopyOf(`${displayName(volume)}@${version.name}`),
    },
    can("manage", "tenant") && {
      label: "Delete",
      icon: Trash2,
      danger: true,
      onSelect: () => remove(version),
    },
  ];

  const create = writable && (
    <Button size="sm" icon={Plus} onClick={() => setCreating(true)}>
      New version
    </Button>
  );
  const empty = (
    <Empty icon={Tag} title="No versions yet">
      A version names the volume's content at one moment. You can mount it, copy it or roll back to
      it.
    </Empty>
  );
  return (
    <Card title="Versions" actions={create} flush>
      <QueryView query={versions} empty={empty}>
        {(rows) => (
          <Table
            label="Versions"
            rows={rows}
            rowKey={({ name }) => name}
            columns={[
              {
                header: "Name",
                cell: ({ name }) => (
                  <RowLink href={withQuery(`/volumes/${volume.id}`, { version: name })}>
                    {name}
                  </RowLink>
                ),
              },
              {
                header: "Size",
                width: "6rem",
                align: "end",
                cell: ({ size_bytes }) => formatBytes(size_bytes),
              },
              {
                header: "Entries",
                width: "7rem",
                align: "end",
                optional: true,
                cell: ({ entries }) => formatNumber(entries),
              },
              {
                header: "Created",
                width: "7.5rem",
                align: "end",
                optional: true,
                cell: ({ created_at }) => <Time at={created_at} />,
              },
              menuColumn(({ name }) => name, menuOf),
            ]}
          />
        )}
      </QueryView>
      <LoadMore query={versions} />
      {creating && (
        <VersionDialog
          onSubmit={(name) => client.volumes.versions.create(volume.id, { name }).then(refresh)}
          onClose={() => setCreating(false)}
        />
      )}
      {copyOf && <CreateVolumeDialog from={copyOf} onClose={() => setCopyOf(undefined)} />}
    </Card>
  );
}

function VersionDialog({
  onSubmit,
  onClose,
}: {
  onSubmit: (name: string) => unknown;
  onClose: () => void;
}) {
  const [name, setName] = useState("");
  return (
    <FormDialog
      title="New version"
      submit="Create"
      onSubmit={() => onSubmit(name.trim())}
      onClose={onClose}
    >
      <Field
        label="Name"
        hint="To include what a sandbox has only just written, first run sync on the mount's path in it."
      >
        <input
          required
          placeholder="v1"
          value={name}
          onChange={({ target }) => setName(target.value)}
        />
      </Field>
    </FormDialog>
  );
}
