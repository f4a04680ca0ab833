import { execFileSync } from "node:child_process";
import type { Page } from "@playwright/test";
import { patience } from "./environment";
import { expect, review, test } from "./fixtures";
import { countElements } from "./history";

/** A build boots several VMs. */
const BUILD = { timeout: 240_000 * patience };
test.describe.configure({ timeout: 2 * BUILD.timeout });

const log = (page: Page) => page.getByRole("log", { name: "Build log" });

test("a template is built with its log live, tagged and deleted", async ({
  page,
  client,
  unique,
  openAs,
}) => {
  const name = unique("web");
  const dialog = page.getByRole("dialog");
  await page.goto("templates");
  await page.getByRole("button", { name: "Build a template" }).click();
  await dialog.getByLabel("Name", { exact: true }).fill(name);
  await dialog
    .getByRole("textbox", { name: "Dockerfile" })
    .fill(
      `FROM template://base\nCOPY history.ts /srv/\nRUN seq 20000; printf '\\033[31m<b>${name}</b>\\033[0m\\n'`,
    );
  const buffer = execFileSync("tar", ["-C", import.meta.dirname, "-c", "history.ts"]);
  await dialog
    .getByLabel("Context")
    .setInputFiles({ name: "context.tar", mimeType: "application/x-tar", buffer });
  await dialog.getByText("More options").click();
  await dialog.getByLabel("Memory (MiB)").fill("256");
  await review(page, "template-build-dialog");
  await dialog.getByRole("button", { name: "Build", exact: true }).click();

  await expect(page.getByText("Building", { exact: true })).toBeVisible();
  await expect(log(page).getByText(`<b>${name}</b>`, { exact: true })).toBeInViewport(BUILD);
  expect(await countElements(page)).toBeLessThan(1000);
  await expect(page.getByText("Ready", { exact: true })).toBeVisible(BUILD);
  await review(page, "template-build");
  await log(page).press("Home");
  await expect(log(page)).toContainText("RUN seq 20000");
  await page.getByRole("button", { name: "Go to the end" }).click();
  await expect(log(page).getByText(`<b>${name}</b>`, { exact: true })).toBeInViewport();

  const build = page.url().split("/").at(-1);
  await page.getByRole("link", { name }).click();
  await page.getByRole("button", { name: `Actions for ${build}` }).click();
  await page.getByRole("menuitem", { name: "Add a tag" }).click();
  await page.keyboard.type("v1\n");
  await expect(page.getByRole("cell", { name: /v1/ })).toBeVisible();
  await review(page, "template");
  await page.getByRole("button", { name: `Actions for ${build}` }).click();
  await page.getByRole("menuitem", { name: "Remove the tag latest" }).click();
  await dialog.getByRole("button", { name: "Remove" }).click();
  await expect(dialog).toBeHidden();
  expect(await client.templates.get(name)).toMatchObject({ memory_mib: 256 });
  expect((await client.templates.get(name)).tags).toEqual({ v1: build });

  await expect(page.getByText(`coppice create --template ${name}:v1`)).toBeVisible();

  const reader = await openAs((await client.keys.create({ scopes: ["read"], ttl_s: 600 })).secret);
  await reader.goto(`templates/${name}`);
  await expect(reader.getByRole("cell", { name: /v1/ })).toBeVisible();
  await expect(reader.getByRole("button", { name: /Build|actions/i })).toHaveCount(0);

  await page.goto("templates");
  await expect(page.getByRole("link", { name })).toBeVisible();
  await review(page, "templates");
  await page.getByRole("button", { name: `Actions for ${name}` }).click();
  await page.getByRole("menuitem", { name: "Delete" }).click();
  await expect(dialog).toContainText("are lost");
  await dialog.getByRole("button", { name: "Delete" }).click();
  await expect(page.getByRole("link", { name })).toBeHidden();
});

test("a build shows its output while it runs, can be stopped, and says why it failed", async ({
  page,
  client,
  unique,
}) => {
  const name = unique("stuck");
  const dockerfile = "FROM template://base\nRUN echo waiting; sleep infinity";
  const build = await client.builds.create(name, { dockerfile, memory_mib: 256, network: {} });
  try {
    await page.goto(`builds/${build.id}`);
    await expect(log(page).getByText("waiting", { exact: true })).toBeVisible(BUILD);
    await page.getByRole("button", { name: "Stop" }).click();
    await page.getByRole("button", { name: "Stop the build" }).click();
    await expect(page.getByText("The build was cancelled")).toBeVisible();
    await review(page, "template-build-cancelled");

    const failing = await client.builds.create(name, {
      dockerfile: "FROM template://base\nRUN echo oops; exit 7",
      memory_mib: 256,
      network: {},
    });
    await page.goto(`builds/${failing.id}`);
    await expect(page.getByRole("alert")).toContainText(/The build failed.*oops/s, BUILD);
    await review(page, "template-build-failed");
  } finally {
    await client.builds.cancel(build.id);
    await client.templates.delete(name);
  }
});
