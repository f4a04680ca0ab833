/** Reads the unified diff of one file, as the API's `patch` route writes it, into rows to draw. */

export interface Line {
  kind: "context" | "added" | "removed";
  text: string;
  /** Its number in the earlier file, unless it was added. */
  before?: number;
  /** Its number in the later file, unless it was removed. */
  after?: number;
  /** The line that it replaced, or that replaced it. */
  counterpart?: Line;
  /** Whether the file ends here with no line break. */
  unterminated?: boolean;
}

/** The unchanged lines that a patch leaves out before a hunk. */
export interface Gap {
  kind: "gap";
  lines: number;
}

/** A row of the two-column view. */
export interface LinePair {
  kind: "pair";
  before: Line | undefined;
  after: Line | undefined;
}

export interface Patch {
  binary: boolean;
  rows: (Line | Gap)[];
  added: number;
  removed: number;
}

const HUNK_HEADER = /^@@ -(\d+)(?:,\d+)? \+(\d+)(?:,\d+)? @@/;

const withoutRows = (binary: boolean): Patch => ({ binary, rows: [], added: 0, removed: 0 });

/**
 * Every line of a file has a mark before it in a hunk, so a guest's text is never taken for a
 * header. A file that became a symlink, or the reverse, has two sections, which are joined.
 * One that has become a directory has the sections of other files, and so gets no rows.
 */
export function parsePatch(source: string): Patch {
  const patch = withoutRows(false);
  let [before, after, inHunk] = [1, 1, false];
  let section: string | undefined;
  for (const line of source.split("\n")) {
    const [mark, text] = [line[0], line.slice(1)];
    const header = mark === "@" ? HUNK_HEADER.exec(line) : null;
    if (header) {
      const lines = Number(header[1]) - before;
      if (lines > 0) patch.rows.push({ kind: "gap", lines });
      [before, after, inHunk] = [Number(header[1]), Number(header[2]), true];
    } else if (line.startsWith("diff --git ")) {
      section ??= line;
      if (line !== section) return withoutRows(false);
      [before, inHunk] = [1, false];
    } else if (!inHunk) {
      if (line === "GIT binary patch") return withoutRows(true);
    } else if (mark === " ") {
      patch.rows.push({ kind: "context", text, before: before++, after: after++ });
    } else if (mark === "-") {
      patch.rows.push({ kind: "removed", text, before: before++ });
      patch.removed++;
    } else if (mark === "+") {
      patch.rows.push({ kind: "added", text, after: after++ });
      patch.added++;
    } else if (mark === "\\") {
      const last = patch.rows.at(-1);
      if (last && last.kind !== "gap") last.unterminated = true;
    }
  }
  linkCounterparts(patch.rows);
  return patch;
}

/** Matches the nth line of each run of removals with the nth of the additions that follow it. */
function linkCounterparts(rows: Patch["rows"]): void {
  let [removed, next] = [[] as Line[], 0];
  for (const [index, row] of rows.entries()) {
    if (row.kind === "removed") {
      if (rows[index - 1]?.kind !== "removed") [removed, next] = [[], 0];
      removed.push(row);
    } else if (row.kind === "added") {
      const replaced = removed[next++];
      if (replaced) [row.counterpart, replaced.counterpart] = [replaced, row];
    } else {
      next = removed.length;
    }
  }
}

/** Puts each added line beside the one that it replaced. */
export function sideBySide(rows: Patch["rows"]): (LinePair | Gap)[] {
  return rows.flatMap((row): (LinePair | Gap)[] => {
    switch (row.kind) {
      case "gap":
        return [row];
      case "context":
        return [{ kind: "pair", before: row, after: row }];
      case "removed":
        return [{ kind: "pair", before: row, after: row.counterpart }];
      default:
        return row.counterpart ? [] : [{ kind: "pair", before: undefined, after: row }];
    }
  });
}

/** Splits `text` into the start that it shares with `other`, what differs, and the shared end. */
export function splitAtChange(text: string, other: string): [string, string, string] {
  const [own, others] = [[...text], [...other]];
  const shortest = Math.min(own.length, others.length);
  let [start, end] = [0, 0];
  while (start < shortest && own[start] === others[start]) start++;
  while (start + end < shortest && own.at(-1 - end) === others.at(-1 - end)) end++;
  const part = (from: number, to?: number) => own.slice(from, to).join("");
  return [part(0, start), part(start, own.length - end), part(own.length - end)];
}
