/** What the tests of timelines, diffs and snapshots share. */

import type { Client, models } from "@coppice/sdk";
import type { Page } from "@playwright/test";
import { expect } from "./fixtures";

/** Runs a script in a sandbox, and returns what it printed. */
export async function run(client: Client, sandbox: models.Sandbox, command: string) {
  return (await client.commands.run(sandbox.id, { command, wait_s: 600 })).stdout;
}

/** A sandbox's steps, once all of them are saved. */
export async function savedSteps(client: Client, sandbox: models.Sandbox) {
  const steps = () => client.sandboxes.timeline(sandbox.id).all();
  await expect.poll(async () => (await steps()).filter((it) => it.state !== "saved")).toEqual([]);
  return steps();
}

/** The rendered rows of the list with this name. */
export function options(page: Page, name: "Steps" | "Paths" | "Lineage") {
  return page.getByRole("listbox", { name }).getByRole("option");
}

export function changedLines(page: Page, kind: "added" | "removed") {
  return page.getByRole("region", { name: "Changed lines" }).locator(`[data-kind=${kind}]`);
}

export function countElements(page: Page): Promise<number> {
  return page.locator("body *").count();
}
