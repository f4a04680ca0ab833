/**
 * A tar header in GNU's format, which is the one that Coppice writes.
 *
 * A file's name is bytes that need not be UTF-8, so names here are strings with one Latin-1
 * character for each byte.
 */

import { ProtocolError } from "../errors.ts";

export const BLOCK_BYTES = 512;

export const EntryType = {
  file: "0",
  hardLink: "1",
  symlink: "2",
  directory: "5",
  longLink: "K",
  longName: "L",
} as const;

export interface Header {
  name: string;
  type: string;
  mode: number;
  size: number;
  mtime: number;
  link: string;
}

/** Where each field starts and ends. */
type Field = readonly [start: number, end: number];
const NAME: Field = [0, 100];
const MODE: Field = [100, 108];
const UID: Field = [108, 116];
const GID: Field = [116, 124];
const SIZE: Field = [124, 136];
const MTIME: Field = [136, 148];
const CHECKSUM: Field = [148, 156];
const TYPE: Field = [156, 157];
const LINK: Field = [157, 257];
const MAGIC: Field = [257, 265];

export const toRawName = (name: string): string => Buffer.from(name).toString("latin1");
export const rawBytes = (rawName: string): Buffer => Buffer.from(rawName, "latin1");

/** How many zeros follow this much content. */
export const padding = (size: number): number => (BLOCK_BYTES - (size % BLOCK_BYTES)) % BLOCK_BYTES;

/** A name or a link that does not fit in its field goes before the header, in an entry of its own. */
export function encodeHeader(header: Header): Buffer {
  const overflow = (type: string, text: string, [start, end]: Field) => {
    if (text.length <= end - start) return [];
    const size = text.length + 1;
    const block = encodeBlock({ name: "././@LongLink", type, mode: 0, size, mtime: 0, link: "" });
    return [block, rawBytes(text), Buffer.alloc(1 + padding(size))];
  };
  return Buffer.concat([
    ...overflow(EntryType.longName, header.name, NAME),
    ...overflow(EntryType.longLink, header.link, LINK),
    encodeBlock(header),
  ]);
}

function encodeBlock(header: Header): Buffer {
  const block = Buffer.alloc(BLOCK_BYTES);
  const setText = ([start, end]: Field, text: string) =>
    block.write(text, start, end - start, "latin1");
  const setNumber = (field: Field, value: number) => {
    const [start, end] = field;
    const digits = value.toString(8).padStart(end - start - 1, "0");
    if (digits.length < end - start) return setText(field, digits);
    // From 8 GiB on, a size is in binary, which the top bit marks.
    block[start] = 0x80;
    return block.writeBigUInt64BE(BigInt(value), end - 8);
  };
  setText(NAME, header.name);
  setNumber(MODE, header.mode);
  setNumber(UID, 0);
  setNumber(GID, 0);
  setNumber(SIZE, header.size);
  setNumber(MTIME, header.mtime);
  setText(TYPE, header.type);
  setText(LINK, header.link);
  setText(MAGIC, "ustar  ");
  setNumber(CHECKSUM, checksum(block));
  return block;
}

/** Returns undefined for the block of zeros that ends an archive. */
export function decodeHeader(block: Buffer): Header | undefined {
  if (block.every((byte) => byte === 0)) return undefined;
  const text = (field: Field) => untilNul(block.subarray(...field));
  const number = (field: Field) => {
    const [first, ...rest] = block.subarray(...field);
    if (first === 0x80) return rest.reduce((value, byte) => value * 256 + byte, 0);
    return Number(`0o${text(field).trim() || 0}`);
  };
  const [mode, size] = [number(MODE), number(SIZE)];
  if (number(CHECKSUM) !== checksum(block) || ![mode, size].every(Number.isSafeInteger)) {
    throw new ProtocolError("the archive has a corrupt header");
  }
  const type = text(TYPE) || EntryType.file;
  return { name: text(NAME), type, mode, size, mtime: number(MTIME), link: text(LINK) };
}

export function untilNul(bytes: Buffer): string {
  const end = bytes.indexOf(0);
  return bytes.toString("latin1", 0, end < 0 ? bytes.length : end);
}

/** The checksum's own field counts as spaces. */
function checksum(block: Buffer): number {
  const [start, end] = CHECKSUM;
  return block.reduce((sum, byte, at) => sum + (at >= start && at < end ? 0x20 : byte), 0);
}
