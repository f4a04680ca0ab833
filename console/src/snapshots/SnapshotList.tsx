import type { models } from "@coppice/sdk";
import { Camera, Plus, SearchX, Trash2 } from "lucide-react";
import { useEffect, useState } from "react";
import { Link, useLocation } from "wouter";
import { useCan, useClient, usePages, useSession } from "../api";
import { displayName, formatBytes } from "../format";
import {
  Badge,
  Card,
  Empty,
  Labels,
  LoadMore,
  Muted,
  menuColumn,
  Page,
  QueryView,
  Row,
  RowLink,
  SearchInput,
  setSearchParams,
  Table,
  Time,
  useSearchParams,
} from "../ui";
import { useDeleteSnapshot } from "./delete";
import { describeKind, KINDS } from "./kinds";

export function SnapshotList() {
  const client = useClient();
  const [params] = useSearchParams();
  const kind = params.get("kind") ?? undefined;
  const sandbox = params.get("sandbox") ?? undefined;
  const query = usePages(
    ["snapshots", { kind, sandbox }],
    (cursor, signal) =>
      client.snapshots.list({ kind, sandbox, newest_first: true, signal }).page(cursor),
    { keepPrevious: true },
  );
  const empty =
    kind || sandbox ? (
      <Empty icon={SearchX} title="No snapshot matches" />
    ) : (
      <Empty icon={Camera} title="No snapshots yet">
        Take one on a sandbox's page, or with <code>coppice snapshot</code>. You can then roll back
        to it, or start any number of sandboxes from it.
      </Empty>
    );

  return (
    <Page title="Snapshots" description="A sandbox's files, memory and processes at one moment.">
      <Row>
        <select
          aria-label="Kind"
          value={kind ?? ""}
          onChange={({ target }) => setSearchParams({ kind: target.value })}
        >
          <option value="">Any kind</option>
          {Object.entries(KINDS).map(([kind, { label }]) => (
            <option key={kind} value={kind}>
              {label}
            </option>
          ))}
        </select>
        <SandboxFilter sandbox={sandbox ?? ""} />
      </Row>
      <Card flush>
        <QueryView query={query} empty={empty}>
          {(snapshots) => <SnapshotTable snapshots={snapshots} />}
        </QueryView>
        <LoadMore query={query} />
      </Card>
      {!kind && (
        <Muted>The snapshots of a timeline's steps are listed only under the kind Step.</Muted>
      )}
    </Page>
  );
}

/** The API takes only a whole name or id, so the filter waits for Enter. */
function SandboxFilter({ sandbox }: { sandbox: string }) {
  const [typed, setTyped] = useState(sandbox);
  useEffect(() => setTyped(sandbox), [sandbox]);
  const apply = (text: string) => setSearchParams({ sandbox: text.trim() });
  return (
    <SearchInput
      label="Taken of"
      placeholder="A sandbox's name or id, and Enter"
      value={typed}
      onChange={(text) => {
        setTyped(text);
        if (!text) apply(text);
      }}
      onKeyDown={({ key }) => key === "Enter" && apply(typed)}
    />
  );
}

function SnapshotTable({ snapshots }: { snapshots: models.Snapshot[] }) {
  const [, navigate] = useLocation();
  const { key } = useSession();
  const canManage = useCan()("manage");
  const remove = useDeleteSnapshot();
  return (
    <Table
      label="Snapshots"
      rows={snapshots}
      rowKey={({ id }) => id}
      columns={[
        {
          header: "Name",
          cell: (snapshot) => (
            <RowLink href={`/snapshots/${snapshot.id}`}>
              {snapshot.name ?? <span className="mono">{snapshot.id}</span>}
            </RowLink>
          ),
        },
        {
          header: "Kind",
          width: "7.5rem",
          optional: true,
          cell: ({ kind }) => (
            <Badge tone={kind === "user" ? "info" : "neutral"}>{describeKind(kind).label}</Badge>
          ),
        },
        {
          header: "Taken of",
          optional: true,
          cell: ({ sandbox }) => (
            <Link className="mono" href={`/sandboxes/${sandbox}`}>
              {sandbox}
            </Link>
          ),
        },
        {
          header: "Labels",
          optional: true,
          cell: ({ labels }) => <Labels labels={labels} max={1} />,
        },
        {
          header: "Uploaded",
          width: "6.5rem",
          align: "end",
          optional: true,
          cell: ({ uploaded_bytes }) => formatBytes(uploaded_bytes),
        },
        {
          header: "Taken",
          width: "7rem",
          align: "end",
          cell: ({ created_at }) => <Time at={created_at} />,
        },
        {
          header: "Expires",
          width: "6rem",
          align: "end",
          optional: true,
          cell: ({ expires_at }) => <Time at={expires_at} />,
        },
        canManage &&
          menuColumn<models.Snapshot>(displayName, (snapshot) => [
            !key.sandbox && {
              label: "New sandbox from it",
              icon: Plus,
              onSelect: () => navigate(`/sandboxes?new=1&snapshot=${snapshot.id}`),
            },
            { label: "Delete", icon: Trash2, danger: true, onSelect: () => remove(snapshot) },
          ]),
      ]}
    />
  );
}
