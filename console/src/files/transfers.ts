/** Uploads and downloads. They go on when the user opens another page, until they are cancelled. */

import type { models } from "@coppice/sdk";
import { errorCode, errorMessage } from "../api";
import { escapeControls } from "../diff/escape";
import { formatBytes, plural } from "../format";
import { toast } from "../ui";
import { Store } from "../ui/store";
import { saveBlob } from "./save";
import { type Files, isFolder, join, locate } from "./source";

export interface Transfer {
  id: number;
  status: string;
  cancel: () => void;
}

/** A file from the user's machine, with its path below the folder that it goes to. */
export interface LocalFile {
  path: string;
  file: File;
}

export const transfers = new Store<readonly Transfer[]>([]);
let nextId = 0;

addEventListener("beforeunload", (event) => {
  if (transfers.get().length > 0) event.preventDefault();
});

async function track(
  run: (signal: AbortSignal, report: (status: string) => void) => Promise<void>,
): Promise<void> {
  const id = nextId++;
  const controller = new AbortController();
  transfers.set([
    ...transfers.get(),
    { id, status: "Starting…", cancel: () => controller.abort() },
  ]);
  try {
    await run(controller.signal, (status) =>
      transfers.set(transfers.get().map((it) => (it.id === id ? { ...it, status } : it))),
    );
  } catch (error) {
    if (!controller.signal.aborted) toast(errorMessage(error), "danger");
  } finally {
    transfers.set(transfers.get().filter((it) => it.id !== id));
  }
}

const REPORT_EVERY_BYTES = 1 << 20;

/** Saves a file, or a folder as a tar. The browser gets it only once it is whole. */
export function download({ reader, source }: Files, entry: models.Entry): Promise<void> {
  const name = isFolder(entry) ? `${entry.name.replace("/", "") || "files"}.tar` : entry.name;
  return track(async (signal, report) => {
    report(`Downloading ${escapeControls(name)}`);
    const body = await reader[isFolder(entry) ? "readArchive" : "read"](
      source.id,
      locate(source, entry),
      { signal },
    );
    let [received, reported] = [0, 0];
    const counter = new TransformStream<Uint8Array, Uint8Array>({
      transform(chunk, output) {
        output.enqueue(chunk);
        received += chunk.length;
        if (received - reported < REPORT_EVERY_BYTES) return;
        reported = received;
        report(`Downloading ${escapeControls(name)}: ${formatBytes(received)} so far`);
      },
    });
    // The browser keeps a large blob on its disk, and not in the page's memory.
    saveBlob(await new Response(body.stream().pipeThrough(counter)).blob(), name);
  });
}

export function upload(
  { writer, source }: Files,
  folder: string,
  chosen: readonly LocalFile[],
): Promise<void> {
  return track(async (signal, report) => {
    for (const [index, { path, file }] of chosen.entries()) {
      const place = chosen.length > 1 ? `, ${index + 1} of ${chosen.length}` : "";
      report(`Uploading ${path} (${formatBytes(file.size)})${place}`);
      try {
        await writer?.write(source.id, join(folder, path), file, {
          signal,
          generation: source.generation,
        });
      } catch (error) {
        const done = index > 0 ? `, after ${plural(index, "file")}` : "";
        throw new Error(`The upload stopped at ${path}${done}: ${errorMessage(error)}`);
      }
    }
    toast(`Uploaded ${plural(chosen.length, "file")}`);
  });
}

export async function exists({ reader, source }: Files, path: string): Promise<boolean> {
  try {
    await reader.stat(source.id, path);
    return true;
  } catch (error) {
    if (errorCode(error) === "not_found") return false;
    throw error;
  }
}

/** The files of a drop, with all those in its folders. Call it before the drop's handler returns. */
export async function droppedFiles({ items }: DataTransfer): Promise<LocalFile[]> {
  const found: LocalFile[] = [];
  const queue: FileSystemEntry[] = [];
  for (const item of Array.from(items)) {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    if (entry?.isDirectory) queue.push(entry);
    else if (file) found.push({ path: file.name, file });
  }
  for (const entry of queue) {
    if (entry.isFile) {
      const file = await new Promise<File>((resolve, reject) =>
        (entry as FileSystemFileEntry).file(resolve, reject),
      );
      found.push({ path: entry.fullPath.slice(1), file });
      continue;
    }
    const folder = (entry as FileSystemDirectoryEntry).createReader();
    const nextBatch = () =>
      new Promise<FileSystemEntry[]>((resolve, reject) => folder.readEntries(resolve, reject));
    for (let batch = await nextBatch(); batch.length > 0; batch = await nextBatch())
      queue.push(...batch);
  }
  return found;
}
