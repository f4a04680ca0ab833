/**
 * Edits that are not saved. They live outside the editor, so that following a link, or a sandbox's
 * suspend, loses none. While there are any, the browser asks before it closes the page.
 */

import type { models } from "@coppice/sdk";
import { Store, useStore } from "../ui/store";
import type { FileSource } from "./source";

export interface Draft {
  /** What the file held when the edit began. */
  base: string;
  text: string;
  /** The file as it was last seen, which stands in for it if it has gone. */
  entry: models.Entry;
}

const drafts = new Store<ReadonlyMap<string, Draft>>(new Map());

addEventListener("beforeunload", (event) => {
  if (drafts.get().size > 0) event.preventDefault();
});

const keyOf = (source: FileSource, path: string) => `${source.id} ${path}`;

export function useDraft(source: FileSource, path: string): Draft | undefined {
  return useStore(drafts).get(keyOf(source, path));
}

/** Changes a file's latest draft. One that equals its base is no draft, and is dropped. */
export function updateDraft(
  source: FileSource,
  path: string,
  change: (draft: Draft | undefined) => Draft | undefined,
): void {
  const all = new Map(drafts.get());
  const key = keyOf(source, path);
  const draft = change(all.get(key));
  if (draft && draft.text !== draft.base) all.set(key, draft);
  else all.delete(key);
  drafts.set(all);
}

/** The paths of a source's files that have a draft. */
export function useDraftPaths(source: FileSource): string[] {
  return pathsOf(useStore(drafts), source);
}

function pathsOf(all: ReadonlyMap<string, Draft>, source: FileSource): string[] {
  const prefix = keyOf(source, "");
  return [...all.keys()]
    .filter((key) => key.startsWith(prefix))
    .map((key) => key.slice(prefix.length));
}

/** Makes the drafts at or below a path follow it to a new one, or go with it if it was deleted. */
export function moveDrafts(source: FileSource, from: string, to: string | null): void {
  for (const path of pathsOf(drafts.get(), source)) {
    if (path !== from && !path.startsWith(`${from}/`)) continue;
    const draft = drafts.get().get(keyOf(source, path));
    updateDraft(source, path, () => undefined);
    if (to) updateDraft(source, to + path.slice(from.length), () => draft);
  }
}
