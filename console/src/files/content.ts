import { type FileLocation, type Files, locate } from "./source";

export const MAX_TEXT_BYTES = 1 << 20;
const MAX_IMAGE_BYTES = 16 << 20;

/** SVG is left out, and shown as text. It can hold scripts, which would run in a tab of its own. */
const IMAGE_TYPES = new Map([
  ["png", "image/png"],
  ["jpg", "image/jpeg"],
  ["jpeg", "image/jpeg"],
  ["gif", "image/gif"],
  ["webp", "image/webp"],
  ["avif", "image/avif"],
]);

export type FileContent =
  /** `exact` says that saving `text` would give back the very same bytes. */
  | { kind: "text"; text: string; truncated: boolean; exact: boolean }
  | { kind: "image"; blob: Blob }
  | { kind: "binary" };

export function extensionOf(path: string): string {
  return (path.split(/[./]/).at(-1) ?? "").toLowerCase();
}

/** Reads as much of a file as can be shown. Its stated size is the guest's word, so it is not used. */
export async function readContent(
  files: Files,
  at: FileLocation,
  signal?: AbortSignal,
): Promise<FileContent> {
  const type = IMAGE_TYPES.get(extensionOf(at.path));
  const limit = type ? MAX_IMAGE_BYTES : MAX_TEXT_BYTES;
  const chunks: Uint8Array<ArrayBuffer>[] = [];
  let length = 0;
  for await (const chunk of await files.reader.read(files.source.id, locate(files.source, at), {
    signal,
  })) {
    chunks.push(chunk.slice());
    length += chunk.length;
    if (length > limit) break;
  }
  const truncated = length > limit;
  const blob = new Blob(chunks).slice(0, limit, type);
  if (type) return truncated ? { kind: "binary" } : { kind: "image", blob };

  const bytes = new Uint8Array(await blob.arrayBuffer());
  if (bytes.includes(0)) return { kind: "binary" };
  // A byte-order mark stays in the text, so that a save keeps it.
  const decode = (fatal: boolean) =>
    new TextDecoder("utf-8", { fatal, ignoreBOM: true }).decode(bytes);
  try {
    return { kind: "text", text: decode(true), truncated, exact: !truncated };
  } catch {
    return { kind: "text", text: decode(false), truncated, exact: false };
  }
}
