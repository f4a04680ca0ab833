import type { models } from "@coppice/sdk";
import { Download, Pencil, Trash2 } from "lucide-react";
import { type ReactNode, useState } from "react";
import { useLocation } from "wouter";
import { useAction, useInvalidate } from "../api";
import { escapeControls } from "../diff/escape";
import { Field, FormDialog, type MenuItem, useConfirm } from "../ui";
import { moveDrafts } from "./drafts";
import { type Files, hrefOf, isFolder, isRegular, join, parentOf } from "./source";
import { download, exists, type LocalFile, upload } from "./transfers";

export interface FileActions {
  /** The dialog that an action has opened, which the browser renders. */
  dialog: ReactNode;
  /** What can be done to an entry. If it `isOpen`, the browser follows it when it moves or goes. */
  menuOf(entry: models.Entry, isOpen?: boolean): (MenuItem | false)[];
  create(kind: "file" | "folder", folder: string): void;
  uploadTo(folder: string, chosen: readonly LocalFile[] | Promise<LocalFile[]>): void;
  refresh(): Promise<void>;
}

const MAX_NAMES_SHOWN = 5;
const LOSSES: Record<string, string> = {
  folder: "and all that it holds are lost.",
  symlink: "is removed. What it links to stays.",
};

export function useFileActions(files: Files): FileActions {
  const { source, writer } = files;
  const options = { generation: source.generation };
  const confirm = useConfirm();
  const [, navigate] = useLocation();
  const [prompt, setPrompt] = useState<Omit<PathDialogProps, "onClose">>();
  const refresh = useInvalidate(source.kind, source.id);
  const resolve = (folder: string, typed: string) =>
    typed.startsWith("/") ? typed : join(folder, typed);

  function create(kind: "file" | "folder", folder: string) {
    setPrompt({
      title: `New ${kind}`,
      submit: "Create",
      label: "Name",
      initial: "",
      async onSubmit(name) {
        const path = resolve(folder, name);
        if (await exists(files, path)) throw new Error(`${path} already exists.`);
        if (kind === "folder") await writer?.mkdir(source.id, path, options);
        else await writer?.write(source.id, path, "", options);
        navigate(hrefOf({ path }));
        void refresh();
      },
    });
  }

  function move(entry: models.Entry, isOpen: boolean) {
    setPrompt({
      title: "Rename or move",
      submit: "Move",
      label: "New path",
      initial: entry.path,
      async onSubmit(typed) {
        const path = resolve(parentOf(entry.path), typed);
        await writer?.move(source.id, entry.path, path, options);
        moveDrafts(source, entry.path, path);
        if (isOpen) navigate(hrefOf({ path }), { replace: true });
        void refresh();
      },
    });
  }

  function remove(entry: models.Entry, isOpen: boolean) {
    confirm({
      title: `Delete this ${entry.kind === "other" ? "file" : entry.kind}?`,
      body: (
        <p>
          <code>{escapeControls(entry.path)}</code> {LOSSES[entry.kind] ?? "is lost."}
          {source.kind === "volume" && " Every sandbox that mounts this volume sees that."}
        </p>
      ),
      submit: "Delete",
      async run() {
        await writer?.remove(source.id, entry.path, options);
        moveDrafts(source, entry.path, null);
        if (isOpen) navigate(hrefOf({ path: parentOf(entry.path) }), { replace: true });
        void refresh();
      },
    });
  }

  const uploading = useAction(async ([folder, pending]: Parameters<FileActions["uploadTo"]>) => {
    const chosen = await pending;
    if (chosen.length === 0) return;
    const start = () => void upload(files, folder, chosen).then(refresh);
    const taken = [];
    for (const name of new Set(chosen.map(({ path }) => path.replace(/\/.*/s, "")))) {
      if (await exists(files, join(folder, name))) taken.push(name);
    }
    if (taken.length === 0) return start();
    const more =
      taken.length > MAX_NAMES_SHOWN ? ` and ${taken.length - MAX_NAMES_SHOWN} more` : "";
    confirm({
      title: "Replace what is here?",
      body: `This folder already has ${taken.slice(0, MAX_NAMES_SHOWN).join(", ")}${more}. A file that has the same path as one of yours is replaced, and its content is lost.`,
      submit: "Replace",
      run: start,
    });
  });

  return {
    dialog: prompt && <PathDialog {...prompt} onClose={() => setPrompt(undefined)} />,
    menuOf(entry, isOpen = false) {
      // U+FFFD may stand for other bytes, and the path would then name a different file.
      const changeable = !!writer && entry.path !== "/" && !entry.path.includes("\ufffd");
      return [
        (isFolder(entry) || isRegular(entry)) && {
          label: isFolder(entry) ? "Download as a tar" : "Download",
          icon: Download,
          onSelect: () => download(files, entry),
        },
        changeable && {
          label: "Rename or move",
          icon: Pencil,
          onSelect: () => move(entry, isOpen),
        },
        changeable && {
          label: "Delete",
          icon: Trash2,
          danger: true,
          onSelect: () => remove(entry, isOpen),
        },
      ];
    },
    create,
    uploadTo: (...target) => uploading.mutate(target),
    refresh,
  };
}

interface PathDialogProps {
  title: string;
  submit: string;
  label: string;
  initial: string;
  onSubmit: (path: string) => unknown;
  onClose: () => void;
}

export function PathDialog({ label, initial, onSubmit, ...dialog }: PathDialogProps) {
  const [path, setPath] = useState(initial);
  return (
    <FormDialog {...dialog} onSubmit={() => onSubmit(path)}>
      <Field label={label}>
        <input
          className="mono"
          required
          autoCapitalize="off"
          value={path}
          onChange={({ target }) => setPath(target.value)}
        />
      </Field>
    </FormDialog>
  );
}
