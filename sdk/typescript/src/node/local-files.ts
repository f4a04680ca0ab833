import { createReadStream } from "node:fs";
import { chmod, mkdir, rename, rm, stat, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import type { Chunks } from "../http/bytes.ts";
import type { LocalContent } from "../platform.ts";
import { packTar } from "./tar-pack.ts";

export async function readLocal(path: string): Promise<LocalContent> {
  const stats = await stat(path);
  const isDirectory = stats.isDirectory();
  // A pipe would have nothing left for a second attempt, which would then upload an empty file.
  if (!isDirectory && !stats.isFile()) {
    throw new TypeError(`${path} is neither a file nor a directory; pass a stream to \`write\``);
  }
  const open = () => (isDirectory ? packTar(path) : streamFile(path));
  return { isDirectory, mode: stats.mode & 0o777, open };
}

/** It opens the file only when it is first read, so an attempt that fails early leaks nothing. */
export async function* streamFile(path: string): Chunks {
  yield* createReadStream(path);
}

/** Replaces the file only once all of it has arrived. */
export async function saveFile(path: string, content: Chunks, mode = 0o666): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  const partial = join(dirname(path), `.coppice-${crypto.randomUUID()}`);
  try {
    await writeFile(partial, content, { flag: "wx", mode: mode & 0o777 });
    // A private file stays private.
    const replaced = await stat(path).catch(() => undefined);
    if (replaced?.isFile()) await chmod(partial, replaced.mode & 0o777);
    await rename(partial, path);
  } finally {
    await rm(partial, { force: true });
  }
}
