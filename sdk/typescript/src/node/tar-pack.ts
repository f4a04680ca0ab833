import { createReadStream } from "node:fs";
import { lstat, readdir, readlink } from "node:fs/promises";
import type { Chunks } from "../http/bytes.ts";
import {
  BLOCK_BYTES,
  EntryType,
  encodeHeader,
  padding,
  rawBytes,
  toRawName,
} from "./tar-header.ts";

/** Its paths are relative to the directory that is packed. */
export interface PathFilter {
  excludes(path: string): boolean;
  /** Whether something inside an excluded directory may still be wanted. */
  mayIncludeInside(directory: string): boolean;
}

/** Streams a directory's contents as a tar. Symlinks stay links, and devices and the like are left out. */
export async function* packTar(directory: string, filter?: PathFilter): Chunks {
  yield* packEntries(toRawName(directory), "", filter);
  yield Buffer.alloc(2 * BLOCK_BYTES);
}

async function* packEntries(root: string, prefix: string, filter: PathFilter | undefined): Chunks {
  const children = await readdir(rawBytes(`${root}/${prefix}`), "latin1");
  for (const child of children.sort()) {
    const name = prefix + child;
    const path = rawBytes(`${root}/${name}`);
    const relativePath = rawBytes(name).toString();
    const isExcluded = filter?.excludes(relativePath);
    if (isExcluded && !filter?.mayIncludeInside(relativePath)) continue;

    const stats = await lstat(path);
    const mtime = Math.max(0, Math.floor(stats.mtimeMs / 1000));
    const header = { name, mode: stats.mode & 0o7777, mtime, size: 0, link: "" };
    if (stats.isDirectory()) {
      if (!isExcluded) yield encodeHeader({ ...header, type: EntryType.directory });
      yield* packEntries(root, `${name}/`, filter);
    } else if (!isExcluded && stats.isSymbolicLink()) {
      yield encodeHeader({
        ...header,
        type: EntryType.symlink,
        link: await readlink(path, "latin1"),
      });
    } else if (!isExcluded && stats.isFile()) {
      yield encodeHeader({ ...header, type: EntryType.file, size: stats.size });
      if (stats.size > 0) yield* packContent(path, stats.size);
    }
  }
}

/** Yields exactly the size that the header has promised, even if the file is changing. */
async function* packContent(path: Buffer, size: number): Chunks {
  const content = createReadStream(path, { end: size - 1 });
  yield* content;
  if (content.bytesRead < size) throw new Error(`${path} shrank while it was being read`);
  if (padding(size) > 0) yield Buffer.alloc(padding(size));
}
