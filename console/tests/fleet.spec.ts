/**
 * The operator's pages on a fleet. Each test is run alone by the system test that prepares its
 * state, which is in `topics/fleet/console.rs`.
 */

import { expect, review, test } from "./fixtures";

const worker = process.env.COPPICE_TEST_WORKER ?? "";

test("a drain shows its dry run, and then why a sandbox waits", {
  tag: ["@fleet", "@drain"],
}, async ({ page, client }) => {
  await page.goto("cluster");
  const schedulers = page.getByRole("table", { name: "Schedulers" });
  await expect(schedulers.getByText("Follower")).toHaveCount(2);
  await review(page, "fleet-overview");
  await schedulers
    .getByRole("button", { name: /^Actions/ })
    .first()
    .click();
  await page.getByRole("menuitem", { name: "Remove" }).click();
  const dialog = page.getByRole("dialog");
  await expect(dialog).toContainText("the cluster has no leader");
  await dialog.getByRole("button", { name: "Cancel" }).click();

  await page.getByRole("link", { name: worker }).click();
  await page.getByRole("button", { name: "Cordon" }).click();
  await expect(dialog).toContainText(`2 sandboxes would stay on ${worker}`);
  await dialog.getByRole("button", { name: "Cordon" }).click();
  await expect(page.getByText("Cordoned", { exact: true })).toBeVisible();

  await page.getByRole("button", { name: "Drain" }).click();
  await expect(dialog).toContainText("1 of 2 sandboxes would move");
  expect((await client.cluster.workers.get(worker)).state).toBe("cordoned");
  await review(page, "fleet-drain-plan");
  await dialog.getByRole("button", { name: "Drain" }).click();

  const row = (name: string) => page.getByRole("row").filter({ hasText: name });
  await expect(row("movable").getByText("Moved", { exact: true })).toBeVisible();
  await expect(row("pinned")).toContainText("Stuck");
  await review(page, "fleet-draining");

  // The reason comes from the cluster, so another operator sees it too.
  const [stuck] = await client.cluster.workers.sandboxes(worker).all();
  await page.reload();
  await expect(row("pinned")).toContainText("No other worker can take it");
  await expect(page.getByText(stuck?.reason?.message ?? "a reason")).toBeVisible();
  await client.sandboxes.suspend("pinned");
  await expect(page.getByText("This worker is empty")).toBeVisible();
  await page.getByRole("button", { name: "Uncordon" }).click();
  await expect(page.getByText("Ready", { exact: true })).toBeVisible();
});

test("declaring a worker lost says first what will be lost", {
  tag: ["@fleet", "@lost"],
}, async ({ page }) => {
  await page.goto(`cluster/workers/${worker}`);
  await expect(page.getByText("This worker is silent")).toBeVisible();
  await review(page, "fleet-silent");
  await page.getByRole("button", { name: "Declare lost" }).click();
  const dialog = page.getByRole("dialog");
  await expect(dialog.getByRole("row").filter({ hasText: "Rolled back" })).toHaveCount(1);
  await review(page, "fleet-lost-plan");
  await dialog.getByRole("button", { name: "Declare lost" }).click();
  await expect(page.getByText("This worker was declared lost")).toBeVisible();
});

test("the overview works without a leader", { tag: ["@fleet", "@leaderless"] }, async ({
  page,
}) => {
  await page.goto("cluster");
  await expect(page.getByText("No scheduler leads the cluster")).toBeVisible();
  await expect(page.getByRole("table", { name: "Schedulers" }).getByText("Silent")).toHaveCount(2);
  await review(page, "fleet-leaderless");
});
