/**
 * Unpacks a tar that a hostile guest wrote.
 *
 * Nothing is written outside the target, because no symlink is ever followed: each step of a path must
 * be a real directory, a directory is never replaced, and a file is always created anew.
 */

import { chmod, link, lstat, mkdir, rename, rm, symlink, writeFile } from "node:fs/promises";
import { ProtocolError } from "../errors.ts";
import { type Chunks, quote } from "../http/bytes.ts";
import { ByteReader } from "./byte-reader.ts";
import {
  BLOCK_BYTES,
  decodeHeader,
  EntryType,
  type Header,
  padding,
  rawBytes,
  toRawName,
  untilNul,
} from "./tar-header.ts";

const MAX_ENTRIES = 1_000_000;
const MAX_DEPTH = 256;
const MAX_NAME_BYTES = 64 << 10;

/** Devices and the like are left out, and so are owners and the setuid bits. */
export async function unpackTar(directory: string, tar: Chunks): Promise<void> {
  await mkdir(directory, { recursive: true });
  const root = toRawName(directory);
  const reader = new ByteReader(tar, () => new ProtocolError("the archive is cut short"));
  const newDirectories: [path: Buffer, mode: number][] = [];
  for await (const entry of readHeaders(reader)) {
    const path = await locate(root, entry.name);
    const mode = entry.mode & 0o777;
    const isFile = entry.type === EntryType.file;
    if (entry.type === EntryType.directory) {
      if (path && (await makeDirectory(path, mode))) newDirectories.push([path, mode]);
    } else if (!path) {
      throw refusal(entry.name, "it would replace the target");
    } else if (isFile) {
      await replaceFile(path, reader.stream(entry.size), mode);
    } else if (entry.type === EntryType.symlink) {
      await rm(path, { force: true });
      await symlink(rawBytes(entry.link), path);
    } else if (entry.type === EntryType.hardLink) {
      const original = await locate(root, entry.link);
      // Some systems would link to whatever a symlink leads to.
      if (!original || !(await lstat(original)).isFile()) {
        throw refusal(entry.name, "it is a hard link to something other than a file");
      }
      await rm(path, { force: true });
      await link(original, path);
    }
    await reader.skip((isFile ? 0 : entry.size) + padding(entry.size));
  }
  await reader.drain();
  // Last and deepest first, as a directory's own mode may forbid filling it.
  for (const [path, mode] of newDirectories.reverse()) await chmod(path, mode & ~0o022);
}

/** The caller reads each entry's content before it asks for the next. */
async function* readHeaders(reader: ByteReader): AsyncGenerator<Header> {
  let long: Partial<Header> = {};
  for (let count = 0; count < MAX_ENTRIES; count++) {
    const header = decodeHeader(await reader.read(BLOCK_BYTES));
    if (!header) return;
    if (header.type === EntryType.longName || header.type === EntryType.longLink) {
      if (header.size > MAX_NAME_BYTES) throw refusal(header.name, "its name is too long");
      const text = untilNul(await reader.read(header.size + padding(header.size)));
      long[header.type === EntryType.longName ? "name" : "link"] = text;
    } else {
      yield { ...header, ...long };
      long = {};
    }
  }
  throw new ProtocolError(`the directory has over ${MAX_ENTRIES} entries; copy it in parts`);
}

/** Where an entry belongs, or undefined for the target itself. All above it are then real directories. */
async function locate(root: string, name: string): Promise<Buffer | undefined> {
  const steps = name.split("/").filter((step) => step !== "" && step !== ".");
  const hasWindowsSyntax = process.platform === "win32" && /[\\:]/.test(name);
  if (name.startsWith("/") || steps.includes("..") || hasWindowsSyntax) {
    throw refusal(name, "it leads outside the target");
  }
  if (steps.length > MAX_DEPTH) throw refusal(name, `it is over ${MAX_DEPTH} directories deep`);
  const pathTo = (depth: number) => rawBytes([root, ...steps.slice(0, depth)].join("/"));
  for (let depth = 1; depth < steps.length; depth++) await makeDirectory(pathTo(depth));
  return steps.length > 0 ? pathTo(steps.length) : undefined;
}

/** What was at the path stays until all of the content has arrived. A rename follows no symlink. */
async function replaceFile(path: Buffer, content: Chunks, mode: number): Promise<void> {
  const directory = path.subarray(0, path.lastIndexOf("/") + 1);
  const partial = Buffer.concat([directory, Buffer.from(`.coppice-${crypto.randomUUID()}`)]);
  try {
    await writeFile(partial, content, { flag: "wx", mode });
    await rename(partial, path);
  } catch (error) {
    await rm(partial, { force: true });
    throw error;
  }
}

/** Says whether the directory is new. A private one is private from the start. */
async function makeDirectory(path: Buffer, mode = 0o755): Promise<boolean> {
  const existing = await lstat(path).catch(() => undefined);
  if (existing && !existing.isDirectory()) {
    throw refusal(path.toString("latin1"), "it is a link or a file, where a directory is needed");
  }
  if (!existing) await mkdir(path, (mode & 0o755) | 0o700);
  return !existing;
}

function refusal(name: string, reason: string): Error {
  return new ProtocolError(`cannot unpack ${quote(rawBytes(name).toString())}: ${reason}`);
}
