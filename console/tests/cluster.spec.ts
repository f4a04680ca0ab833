/** The operator's pages on one machine. `fleet.spec.ts` has those that need several. */

import { displayName } from "../src/format";
import { expect, review, test } from "./fixtures";

test("a drain's dry run says why a sandbox could not move, and changes nothing", {
  tag: "@brief",
}, async ({ page, client, shared }) => {
  const worker = shared.worker ?? "";
  await page.goto("cluster");
  await expect(page.getByRole("table", { name: "Schedulers" })).toContainText("Leader");
  await page.getByRole("table", { name: "Workers" }).getByRole("link", { name: worker }).click();
  await expect(page.getByRole("link", { name: displayName(shared) })).toBeVisible();

  await page.getByRole("button", { name: "Drain" }).click();
  const dialog = page.getByRole("dialog");
  await expect(dialog.getByRole("row").filter({ hasText: displayName(shared) })).toContainText(
    "Stuck",
  );
  await expect(dialog).toContainText("No other worker can take it");
  await review(page, "drain-plan");
  await page.keyboard.press("Escape");
  expect((await client.cluster.workers.get(worker)).state).toBe("ready");
});

test("the workers' pages show their load", async ({ page, shared }) => {
  await page.goto("cluster");
  await expect(page.getByRole("meter", { name: "Memory reserved", exact: true })).toBeVisible();
  await review(page, "cluster");

  await page.goto("cluster/workers?q=no-such-worker");
  await expect(page.getByText("No worker matches")).toBeVisible();
  await page.getByRole("searchbox").fill("READY");
  await expect(page.getByRole("table", { name: "Workers" })).toContainText("Ready");
  await review(page, "workers");

  await page.goto(`cluster/workers/${shared.worker}`);
  await expect(page.getByText(/^\d+%$/)).toBeVisible();
  await review(page, "worker");
  await page.goto("cluster/workers/no-such-worker");
  await expect(page.getByRole("alert")).toContainText("there is no worker");
});

test("a pool is made, resized and removed", async ({ page, client }) => {
  await page.goto("cluster/pools");
  await page.getByRole("button", { name: "New pool" }).click();
  const dialog = page.getByRole("dialog");
  await dialog.getByLabel("Memory (MiB)").fill("256");
  await dialog.getByLabel("VMs to keep ready").fill("1");
  await review(page, "pool-new");
  await dialog.getByRole("button", { name: "Create" }).click();
  const row = page.getByRole("row").filter({ hasText: "256 MiB" });
  await expect(row).toContainText("1 of 1");

  await row.getByRole("button").click();
  await page.getByRole("menuitem", { name: "Resize" }).click();
  await dialog.getByLabel("Grow with demand up to").fill("2");
  await dialog.getByRole("button", { name: "Save" }).click();
  await expect(row).toContainText("1 to 2, by demand");
  await review(page, "pools");

  await row.getByRole("button").click();
  await page.getByRole("menuitem", { name: "Remove" }).click();
  await dialog.getByRole("button", { name: "Remove" }).click();
  await expect(row).toHaveCount(0);
  expect((await client.pools.list().all()).filter((it) => it.memory_mib === 256)).toEqual([]);
});

test("a tenant gets its limits, and its key is offered none of these pages", async ({
  page,
  client,
  unique,
  openAs,
}) => {
  const name = unique("tenant").replace("-", "");
  const { tenants } = client.cluster;
  await page.goto("cluster/tenants");
  await page.getByRole("button", { name: "New tenant" }).click();
  const dialog = page.getByRole("dialog");
  await dialog.getByLabel("Name").fill((await client.tenant.get()).name);
  await dialog.getByRole("button", { name: "Create" }).click();
  await expect(dialog).toContainText("There is already a tenant");
  await dialog.getByLabel("Name").fill(name);
  await dialog.getByLabel("Sandboxes").fill("5");
  await review(page, "tenant-new");
  await dialog.getByRole("button", { name: "Create" }).click();
  await expect(page.getByRole("heading", { name, level: 1 })).toBeVisible();

  // The form does not show this setting, and must not reset it.
  await tenants.set(name, { sandboxes: 5, checkpoint_s: null });
  await page.reload();
  await page.getByRole("button", { name: "Edit quota" }).click();
  await dialog.getByLabel("Memory (MiB)").fill("2048");
  await dialog.getByLabel("Volumes (GiB)").pressSequentially("0.05");
  await dialog.getByRole("button", { name: "Save" }).click();
  await page.getByRole("button", { name: "Edit maxima" }).click();
  await dialog.getByLabel("vCPUs").fill("2");
  await dialog.getByRole("button", { name: "Save" }).click();
  await expect(dialog).toBeHidden();
  expect(await tenants.get(name)).toMatchObject({
    quota: { sandboxes: 5, memory_mib: 2048, volume_bytes: Math.round(0.05 * 2 ** 30) },
    maxima: { vcpus: 2 },
    checkpoint_s: null,
  });

  await review(page, "tenant");
  await page.getByRole("link", { name: "Manage keys" }).click();
  await expect(page.getByText(`Nobody can use the tenant ${name}`)).toBeVisible();

  const key = await client.cluster.keys.create({ tenant: name, ttl_s: 600 });
  const theirs = await openAs(key.secret);
  await theirs.goto("cluster/tenants");
  await expect(theirs.getByText("There is no such page")).toBeVisible();
  await expect(theirs.getByRole("link", { name: "Workers" })).toHaveCount(0);
  await theirs.close();
  await client.cluster.keys.revoke(key.id);

  await page.goto("cluster/tenants");
  await expect(page.getByRole("row").filter({ hasText: name })).toContainText("0 of 5");
  await review(page, "tenants");
});

test("a backup is taken and deleted, and the snapshots are verified", async ({ page, client }) => {
  await page.goto("cluster/backups");
  await page.getByRole("button", { name: "Back up now" }).click();
  await expect(page.getByText("The backup is in the bucket")).toBeVisible();
  const id = (await client.cluster.backups.list().all()).at(-1)?.id ?? "a backup";
  const row = page.getByRole("row").filter({ hasText: id });
  await expect(row).toBeVisible();
  await page.getByRole("button", { name: "Verify snapshots" }).click();
  await expect(page.getByText("found no fault")).toBeVisible({ timeout: 0 });
  await review(page, "backups");

  await row.getByRole("button").click();
  await page.getByRole("menuitem", { name: "Delete" }).click();
  const dialog = page.getByRole("dialog");
  await expect(dialog).toContainText("can no longer be restored");
  await dialog.getByRole("button", { name: "Delete" }).click();
  await expect(row).toHaveCount(0);
});
