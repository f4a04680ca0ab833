import { expect, review, test } from "./fixtures";
import { changedLines } from "./history";

test("a snapshot is listed, read, kept, rolled back to and deleted", async ({
  page,
  client,
  create,
  unique,
}) => {
  const sandbox = await create({ name: unique("notes") });
  const notes = async () => (await client.files.read(sandbox.id, "/srv/notes")).text();
  const snapshots = () => client.snapshots.list({ sandbox: sandbox.id }).all();
  const dialog = page.getByRole("dialog");
  await page.goto("snapshots");
  await page.getByRole("searchbox", { name: "Taken of" }).fill(sandbox.name ?? "");
  await page.keyboard.press("Enter");
  await expect(page.getByText("No snapshot matches")).toBeVisible();

  await client.files.write(sandbox.id, "/srv/notes", "first\n");
  await client.sandboxes.suspend(sandbox.id);
  await client.sandboxes.resume(sandbox.id);
  await client.files.write(sandbox.id, "/srv/notes", "second\n");
  await page.reload();
  await page.getByRole("row").filter({ hasText: "Suspend" }).getByRole("link").first().click();
  await expect(page.getByText("Files, memory and processes")).toBeVisible();
  await review(page, "snapshot");
  await page.goto(`${page.url()}/changes?under=/srv`);
  await expect(changedLines(page, "added")).toHaveText([/first/]);
  await page.getByRole("link", { name: "Open" }).click();
  await expect(page.getByText("first", { exact: true })).toBeVisible();

  // Saving the present replaces a suspend's snapshot, and the rollback must work all the same.
  await page.getByRole("button", { name: "Roll back to it" }).click();
  await review(page, "snapshot-rollback");
  await dialog.getByRole("button", { name: "Roll back" }).click();
  await expect(page.getByText(`Rolled back ${sandbox.name}`)).toBeVisible();
  expect(await notes()).toBe("first\n");
  const present = (await snapshots()).find(({ labels }) => labels.saved === "before-rollback");
  const saved = await client.snapshots.files.read(present?.id ?? "", "/srv/notes");
  expect(await saved.text()).toBe("second\n");

  const name = unique("draft");
  await page.goto(`sandboxes/${sandbox.id}`);
  await page.getByRole("button", { name: "Take a snapshot" }).click();
  await dialog.getByLabel("Name").fill(name);
  await dialog.getByLabel("Delete after").selectOption("1 h");
  await dialog.getByRole("button", { name: "Save" }).click();
  await expect(dialog).toBeHidden();
  await page.goto(`snapshots?sandbox=${sandbox.id}`);
  await expect(page.getByRole("row").nth(1)).toContainText(name);
  await review(page, "snapshots");

  await page.getByRole("button", { name: `Actions for ${name}` }).click();
  await page.getByRole("menuitem", { name: "Delete" }).click();
  await expect(dialog).toContainText("lost for good");
  await dialog.getByRole("button", { name: "Delete" }).click();
  await expect(page.getByRole("link", { name })).toBeHidden();
  const rest = await snapshots();
  expect(rest.map((snapshot) => snapshot.name)).not.toContain(name);
  await Promise.all(rest.map(({ id }) => client.snapshots.delete(id)));
  await page.goto(`snapshots/${name}`);
  await expect(page.getByRole("heading", { name: "Not found" })).toBeVisible();
});
