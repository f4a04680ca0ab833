/** The logic behind graphs, diffs and charts, which needs no browser. */

import type { models } from "@coppice/sdk";
import { expect, test } from "@playwright/test";
import { parsePatch, sideBySide, splitAtChange } from "../src/diff/patch";
import { layOutLineage, layOutSteps, type Rails } from "../src/timeline/graph";
import { overTime, PERIODS } from "../src/usage/periods";

/** Makes nodes from lines of `ID PARENT SANDBOX KIND`. The kind `command` is a step's "after". */
function lineage(lines: string[]): models.LineageNode[] {
  return lines.map((line, index) => {
    const [id = "", parent, sandbox = id, kind] = line.split(" ");
    return {
      id,
      parent,
      sandbox,
      type: kind ? "snapshot" : "sandbox",
      kind: kind === "command" ? "step" : kind,
      step: kind === "command" ? ({ undone: false } as models.Step) : null,
      created_at: new Date(index * 1000).toISOString(),
    };
  });
}

function draw({ through, entry }: Rails): string {
  const lanes: string[] = through.map((line) => (line ? "│" : " "));
  if (entry === "left") lanes.push(lanes.pop() === "│" ? "├" : "└");
  return `${lanes.join("")}●`;
}

test.describe("without a browser", { tag: "@brief" }, () => {
  test("a sandbox keeps its lane, and automatic snapshots show only where the graph forks", () => {
    const nodes = lineage([
      "before gone main step",
      "one before main command",
      "fork one main branch",
      "a1 fork a command",
      "a2 a1 a command",
      "saved a2 a checkpoint",
      "a saved",
      "b fork",
      "main fork",
    ]).reverse();
    const drawn = (withSteps: boolean) =>
      layOutLineage(nodes, "main", withSteps).map((row) => `${draw(row)} ${row.node.id}`);
    expect(drawn(true)).toEqual(["● one", "● fork", "├● a1", "│● a2", "│● a", "├● b", "● main"]);
    expect(drawn(false)).toEqual(["● fork", "├● a", "├● b", "● main"]);
  });

  test("a chain of thousands of branches stays narrow", () => {
    const links = Array.from({ length: 2500 }, (_, n) => [
      `s${n} s${n - 1} b${n} branch`,
      `b${n} s${n}`,
    ]);
    const rows = layOutLineage(lineage(links.flat()), "b0", true);
    expect(rows.filter(({ node }) => node.type === "sandbox").length).toBe(2500);
    expect(Math.max(...rows.map(({ through }) => through.length))).toBe(4);
  });

  test("undone steps stand beside those that count", () => {
    const steps = [true, false, true, true, false, true].map(
      (undone) => ({ undone }) as models.Step,
    );
    expect(layOutSteps(steps).map(draw)).toEqual([" ●", "●", "├●", "│●", "●", "└●"]);
  });

  test("a file's lines are never taken for a patch's headers", () => {
    const patch = parsePatch(
      [
        "diff --git a/x b/x",
        "--- a/x",
        "+++ b/x",
        "@@ -4,3 +4,2 @@",
        " GIT binary patch",
        "--- a/y",
        "-@@ -1 +1 @@",
        "+++ b/y",
        "\\ No newline at end of file",
        "",
      ].join("\n"),
    );
    expect(patch).toMatchObject({ binary: false, added: 1, removed: 2 });
    expect(sideBySide(patch.rows)).toMatchObject([
      { kind: "gap", lines: 3 },
      { before: { text: "GIT binary patch", before: 4 }, after: { after: 4 } },
      { before: { text: "-- a/y", before: 5 }, after: { text: "++ b/y", unterminated: true } },
      { before: { text: "@@ -1 +1 @@", before: 6 }, after: undefined },
    ]);
  });

  test("the lines of other files are never shown as one file's", () => {
    const section = (name: string) => `diff --git a/${name} b/${name}\n@@ -0,0 +1 @@\n+text\n`;
    expect(parsePatch(section("x") + section("x")).added).toBe(2);
    expect(parsePatch(section("x") + section("y")).rows).toEqual([]);
  });

  test("the changed part of a line is whole characters", () => {
    expect(splitAtChange("a😀b", "a😁b")).toEqual(["a", "😀", "b"]);
    expect(splitAtChange("aa", "aaa")).toEqual(["aa", "", ""]);
  });

  test("usage is summed over tenants, zero where there is none, and null in the future", () => {
    const now = Date.parse("2032-02-03T10:00:00Z");
    const items = [1, 2].map((vcpu_s) => ({ group: "2032-02-02", vcpu_s }));
    const { times, valuesOf } = overTime(PERIODS[4].at(now), { items } as models.UsageReport, now);
    expect(times).toHaveLength(29);
    expect(valuesOf("vcpu_s").slice(0, 4)).toEqual([0, 3, 0, null]);
  });
});
