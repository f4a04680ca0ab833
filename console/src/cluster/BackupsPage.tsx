import type { models } from "@coppice/sdk";
import { Archive, Plus, ShieldCheck, Trash2 } from "lucide-react";
import { useAction, useClient } from "../api";
import { formatBytes, formatNumber, formatTime, plural } from "../format";
import {
  Button,
  Card,
  type Column,
  Empty,
  menuColumn,
  Notice,
  Page,
  QueryView,
  Stack,
  Table,
  Time,
  useConfirm,
} from "../ui";
import styles from "./cluster.module.css";
import { CLUSTER, useClusterChange, useClusterQuery } from "./queries";

/** Listing them reads the bucket. */
const POLL_MS = 60_000;
const MAX_FAULTS = 20;

export function BackupsPage() {
  const { cluster } = useClient();
  const query = useClusterQuery(
    ["backups"],
    async (_, options) => (await cluster.backups.list(options).all()).reverse(),
    POLL_MS,
  );
  const take = useAction(() => cluster.backups.create(), {
    success: "The backup is in the bucket",
    invalidate: [CLUSTER],
  });
  const verify = useAction(() => cluster.verify());
  return (
    <Page
      title="Backups"
      description="Encrypted copies of the schedulers' state, in the bucket. A restore also needs the cluster key."
      actions={
        <>
          <Button icon={ShieldCheck} busy={verify.isPending} onClick={() => verify.mutate()}>
            Verify snapshots
          </Button>
          <Button variant="primary" icon={Plus} busy={take.isPending} onClick={() => take.mutate()}>
            Back up now
          </Button>
        </>
      }
    >
      <Stack>
        {verify.data && <Verified {...verify.data} />}
        <Card flush>
          <QueryView
            query={query}
            empty={
              <Empty icon={Archive} title="No backups yet">
                By default a fleet takes one every hour. <code>coppice dev</code> takes one only
                when asked.
              </Empty>
            }
          >
            {(backups) => <BackupTable backups={backups} />}
          </QueryView>
        </Card>
      </Stack>
    </Page>
  );
}

function Verified({ snapshots, faults }: models.Verification) {
  const read = `Read ${plural(snapshots, "snapshot")} back from the bucket`;
  if (faults.length === 0) return <Notice tone="success">{read}, and found no fault.</Notice>;
  return (
    <Notice tone="danger" title={`${read}, and found ${plural(faults.length, "fault")}`}>
      <ul className={styles.reasons}>
        {faults.slice(0, MAX_FAULTS).map(({ subject, message }) => (
          <li key={`${subject} ${message}`}>
            {subject}: {message}
          </li>
        ))}
      </ul>
      {faults.length > MAX_FAULTS && (
        <>
          <code>coppice cluster verify</code> lists them all.
        </>
      )}
    </Notice>
  );
}

function figure(header: string, cell: (backup: models.Backup) => string): Column<models.Backup> {
  return { header, cell, width: "8rem", align: "end", optional: true };
}

function BackupTable({ backups }: { backups: readonly models.Backup[] }) {
  const confirm = useConfirm();
  const change = useClusterChange();
  const remove = ({ id, created_at }: models.Backup) =>
    confirm({
      title: "Delete this backup?",
      body: `The cluster can no longer be restored to ${formatTime(created_at)}, and the deleted snapshots that only this backup keeps are collected.${
        backups.length === 1 ? " It is the only backup." : ""
      }`,
      submit: "Delete",
      run: () => change((client) => client.cluster.backups.delete(id)),
    });
  return (
    <Table
      label="Backups"
      rows={backups}
      rowKey={({ id }) => id}
      columns={[
        { header: "Backup", cell: ({ id }) => <code>{id}</code> },
        { header: "Taken", width: "7rem", cell: ({ created_at }) => <Time at={created_at} /> },
        figure("Sandboxes", ({ sandboxes }) => formatNumber(sandboxes)),
        figure("Snapshots", ({ snapshots }) => formatNumber(snapshots)),
        figure("Size", ({ bytes }) => formatBytes(bytes)),
        menuColumn<models.Backup>(
          ({ id }) => id,
          (backup) => [
            { label: "Delete", icon: Trash2, danger: true, onSelect: () => remove(backup) },
          ],
        ),
      ]}
    />
  );
}
