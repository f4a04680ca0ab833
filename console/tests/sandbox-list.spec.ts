import type { Page } from "@playwright/test";
import { expect, review, test } from "./fixtures";

const rows = (page: Page) => page.getByRole("table", { name: "Sandboxes" }).locator("tbody tr");

test("the list follows changes, and acts on many sandboxes at once", { tag: "@brief" }, async ({
  page,
  client,
  create,
  labels,
  shared,
}) => {
  const markup = "<img src=x onerror=alert(1)>";
  await page.goto(`sandboxes?label=case=${labels.case}`);
  await expect(page.getByText("No sandbox matches")).toBeVisible();
  await Promise.all([create({ labels: { a: markup } }), create()]);
  await expect(rows(page)).toHaveText([/Running/, /Running/]);
  await expect(page.getByText(`a=${markup}`)).toBeVisible();

  await page.getByRole("checkbox", { name: "Select all" }).check();
  const bar = page.getByRole("region", { name: "Selected sandboxes" });
  await bar.getByRole("button", { name: "Pause" }).click();
  await expect(rows(page)).toHaveText([/Paused/, /Paused/]);
  await review(page, "sandboxes-selected");

  await bar.getByRole("button", { name: "Delete" }).click();
  const dialog = page.getByRole("dialog", { name: "Delete 2 sandboxes?" });
  await expect(dialog).toContainText("will be lost");
  await dialog.getByRole("button", { name: "Delete" }).click();
  await expect(page.getByText("No sandbox matches")).toBeVisible();
  expect(await client.sandboxes.list({ labels }).all()).toEqual([]);
  expect((await client.sandboxes.get(shared.id)).state).toBe("running");
});

test("an empty list shows how to begin, and the dialog makes a sandbox", async ({
  client,
  labels,
  openAs,
  shared,
  unique,
}) => {
  const key = await client.keys.create({ labels, ttl_s: 600 });
  const page = await openAs(key.secret);
  await page.goto("");
  await page.getByRole("radio", { name: "Python" }).check();
  await expect(page.getByText("from coppice import Sandbox")).toBeVisible();
  await expect(page.getByRole("searchbox")).toBeHidden();
  await review(page, "sandboxes-empty");

  await page.getByRole("link", { name: "Create a sandbox" }).click();
  const dialog = page.getByRole("dialog", { name: "New sandbox" });
  const nameField = dialog.getByLabel("Name", { exact: true });
  await nameField.fill(shared.name ?? "");
  await dialog.getByLabel("Memory").fill("256");
  await dialog.getByLabel("Allowed hosts").fill("a.example.test, b.example.test");
  await dialog.getByLabel("Time limit").selectOption("1 h");
  await dialog.getByLabel("At the limit").selectOption("suspend");
  await review(page, "sandboxes-create");
  await dialog.getByText("Labels, variables and volumes").click();
  await dialog
    .getByRole("group", { name: "Environment" })
    .getByRole("button", { name: "Add" })
    .click();
  await page.keyboard.type("MODE");
  await dialog.getByLabel("Value 1").fill("test");

  // A refusal is shown in the dialog, and nothing that was typed is lost.
  await dialog.getByRole("button", { name: "Create" }).click();
  await expect(dialog.getByRole("alert")).toContainText(shared.name ?? "");
  await review(page, "sandboxes-create-refused");
  const name = unique("made");
  await nameField.fill(name);
  await page.keyboard.press("Enter");
  await expect(page.getByRole("heading", { level: 1, name })).toBeVisible();
  expect(await client.sandboxes.get(name)).toMatchObject({
    memory_mib: 256,
    ttl_s: 3600,
    on_ttl: "suspend",
    timeline: 100,
    env: { MODE: "test" },
    network: { allow: ["a.example.test", "b.example.test"] },
  });
  await client.keys.revoke(key.id);
});

