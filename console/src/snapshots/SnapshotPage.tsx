import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { Camera, Plus, RotateCcw, Trash2 } from "lucide-react";
import { type ComponentType, useState } from "react";
import { Link, Redirect, useLocation } from "wouter";
import { useCan, useClient, useSandbox, useSession } from "../api";
import { ChangesView } from "../diff/ChangesView";
import { FileBrowser } from "../files/FileBrowser";
import { displayName, formatBytes, formatMib, formatTime, plural } from "../format";
import { LineageView } from "../timeline/LineageView";
import {
  Badge,
  Button,
  ButtonLink,
  Card,
  Facts,
  Grid,
  Id,
  Labels,
  Menu,
  NotFound,
  Notice,
  Page,
  QueryView,
  Tabs,
  Time,
} from "../ui";
import { useDeleteSnapshot } from "./delete";
import { describeKind } from "./kinds";
import { RollbackDialog } from "./RollbackDialog";
import { SnapshotDialog } from "./SnapshotDialog";

interface Props {
  snapshot: models.Snapshot;
}

const subjectOf = ({ id }: models.Snapshot) => ({ kind: "snapshot", id }) as const;

const TABS: { path: string; label: string; fill?: boolean; View: ComponentType<Props> }[] = [
  { path: "", label: "Overview", View: Overview },
  {
    path: "files",
    label: "Files",
    View: ({ snapshot }) => <FileBrowser source={subjectOf(snapshot)} />,
  },
  {
    path: "changes",
    label: "Changes",
    fill: true,
    View: ({ snapshot }) => (
      <ChangesView subject={subjectOf(snapshot)} name={displayName(snapshot)} />
    ),
  },
  {
    path: "lineage",
    label: "Lineage",
    fill: true,
    View: ({ snapshot }) => <LineageView subject={subjectOf(snapshot)} />,
  },
];

export function SnapshotPage({ idOrName, tab: path }: { idOrName: string; tab: string }) {
  const client = useClient();
  const query = useQuery({
    queryKey: ["snapshot", idOrName],
    queryFn: ({ signal }) => client.snapshots.get(idOrName, { signal }),
  });
  const snapshot = query.data;
  const tab = TABS.find((tab) => tab.path === path);
  if (!tab) return <NotFound />;
  const hrefOf = (path: string) => `/snapshots/${snapshot?.id}${path && `/${path}`}`;
  // A name can be given to another snapshot while this page is open. An id cannot.
  if (snapshot && snapshot.id !== idOrName) {
    return <Redirect replace to={hrefOf(path) + location.search} />;
  }

  const links = TABS.map(({ path, label }) => ({ href: hrefOf(path), label }));
  return (
    <Page
      title={snapshot ? displayName(snapshot) : idOrName}
      crumbs={[{ label: "Snapshots", href: "/snapshots" }]}
      badge={snapshot && <Badge>{describeKind(snapshot.kind).label}</Badge>}
      actions={snapshot && <Actions snapshot={snapshot} />}
      tabs={snapshot && <Tabs label="Snapshot" items={links} />}
      fill={tab.fill}
    >
      <QueryView query={query}>{(snapshot) => <tab.View snapshot={snapshot} />}</QueryView>
    </Page>
  );
}

function Actions({ snapshot }: Props) {
  const [, navigate] = useLocation();
  const { key } = useSession();
  const { data: sandbox } = useSandbox(snapshot.sandbox);
  const [dialog, setDialog] = useState<"keep" | "rollback">();
  const remove = useDeleteSnapshot(() => navigate("/snapshots"));
  const onClose = () => setDialog(undefined);
  if (!useCan()("manage")) return null;

  return (
    <>
      {sandbox && sandbox.state !== "deleted" && (
        <Button icon={RotateCcw} onClick={() => setDialog("rollback")}>
          Roll back to it
        </Button>
      )}
      {!key.sandbox && (
        <ButtonLink variant="primary" icon={Plus} href={`/sandboxes?new=1&snapshot=${snapshot.id}`}>
          New sandbox
        </ButtonLink>
      )}
      <Menu
        label="More actions"
        items={[
          snapshot.kind !== "user" && {
            label: "Keep as a snapshot",
            icon: Camera,
            onSelect: () => setDialog("keep"),
          },
          { label: "Delete", icon: Trash2, danger: true, onSelect: () => remove(snapshot) },
        ]}
      />
      {dialog === "keep" && <SnapshotDialog keep={snapshot.id} onClose={onClose} />}
      {dialog === "rollback" && sandbox && (
        <RollbackDialog
          sandbox={sandbox}
          snapshot={snapshot.id}
          target={`how it was at ${formatTime(snapshot.created_at)}`}
          onClose={onClose}
        />
      )}
    </>
  );
}

function Overview({ snapshot }: Props) {
  const { id, kind, template, parent, labels, expires_at } = snapshot;
  const { data: sandbox } = useSandbox(snapshot.sandbox);
  const source = sandbox ? (
    <Link href={`/sandboxes/${sandbox.id}`}>{displayName(sandbox)}</Link>
  ) : (
    <Id value={snapshot.sandbox} />
  );
  const previous = parent && (
    <Link className="mono" href={`/snapshots/${parent}`}>
      {parent}
    </Link>
  );
  return (
    <>
      {!snapshot.disk_synced && (
        <Notice tone="warning">
          The guest had not flushed its disk, so its last writes may be missing from the files here.
        </Notice>
      )}
      <Grid min={340}>
        <Card title="Details">
          <Facts
            items={[
              ["Id", <Id key="id" value={id} />],
              ["Taken of", source],
              ["Taken", formatTime(snapshot.created_at)],
              expires_at
                ? ["Expires", <Time key="expires" at={expires_at} />]
                : ["Lifetime", describeKind(kind).lifetime],
              previous && ["Descends from", previous],
              Object.keys(labels).length > 0 && ["Labels", <Labels key="labels" labels={labels} />],
            ]}
          />
        </Card>
        <Card title="Content">
          <Facts
            items={[
              ["Holds", snapshot.class ? "Files, memory and processes" : "Files only"],
              [
                "Template",
                <Link key="template" href={`/templates/${template}`}>
                  {template}
                </Link>,
              ],
              [
                "Size",
                `${plural(snapshot.vcpus, "vCPU")}, ${formatMib(snapshot.memory_mib)} of memory, ${formatMib(snapshot.disk_mib)} of disk`,
              ],
              ["Changed", `${formatBytes(snapshot.changed_bytes)} since the snapshot before`],
              ["Uploaded", formatBytes(snapshot.uploaded_bytes)],
              snapshot.class && ["Restores on", <code key="class">{snapshot.class}</code>],
            ]}
          />
        </Card>
      </Grid>
    </>
  );
}
