import type { models } from "@coppice/sdk";
import { useQuery } from "@tanstack/react-query";
import {
  Download,
  FilePlus,
  FolderPlus,
  FolderSearch,
  FolderUp,
  RefreshCw,
  Upload,
} from "lucide-react";
import { type ChangeEvent, useRef, useState } from "react";
import { Link, useLocation } from "wouter";
import { escapeControls } from "../diff/escape";
import {
  Button,
  Card,
  IconButton,
  Menu,
  Notice,
  QueryView,
  Row,
  Stack,
  useSearchParams,
} from "../ui";
import { useStore } from "../ui/store";
import { type FileActions, PathDialog, useFileActions } from "./actions";
import { useDraft, useDraftPaths } from "./drafts";
import styles from "./Files.module.css";
import { FileView } from "./FileView";
import { FolderView } from "./FolderView";
import {
  type FileSource,
  type Files,
  hrefOf,
  isFolder,
  isRegular,
  locate,
  useFiles,
} from "./source";
import { download, transfers } from "./transfers";

/** The files of a sandbox, a snapshot or a volume. The URL's `path` says which one is open. */
export function FileBrowser({ source }: { source: FileSource }) {
  const [params] = useSearchParams();
  const files = useFiles({ ...source, readOnly: source.readOnly || params.has("exact") });
  const actions = useFileActions(files);
  // A sandbox and its snapshots start where its commands do.
  const at = {
    path: params.get("path") ?? (source.kind === "volume" ? "/" : "."),
    path_base64: params.get("exact"),
  };
  const stat = useQuery({
    queryKey: [...files.queryKey, "stat", at],
    queryFn: ({ signal }) => files.reader.stat(source.id, locate(source, at), { signal }),
  });
  const found = stat.data && { ...stat.data, path: normalize(stat.data.path) };
  const draft = useDraft(source, found?.path ?? at.path);
  const entry = found ?? (draft && { ...draft.entry, path: at.path });

  return (
    <Stack gap={12}>
      {entry?.may_be_behind && (
        <Notice tone="warning">
          The guest had not flushed this disk, so its last writes may be missing.
        </Notice>
      )}
      <Transfers />
      <OtherDrafts source={source} open={entry?.path} />
      <Card flush>
        <div className={styles.toolbar}>
          <Breadcrumbs path={entry?.path ?? at.path} />
          <Row gap={4}>
            <GoToPath initial={entry?.path ?? "/"} />
            <IconButton
              icon={RefreshCw}
              label="Refresh"
              busy={stat.isRefetching}
              onClick={actions.refresh}
            />
            {entry && <EntryButtons files={files} entry={entry} actions={actions} />}
          </Row>
        </div>
        <QueryView query={{ ...stat, data: entry, error: draft ? null : stat.error }}>
          {(entry) =>
            isFolder(entry) ? (
              <FolderView files={files} folder={entry} actions={actions} />
            ) : (
              <FileView key={`${source.id} ${entry.path}`} files={files} entry={entry} />
            )
          }
        </QueryView>
      </Card>
      {actions.dialog}
    </Stack>
  );
}

/** Drops the parts of a path that say nothing, as in `/root/.` or `/tmp/`. */
function normalize(path: string): string {
  return `/${path
    .split("/")
    .filter((part) => part && part !== ".")
    .join("/")}`;
}

function Breadcrumbs({ path }: { path: string }) {
  const names = path.startsWith("/") ? path.split("/").filter(Boolean) : [];
  const crumbs = names.map((name, index) => ({
    name,
    path: `/${names.slice(0, index + 1).join("/")}`,
  }));
  return (
    <nav aria-label="Path" className={styles.path}>
      <Link href={hrefOf({ path: "/" })} aria-label="The root folder">
        /
      </Link>
      {crumbs.map((crumb, index) =>
        index === crumbs.length - 1 ? (
          <strong key={crumb.path}>{escapeControls(crumb.name)}</strong>
        ) : (
          <Link key={crumb.path} href={hrefOf(crumb)}>
            {escapeControls(crumb.name)}/
          </Link>
        ),
      )}
    </nav>
  );
}

function GoToPath({ initial }: { initial: string }) {
  const [, navigate] = useLocation();
  const [open, setOpen] = useState(false);
  return (
    <>
      <IconButton icon={FolderSearch} label="Go to a path" onClick={() => setOpen(true)} />
      {open && (
        <PathDialog
          title="Go to a path"
          submit="Go"
          label="Path"
          initial={initial}
          onSubmit={(path) => navigate(hrefOf({ path }))}
          onClose={() => setOpen(false)}
        />
      )}
    </>
  );
}

function EntryButtons({
  files,
  entry,
  actions,
}: {
  files: Files;
  entry: models.Entry;
  actions: FileActions;
}) {
  const filePicker = useRef<HTMLInputElement>(null);
  const folderPicker = useRef<HTMLInputElement>(null);
  const canAdd = !!files.writer && isFolder(entry);

  function onPicked({ target }: ChangeEvent<HTMLInputElement>) {
    const chosen = Array.from(target.files ?? [], (file) => ({
      path: file.webkitRelativePath || file.name,
      file,
    }));
    target.value = "";
    actions.uploadTo(entry.path, chosen);
  }

  return (
    <>
      {isRegular(entry) && (
        <Button icon={Download} onClick={() => download(files, entry)}>
          Download
        </Button>
      )}
      {canAdd && (
        <>
          <IconButton
            icon={FilePlus}
            label="New file"
            onClick={() => actions.create("file", entry.path)}
          />
          <IconButton
            icon={FolderPlus}
            label="New folder"
            onClick={() => actions.create("folder", entry.path)}
          />
          <Button icon={Upload} onClick={() => filePicker.current?.click()}>
            Upload
          </Button>
          <input ref={filePicker} type="file" hidden multiple onChange={onPicked} />
          <input
            ref={folderPicker}
            type="file"
            hidden
            {...{ webkitdirectory: "" }}
            onChange={onPicked}
          />
        </>
      )}
      <Menu
        label={`Actions for this ${isFolder(entry) ? "folder" : "file"}`}
        items={[
          canAdd && {
            label: "Upload a folder",
            icon: FolderUp,
            onSelect: () => folderPicker.current?.click(),
          },
          ...actions.menuOf(entry, true),
        ]}
      />
    </>
  );
}

/** Links to the edited files, since one that has been removed is in no folder. */
function OtherDrafts({ source, open }: { source: FileSource; open: string | undefined }) {
  const paths = useDraftPaths(source).filter((path) => path !== open);
  if (paths.length === 0) return null;
  return (
    <Notice tone="warning" title="These files have edits that are not saved">
      {paths.map((path) => (
        <p key={path}>
          <Link href={hrefOf({ path })}>{escapeControls(path)}</Link>
        </p>
      ))}
    </Notice>
  );
}

function Transfers() {
  return useStore(transfers).map(({ id, status, cancel }) => (
    <Notice
      key={id}
      actions={
        <Button size="sm" onClick={cancel}>
          Cancel
        </Button>
      }
    >
      {status}
    </Notice>
  ));
}