test("sandboxes are branched, suspended, filtered and resumed", async ({
  page,
  create,
  labels,
  unique,
}) => {
  const name = unique("source");
  await create({ name });
  await page.goto("sandboxes");
  await page.getByRole("searchbox").fill(`case=${labels.case}`);
  await page.keyboard.press("Enter");
  await expect(page).toHaveURL(new RegExp(`\\?label=case%3D${labels.case}$`));

  await page.getByRole("button", { name: `Actions for ${name}` }).click();
  await page.getByRole("menuitem", { name: "Branch" }).click();
  await page.getByLabel("Branches", { exact: true }).fill("2");
  await review(page, "sandboxes-branch");
  await page.getByRole("dialog").getByRole("button", { name: "Branch" }).click();
  await expect(rows(page)).toHaveText([/Running/, /Running/, new RegExp(name)]);

  await rows(page).nth(1).getByRole("checkbox").check();
  await rows(page).nth(2).getByRole("checkbox").check();
  const bar = page.getByRole("region", { name: "Selected sandboxes" });
  await expect(bar.getByRole("link", { name: "Compare" })).toBeVisible();
  await bar.getByRole("button", { name: "Suspend" }).click();
  await expect(rows(page)).toHaveText([/Running/, /Suspended/, /Suspended/]);
  await page.getByRole("button", { name: `Actions for ${name}` }).click();
  await review(page, "sandboxes");
  await page.keyboard.press("Escape");

  await page.getByLabel("State").selectOption("suspended");
  await page.reload();
  await expect(rows(page)).toHaveCount(2);
  await rows(page).first().getByRole("checkbox").click();
  await rows(page)
    .last()
    .getByRole("checkbox")
    .click({ modifiers: ["Shift"] });
  await bar.getByRole("button", { name: "Resume" }).click();
  await expect(page.getByText("No sandbox matches")).toBeVisible();
  await page.goBack();
  await expect(rows(page)).toHaveText([/Running/, /Running/, /Running/]);

  await page.getByRole("searchbox").fill(name.toUpperCase());
  await expect(rows(page)).toHaveText([new RegExp(name)]);
  await page.getByRole("button", { name: `Actions for ${name}` }).click();
  await page.getByRole("menuitem", { name: "Delete" }).click();
  await review(page, "sandboxes-delete");
  await page.getByRole("dialog").getByRole("button", { name: "Delete" }).click();
  await page.getByLabel("State").selectOption("deleted");
  await expect(rows(page)).toHaveText([/Deleted/]);
});

// No test can run this many VMs, so the list's answers are copies of one real record.
test("a long list is read a page at a time, and renders only what is near the screen", async ({
  page,
  shared,
}) => {
  let pagesRead = 0;
  await page.route("**/v1/sandboxes?*", (route) => {
    const start = Number(new URL(route.request().url()).searchParams.get("cursor"));
    pagesRead = Math.max(pagesRead, start / 100 + 1);
    const ids = Array.from({ length: 100 }, (_, index) => `copy-${start + index}`);
    const items = ids.map((id) => ({ ...shared, id, name: id }));
    return route.fulfill({ json: { items, next_cursor: String(start + 100) } });
  });
  await page.goto("sandboxes?q=copy");
  await expect(rows(page)).toHaveCount(100);
  expect(pagesRead).toBe(1);

  await expect
    .poll(
      async () => {
        await page.evaluate(() => scrollTo(0, document.body.scrollHeight));
        return pagesRead;
      },
      { intervals: [100] },
    )
    .toBeGreaterThan(10);
  await rows(page)
    .first()
    .evaluate((spacer) => {
      const top = spacer.getBoundingClientRect().top + scrollY;
      scrollTo(0, top + 500 * 44 - 100);
    });
  await expect(page.getByRole("link", { name: "copy-500" })).toBeInViewport();
  expect(await rows(page).count()).toBeLessThan(80);
});

test("a create whose answer is lost makes one sandbox, however often it is submitted", async ({
  page,
  client,
  labels,
}) => {
  await page.route("**/v1/sandboxes", async (route) => {
    await route.fetch();
    await route.abort();
  });
  await page.goto("sandboxes?new=1");
  const dialog = page.getByRole("dialog");
  await dialog.getByLabel("Memory").fill("256");
  await dialog.getByText("Labels, variables and volumes").click();
  await dialog
    .getByRole("group", { name: "Labels", exact: true })
    .getByRole("button", { name: "Add" })
    .click();
  await page.keyboard.type("case");
  await dialog.getByLabel("Value 1").fill(labels.case ?? "");
  await page.keyboard.press("Enter");
  await expect(dialog.getByRole("alert")).toContainText("cannot be reached");

  await page.unrouteAll();
  await dialog.getByRole("button", { name: "Create" }).click();
  await expect(page).toHaveURL(/sandboxes\/sb\w+/);
  expect(await client.sandboxes.list({ search: `case=${labels.case}` }).all()).toHaveLength(1);
});

test("while a search loads, no row that it leaves out can be selected", async ({
  page,
  shared,
}) => {
  await page.goto(`sandboxes?q=${shared.id}`);
  await expect(rows(page)).toHaveCount(1);
  await page.route("**/v1/sandboxes?*", () => {});
  await page.getByRole("searchbox").fill("something else");
  await expect(page.getByText("Loading…")).toBeVisible();
  await expect(page.getByRole("checkbox")).toHaveCount(0);
});
