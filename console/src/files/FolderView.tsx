import type { models } from "@coppice/sdk";
import { File, FileSymlink, Folder, FolderOpen, FolderSymlink } from "lucide-react";
import { type DragEvent, useMemo, useState } from "react";
import { usePages } from "../api";
import { escapeControls } from "../diff/escape";
import { formatBytes } from "../format";
import { Empty, LoadMore, Muted, menuColumn, QueryView, RowLink, Table, Time } from "../ui";
import type { FileActions } from "./actions";
import styles from "./Files.module.css";
import { type Files, hrefOf, isFolder, locate } from "./source";
import { droppedFiles } from "./transfers";

const PAGE_SIZE = 1000;

export function FolderView({
  files,
  folder,
  actions,
}: {
  files: Files;
  folder: models.Entry;
  actions: FileActions;
}) {
  const { reader, source, writer } = files;
  const entries = usePages(
    [...files.queryKey, "list", folder.path, folder.path_base64],
    (cursor, signal) =>
      reader.list(source.id, locate(source, folder), { pageSize: PAGE_SIZE, signal }).page(cursor),
  );
  // Folders come first only in a list of one page, since rows would otherwise jump as more load.
  const { data = [], hasNextPage } = entries;
  const rows = useMemo(
    () =>
      hasNextPage || data.length > PAGE_SIZE
        ? data
        : data.toSorted((a, b) => Number(isFolder(b)) - Number(isFolder(a))),
    [data, hasNextPage],
  );

  const [dragging, setDragging] = useState(false);
  const dropZone = writer && {
    onDragOver(event: DragEvent) {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      setDragging(true);
    },
    onDragLeave: () => setDragging(false),
    onDrop(event: DragEvent) {
      event.preventDefault();
      setDragging(false);
      actions.uploadTo(folder.path, droppedFiles(event.dataTransfer));
    },
  };

  const empty = (
    <Empty icon={FolderOpen} title="This folder is empty">
      {writer && "Drop files or folders here to upload them."}
    </Empty>
  );
  return (
    <div className={styles.folder} data-dragging={dragging || undefined} {...dropZone}>
      <QueryView query={entries} empty={empty}>
        {() => (
          <Table
            label="Files"
            rows={rows}
            rowKey={(entry, index) => `${index} ${entry.path}`}
            columns={[
              { header: "Name", cell: (entry) => <Name entry={entry} /> },
              {
                header: "Size",
                width: "6rem",
                align: "end",
                cell: (entry) => entry.kind === "file" && formatBytes(entry.size_bytes),
              },
              {
                header: "Changed",
                width: "8rem",
                align: "end",
                optional: true,
                cell: (entry) => <Time at={entry.modified_at} />,
              },
              {
                header: "Owner",
                width: "7rem",
                align: "end",
                optional: true,
                cell: (entry) => escapeControls(entry.owner),
              },
              {
                header: "Mode",
                width: "4.5rem",
                align: "end",
                optional: true,
                cell: (entry) => <code>{entry.mode}</code>,
              },
              menuColumn<models.Entry>(({ name }) => escapeControls(name), actions.menuOf),
            ]}
          />
        )}
      </QueryView>
      <LoadMore query={entries} />
    </div>
  );
}

function Name({ entry }: { entry: models.Entry }) {
  const [plain, linked] = isFolder(entry) ? [Folder, FolderSymlink] : [File, FileSymlink];
  const Icon = entry.kind === "symlink" ? linked : plain;
  return (
    <span className={styles.name} data-folder={isFolder(entry) || undefined}>
      <Icon size={16} />
      <span className="truncate">
        <RowLink href={hrefOf(entry)}>{escapeControls(entry.name)}</RowLink>
        {entry.target && <Muted> → {escapeControls(entry.target)}</Muted>}
      </span>
    </span>
  );
}
