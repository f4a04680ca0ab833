import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import { ExternalLink, Globe, Link2Off, Lock, RotateCw, Unplug, Waypoints } from "lucide-react";
import { useState } from "react";
import { useAction, useCan, useClient, useInvalidate } from "../../api";
import {
  Button,
  CopyButton,
  Empty,
  IconButton,
  Menu,
  QueryView,
  Row,
  useConfirm,
  useSearchParam,
} from "../../ui";
import { Pane } from "../Pane";
import styles from "./Ports.module.css";

/** The page keeps its own origin, which is not the console's. It cannot navigate the console away. */
const FRAME_PERMISSIONS = "allow-scripts allow-same-origin allow-forms";

export function isPublic(sandbox: models.Sandbox, port: number): boolean {
  return !!sandbox.all_ports_public || !!sandbox.public_ports?.includes(port);
}

/** The URL of `path` on a port. Whatever the path holds, the token goes only to the port's origin. */
function pageUrl(portUrl: string, path: string, withToken: boolean): string {
  const { origin, searchParams } = new URL(portUrl);
  const url = new URL(`${origin}/${path.replace(/^\/+/, "")}`);
  if (withToken) url.search = [url.search.slice(1), searchParams].filter(Boolean).join("&");
  return url.href;
}

export function Preview({
  sandbox,
  port,
  listening,
  onReload,
}: {
  sandbox: models.Sandbox;
  port: number;
  /** Undefined while that is not known. */
  listening: boolean | undefined;
  onReload: () => unknown;
}) {
  const client = useClient();
  const [path, setPath] = useSearchParam("path");
  const [typed, setTyped] = useState<string>();
  const access = useQuery({
    // A new token reloads the frame. So only the user asks for one.
    queryKey: ["sandbox", sandbox.id, "port url", port, sandbox.generation],
    async queryFn({ signal }) {
      const { url } = await client.sandboxes.portUrl(sandbox.id, port, { signal });
      if (new URL(url).origin === location.origin)
        throw new Error("The gateway's port domain must differ from the console's.");
      return url;
    },
    staleTime: "static",
    gcTime: 0,
  });
  const reload = () => Promise.all([access.refetch(), onReload()]);
  const link = access.data && pageUrl(access.data, path ?? "", !isPublic(sandbox, port));

  const bar = (
    <form
      className={styles.address}
      onSubmit={(event) => {
        event.preventDefault();
        if (typed === undefined) void reload();
        else setPath(typed);
        setTyped(undefined);
      }}
    >
      <IconButton icon={RotateCw} label="Reload the preview" onClick={reload} />
      <input
        className="mono"
        aria-label="Path"
        autoCapitalize="off"
        spellCheck={false}
        value={typed ?? path ?? "/"}
        onChange={({ target }) => setTyped(target.value)}
      />
      <Row gap={0}>
        {link && (
          <CopyButton
            text={link}
            label={isPublic(sandbox, port) ? "Copy the link" : "Copy a link that works for an hour"}
          />
        )}
        {link && (
          <IconButton
            icon={ExternalLink}
            label="Open in a new tab"
            onClick={() => open(link, "_blank", "noopener,noreferrer")}
          />
        )}
        <PortMenu sandbox={sandbox} port={port} onChange={reload} />
      </Row>
    </form>
  );

  return (
    <Pane label="Preview" bar={bar}>
      {listening === false ? (
        <Empty
          icon={Unplug}
          title={`Nothing listens on port ${port}`}
          action={<Button onClick={reload}>Look again</Button>}
        >
          Start its server, and look again.
        </Empty>
      ) : (
        <QueryView query={access}>
          {(url) => (
            // A new frame, unlike a new `src`, adds no entry with the token to the tab's history.
            <iframe
              key={`${access.dataUpdatedAt} ${path}`}
              className={styles.frame}
              title={`Port ${port} of the sandbox`}
              src={pageUrl(url, path ?? "", true)}
              sandbox={FRAME_PERMISSIONS}
              referrerPolicy="no-referrer"
            />
          )}
        </QueryView>
      )}
    </Pane>
  );
}

function PortMenu({
  sandbox,
  port,
  onChange,
}: {
  sandbox: models.Sandbox;
  port: number;
  onChange: () => unknown;
}) {
  const client = useClient();
  const can = useCan();
  const reread = useInvalidate("sandbox", sandbox.id);
  const confirm = useConfirm();

  async function update(patch: models.UpdateSandbox) {
    await client.sandboxes.update(sandbox.id, patch);
    await reread();
  }
  async function setPublic(wanted: boolean) {
    const { public_ports = [] } = await client.sandboxes.get(sandbox.id);
    await update({
      public_ports: [...public_ports.filter((it) => it !== port), ...(wanted ? [port] : [])],
    });
  }
  const rewriteHost = useAction(() => update({ rewrite_host: !sandbox.rewrite_host }), {
    onSuccess: onChange,
  });

  const makePublic = () =>
    confirm({
      title: `Make port ${port} public?`,
      body: "Anyone who knows its address can then reach the server on it, with no token.",
      submit: "Make it public",
      run: () => setPublic(true),
    });
  const makePrivate = () =>
    confirm({
      title: `Make port ${port} private?`,
      body: `Visitors who have no token lose access${sandbox.all_ports_public ? ", to this port and to all the sandbox's others" : ""}.`,
      submit: "Make it private",
      run: () => setPublic(false),
    });
  const revoke = () =>
    confirm({
      title: "Revoke all tokens?",
      body: "Every port link and token of this sandbox stops working, E2B's too, and the connections that use them are closed.",
      submit: "Revoke",
      run: () => client.sandboxes.revokeTokens(sandbox.id).then(onChange),
    });

  if (!can("manage")) return null;
  return (
    <Menu
      label="Settings of this port"
      items={[
        isPublic(sandbox, port)
          ? { label: "Make it private", icon: Lock, onSelect: makePrivate }
          : { label: "Make it public", icon: Globe, onSelect: makePublic },
        {
          label: sandbox.rewrite_host
            ? "Send the real host name"
            : "Send localhost as the host, for dev servers",
          icon: Waypoints,
          onSelect: () => rewriteHost.mutate(),
        },
        { label: "Revoke all tokens", icon: Link2Off, danger: true, onSelect: revoke },
      ]}
    />
  );
}
