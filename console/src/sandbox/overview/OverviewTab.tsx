import type { models } from "@coppice/sdk";
import { Link } from "wouter";
import { useCan, useSession } from "../../api";
import { formatMib, plural } from "../../format";
import { Card, Facts, Id, Labels, Stack, Time } from "../../ui";
import { Activity } from "./Activity";
import { Metrics } from "./Metrics";
import styles from "./Overview.module.css";

export default function OverviewTab({ sandbox }: { sandbox: models.Sandbox }) {
  const hasHistory = sandbox.state !== "deleted" || !!sandbox.history_until;
  return (
    <div className={styles.overview}>
      {hasHistory && <Metrics sandbox={sandbox} />}
      <Stack>
        <Details sandbox={sandbox} />
        <Activity sandbox={sandbox} />
      </Stack>
    </div>
  );
}

function Details({ sandbox }: { sandbox: models.Sandbox }) {
  const { key } = useSession();
  const can = useCan();
  const { labels, volumes = [], worker, expires_at, retained_until } = sandbox;
  const mounts = volumes.map(({ volume, name, version, path, read_only }) => {
    const title = (name ?? volume) + (version ? `@${version}` : "");
    return (
      <div key={path}>
        {key.volumes?.length === 0 ? title : <Link href={`/volumes/${volume}`}>{title}</Link>} at{" "}
        <code>{path}</code>
        {read_only && ", read-only"}
      </div>
    );
  });

  return (
    <Card title="Details">
      <Facts
        items={[
          ["Id", <Id key="id" value={sandbox.id} />],
          ["Template", sandbox.template],
          ["Size", `${plural(sandbox.vcpus, "vCPU")}, ${formatMib(sandbox.memory_mib)} memory`],
          ["Disk", formatMib(sandbox.disk_mib)],
          worker && [
            "Worker",
            can("admin") ? (
              <Link key="worker" href={`/cluster/workers/${worker}`}>
                {worker}
              </Link>
            ) : (
              worker
            ),
          ],
          ["Created", <Time key="created" at={sandbox.created_at} />],
          expires_at && [
            sandbox.on_ttl === "suspend" ? "Auto-suspend" : "Auto-delete",
            <Time key="ttl" at={expires_at} />,
          ],
          retained_until && ["Auto-delete", <Time key="retained" at={retained_until} />],
          sandbox.idle_since && ["Last used", <Time key="idle" at={sandbox.idle_since} />],
          sandbox.last_checkpoint_at && [
            "Last saved",
            <Time key="saved" at={sandbox.last_checkpoint_at} />,
          ],
          Object.keys(labels).length > 0 && ["Labels", <Labels key="labels" labels={labels} />],
          mounts.length > 0 && ["Volumes", mounts],
        ]}
      />
    </Card>
  );
}
