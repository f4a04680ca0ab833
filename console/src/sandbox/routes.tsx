import type { models } from "@coppice/sdk";
import { Camera, Share2 } from "lucide-react";
import { type ComponentType, lazy, Suspense, useState } from "react";
import { Redirect, useRoute } from "wouter";
import { useCan, useSandbox, useSession } from "../api";
import { displayName } from "../format";
import { SandboxActions } from "../sandboxes/SandboxActions";
import { SnapshotDialog } from "../snapshots/SnapshotDialog";
import {
  Button,
  IconButton,
  Loading,
  NotFound,
  Page,
  QueryView,
  StateBadge,
  Tabs,
  useSearchParam,
} from "../ui";
import { StateNotice } from "./StateNotice";
import { ShareDialog } from "./share/ShareDialog";

interface SandboxTab {
  /** The segment of the URL after the sandbox's id. */
  path: string;
  label: string;
  View: ComponentType<{ sandbox: models.Sandbox }>;
  /** Whether it is exactly as high as the window, and scrolls inside. */
  fill?: boolean;
  needs?: "use";
}

const TABS: SandboxTab[] = [
  { path: "", label: "Overview", View: lazy(() => import("./overview/OverviewTab")) },
  {
    path: "timeline",
    label: "Timeline",
    fill: true,
    View: lazy(() => import("../timeline/TimelineTab")),
  },
  {
    path: "lineage",
    label: "Lineage",
    fill: true,
    View: lazy(() => import("../timeline/LineageTab")),
  },
  { path: "changes", label: "Changes", fill: true, View: lazy(() => import("../diff/ChangesTab")) },
  {
    path: "commands",
    label: "Commands",
    fill: true,
    View: lazy(() => import("./commands/CommandsTab")),
  },
  {
    path: "terminal",
    label: "Terminal",
    fill: true,
    View: lazy(() => import("./terminal/TerminalTab")),
  },
  { path: "files", label: "Files", View: lazy(() => import("./FilesTab")) },
  {
    path: "ports",
    label: "Ports",
    fill: true,
    needs: "use",
    View: lazy(() => import("./ports/PortsTab")),
  },
  { path: "network", label: "Network", View: lazy(() => import("./network/NetworkTab")) },
  { path: "settings", label: "Settings", View: lazy(() => import("./settings/SettingsTab")) },
];

export default function SandboxRoutes() {
  const [, params] = useRoute<{ id: string; tab?: string; item?: string }>(
    "/sandboxes/:id/:tab?/:item?",
  );
  const can = useCan();
  const tabs = TABS.filter(({ needs }) => !needs || can(needs));
  const tab = tabs.find(({ path }) => path === (params?.tab ?? ""));
  if (!params || !tab) return <NotFound />;
  const rest = [params.tab, params.item].filter(Boolean);
  return <SandboxPage key={params.id} idOrName={params.id} rest={rest} tabs={tabs} tab={tab} />;
}

function SandboxPage({
  idOrName,
  rest,
  tabs,
  tab,
}: {
  idOrName: string;
  /** The URL's segments after the sandbox. */
  rest: readonly (string | undefined)[];
  tabs: readonly SandboxTab[];
  tab: SandboxTab;
}) {
  const { key } = useSession();
  const query = useSandbox(idOrName);
  const sandbox = query.data;
  const base = `/sandboxes/${sandbox?.id}`;
  // A name can be changed, or given to another sandbox, while this page is open. An id cannot.
  if (sandbox && sandbox.id !== idOrName) {
    return <Redirect replace to={[base, ...rest].join("/") + location.search} />;
  }

  const links = tabs.map(({ path, label }) => ({
    href: path ? `${base}/${path}` : base,
    label,
    active: path === tab.path,
  }));
  return (
    <Page
      title={sandbox ? displayName(sandbox) : idOrName}
      crumbs={key.sandbox ? [] : [{ label: "Sandboxes", href: "/sandboxes" }]}
      badge={sandbox && <StateBadge state={sandbox.state} />}
      actions={sandbox && <Actions sandbox={sandbox} />}
      tabs={sandbox && <Tabs label="Sandbox" items={links} />}
      fill={tab.fill}
    >
      <QueryView query={query}>
        {(sandbox) => (
          <>
            <StateNotice sandbox={sandbox} brief={tab.path !== ""} />
            <Suspense key={tab.path} fallback={<Loading />}>
              <tab.View sandbox={sandbox} />
            </Suspense>
          </>
        )}
      </QueryView>
    </Page>
  );
}

function Actions({ sandbox }: { sandbox: models.Sandbox }) {
  const { key } = useSession();
  const can = useCan();
  const [sharing, setSharing] = useSearchParam("share");
  const [snapshotting, setSnapshotting] = useState(false);
  const shareable = !key.share && sandbox.state !== "deleted";
  return (
    <>
      {can("manage") && ["running", "paused", "suspended"].includes(sandbox.state) && (
        <IconButton
          variant={undefined}
          icon={Camera}
          label="Take a snapshot"
          onClick={() => setSnapshotting(true)}
        />
      )}
      {shareable && (
        <Button compact icon={Share2} onClick={() => setSharing("1", { replace: true })}>
          Share
        </Button>
      )}
      <SandboxActions sandbox={sandbox} />
      {shareable && sharing && (
        <ShareDialog sandbox={sandbox} onClose={() => setSharing(null, { replace: true })} />
      )}
      {snapshotting && <SnapshotDialog sandbox={sandbox} onClose={() => setSnapshotting(false)} />}
    </>
  );
}
