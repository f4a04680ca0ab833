import type { models } from "@coppice/sdk";
import { useQuery, useQueryClient } from "@tanstack/react-query";
import { Copy, Trash2 } from "lucide-react";
import { useState } from "react";
import { Link, Redirect, useLocation } from "wouter";
import { useCan, useClient, useSession } from "../api";
import { FileBrowser } from "../files/FileBrowser";
import { displayName, formatBytes, formatNumber, plural } from "../format";
import {
  Button,
  ButtonLink,
  Card,
  CodeBlock,
  Facts,
  Id,
  Notice,
  Page,
  QueryView,
  Row,
  Tabs,
  Time,
  toast,
  useConfirm,
  useSearchParam,
} from "../ui";
import { CreateVolumeDialog } from "./CreateVolumeDialog";
import { Versions } from "./Versions";

export function VolumePage({ id, tab }: { id: string; tab: "files" | "versions" | "details" }) {
  const client = useClient();
  const { key } = useSession();
  const query = useQuery({
    queryKey: ["volume", id],
    queryFn: ({ signal }) => client.volumes.get(id, { signal }),
  });
  const volume = query.data;
  const base = `/volumes/${volume?.id}`;
  // A name can go to another volume while this page is open. An id cannot.
  if (volume && volume.id !== id)
    return <Redirect replace to={(tab === "files" ? base : `${base}/${tab}`) + location.search} />;
  const readOnly = !!key.volumes?.includes(`${id}:ro`);

  const tabs = volume && (
    <Tabs
      label="Volume"
      items={[
        { href: base, label: "Files" },
        !volume.bucket && { href: `${base}/versions`, label: "Versions" },
        { href: `${base}/details`, label: "Details" },
      ]}
    />
  );
  return (
    <Page
      title={volume ? displayName(volume) : id}
      crumbs={[{ label: "Volumes", href: "/volumes" }]}
      actions={volume && <Actions volume={volume} />}
      tabs={tabs}
    >
      <QueryView query={query}>
        {(volume) => {
          if (tab === "versions") return <Versions volume={volume} readOnly={readOnly} />;
          if (tab === "details") return <Details volume={volume} />;
          return <VolumeFiles volume={volume} readOnly={readOnly} />;
        }}
      </QueryView>
    </Page>
  );
}

function VolumeFiles({ volume, readOnly }: { volume: models.Volume; readOnly: boolean }) {
  const [version] = useSearchParam("version");
  if (!version) return <FileBrowser source={{ kind: "volume", id: volume.id, readOnly }} />;
  const back = (
    <ButtonLink size="sm" href={`/volumes/${volume.id}`}>
      Show the latest
    </ButtonLink>
  );
  return (
    <>
      <Notice actions={back}>
        This is the version <strong>{version}</strong>, which never changes.
      </Notice>
      <FileBrowser source={{ kind: "volume", id: `${volume.id}@${version}`, readOnly: true }} />
    </>
  );
}

function Actions({ volume }: { volume: models.Volume }) {
  const client = useClient();
  const can = useCan();
  const queries = useQueryClient();
  const confirm = useConfirm();
  const [, navigate] = useLocation();
  const [copying, setCopying] = useState(false);
  const name = displayName(volume);
  if (!can("manage", "tenant")) return null;

  const lost = volume.bucket
    ? "Sandboxes can no longer mount it. The objects in your bucket stay."
    : `Its files (${formatBytes(volume.size_bytes)}) and all its versions are lost for good.`;
  const mounts = volume.mounted_by?.length;
  const remove = () =>
    confirm({
      title: `Delete the volume ${name}?`,
      body: mounts
        ? `${lost} First delete the ${plural(mounts, "sandbox that mounts", "sandboxes that mount")} it.`
        : lost,
      submit: "Delete",
      async run() {
        await client.volumes.delete(volume.id);
        toast(`Deleted ${name}`);
        navigate("/volumes");
        queries.removeQueries({ queryKey: ["volume", volume.id] });
        await queries.invalidateQueries({ queryKey: ["volumes"] });
      },
    });
  return (
    <>
      {!volume.bucket && (
        <Button icon={Copy} onClick={() => setCopying(true)}>
          Make a copy
        </Button>
      )}
      <Button icon={Trash2} onClick={remove}>
        Delete
      </Button>
      {copying && <CreateVolumeDialog from={name} onClose={() => setCopying(false)} />}
    </>
  );
}

function Details({ volume }: { volume: models.Volume }) {
  const { bucket, copied_from, made_for, mounted_by = [] } = volume;
  const link = (section: string, id: string) => (
    <Link key={id} className="mono" href={`/${section}/${id}`}>
      {id}
    </Link>
  );
  return (
    <>
      <Card>
        <Facts
          items={[
            ["Id", <Id key="id" value={volume.id} />],
            bucket ? ["Bucket", bucket.url] : ["Size", formatBytes(volume.size_bytes)],
            !bucket && ["Entries", formatNumber(volume.entries)],
            bucket?.endpoint && ["Endpoint", bucket.endpoint],
            bucket?.region && ["Region", bucket.region],
            bucket?.secret && ["Secret", bucket.secret],
            ["Created", <Time key="created" at={volume.created_at} />],
            ["Changed", <Time key="changed" at={volume.modified_at} />],
            copied_from && ["Copied from", link("volumes", copied_from)],
            made_for && ["Made for the branch", link("sandboxes", made_for)],
            [
              "Mounted by",
              mounted_by.length > 0 ? (
                <Row key="by">{mounted_by.map((id) => link("sandboxes", id))}</Row>
              ) : (
                "No sandbox"
              ),
            ],
          ]}
        />
      </Card>
      <Card
        title="Mount it"
        description="A sandbox gets its mounts when it is created. Add :ro for a read-only one."
      >
        <CodeBlock
          code={`coppice create --volume ${displayName(volume)}:/data`}
          label="the command"
        />
      </Card>
    </>
  );
}
