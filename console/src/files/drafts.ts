/**
 * Edits that are not saved. They live outside the editor, so that following a link, or a sandbox's
 * suspend, loses none. While there are any, the browser asks before it closes the page.
 */

import { Store, useStore } from "../ui/store";
import type { FileSource } from "./source";

export interface Draft {
  /** What the file held when the edit began. */
  base: string;
  text: string;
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

/** Makes a file's draft follow it to a new path, or go with it if it was deleted. */
export function moveDraft(source: FileSource, from: string, to: string | null): void {
  const draft = drafts.get().get(keyOf(source, from));
  updateDraft(source, from, () => undefined);
  if (to) updateDraft(source, to, () => draft);
}
