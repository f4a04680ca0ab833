/** Signing in, what each key is shown, the keyboard, and the loss of the connection. */

import { Client, UnauthorizedError } from "@coppice/sdk";
import type { Page } from "@playwright/test";
import { adminKey, apiUrl } from "./environment";
import { expect, review, test } from "./fixtures";

const heading = (page: Page, name: string) => page.getByRole("heading", { level: 1, name });
const sections = (page: Page) => page.getByRole("navigation", { name: "Main" }).getByRole("link");
const clientFor = (apiKey: string) => new Client({ url: apiUrl, apiKey });

test("a sign-in link works once, and leaves no key behind", { tag: "@brief" }, async ({
  client,
  openAs,
}) => {
  const { code } = await client.keys.createSignInCode();
  const page = await openAs(null);
  await page.goto(`#code=${code}`);
  await expect(heading(page, "Sandboxes")).toBeVisible();
  await expect(page).toHaveURL(/\/console\/sandboxes$/);

  expect(await page.evaluate(() => localStorage.length)).toBe(0);

  const browser = await page.context().newCDPSession(page);
  const { entries } = await browser.send("Page.getNavigationHistory");
  expect(JSON.stringify(entries)).not.toContain(adminKey);

  await page.getByRole("button", { name: "Sign out" }).click();
  expect(await page.evaluate(() => localStorage.length + sessionStorage.length)).toBe(0);
  await page.goto(`sandboxes#code=${code}`);
  await expect(page.getByText("That sign-in link has expired or been used")).toBeVisible();
});

test("a typed key signs in at the same URL, and signing out ends every tab", async ({ openAs }) => {
  const page = await openAs(null);
  await page.goto("secrets");
  await page.getByLabel("API key").fill("cop_wrong");
  await page.keyboard.press("Enter");
  await expect(page.getByRole("alert")).toContainText("That key is wrong");
  await review(page, "sign-in");

  await page.getByLabel("API key").fill(` ${adminKey} `);
  await page.keyboard.press("Enter");
  await expect(heading(page, "Secrets")).toBeVisible();

  const other = await page.context().newPage();
  await other.goto("keys");
  await other.getByRole("button", { name: "Sign out" }).click();
  await expect(heading(page, "Sign in")).toBeVisible();
});

test("a key outlives its tabs only if the user asks to stay signed in", async ({ openAs }) => {
  let page = await openAs(null);
  for (const stay of [false, true]) {
    await page.goto("");
    if (stay) await page.getByLabel("Stay signed in").check();
    await page.getByLabel("API key").fill(adminKey);
    await page.keyboard.press("Enter");
    await expect(heading(page, "Sandboxes")).toBeVisible();
    await page.reload();
    await expect(heading(page, "Sandboxes")).toBeVisible();

    await page.close();
    page = await page.context().newPage();
    await page.goto("");
    await expect(heading(page, stay ? "Sandboxes" : "Sign in")).toBeVisible();
  }
});

test("a sign-in link from another tenant asks first", async ({ page, client }) => {
  const stranger = await client.cluster.keys.create({ tenant: "consoleother", ttl_s: 600 });
  const { code } = await clientFor(stranger.secret).keys.createSignInCode();
  await page.goto(`secrets#code=${code}`);
  await expect(heading(page, "Switch to another key?")).toBeVisible();
  await expect(page.getByText("key of the tenant consoleother")).toBeVisible();
  await review(page, "switch-tenant");
  await page.getByRole("button", { name: "Keep your key" }).click();
  await expect(page.getByText("Admin key")).toBeVisible();

  // An admin reaches that tenant's keys too.
  await page.goto("keys");
  await page.getByLabel("Tenant").selectOption("consoleother");
  await page.getByRole("button", { name: `Actions for ${stranger.id}` }).click();
  await page.getByRole("menuitem", { name: "Revoke" }).click();
  await page.getByRole("dialog").getByRole("button", { name: "Revoke" }).click();
  await expect(page.getByText(`Revoked ${stranger.id}`)).toBeVisible();
  await expect(clientFor(stranger.secret).keys.current()).rejects.toThrow(UnauthorizedError);
});

test("a key is shown only what it may do, until it is revoked", async ({
  client,
  shared,
  openAs,
}) => {
  const key = await client.keys.create({ scopes: ["read"], labels: shared.labels, ttl_s: 600 });
  const page = await openAs(key.secret);
  await page.goto("");
  await expect(page.getByRole("link", { name: shared.name ?? "" })).toBeVisible();
  await expect(sections(page)).toHaveText([
    "Sandboxes",
    "Snapshots",
    "Templates",
    "Volumes",
    "Keys",
  ]);
  await expect(page.getByRole("button", { name: /New sandbox|Actions for/ })).toHaveCount(0);

  for (const path of ["secrets", "webhooks", "cluster/workers", "no-such-page"]) {
    await page.goto(path);
    await expect(heading(page, "Not found")).toBeVisible();
  }
  await review(page, "not-found");

  await client.keys.revoke(key.id);
  await expect(page.getByText("Your key has expired or been revoked")).toBeVisible();
  expect(await page.evaluate(() => localStorage.length)).toBe(0);
});

test("a lost connection is shown, and what was missed appears after it", async ({
  page,
  context,
  client,
  shared,
  unique,
}) => {
  await page.goto(`sandboxes?q=${shared.id}`);
  const row = page.getByRole("row", { name: shared.name ?? "" });
  await expect(row).toBeVisible();

  await context.setOffline(true);
  await expect(page.getByText("Connection lost")).toBeVisible();
  await expect(row).toBeVisible();
  const missed = unique("missed");
  await client.sandboxes.update(shared.id, { labels: { a: missed } });
  await review(page, "connection-lost");

  await context.setOffline(false);
  await expect(page.getByText("Connection lost")).toBeHidden();
  await expect(row).toContainText(missed);
  await client.sandboxes.update(shared.id, { labels: { a: null } });
});

test("a hidden tab closes its stream, and catches up when it is shown", async ({
  page,
  client,
  shared,
  unique,
}) => {
  // Headless Chromium never hides a tab.
  const setHidden = (value: boolean) =>
    page.evaluate((value) => {
      Object.defineProperty(document, "hidden", { value, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
    }, value);
  const opened = page.waitForResponse("**/v1/events");
  await page.goto(`sandboxes?q=${shared.id}`);
  await opened;
  await Promise.all([
    page.waitForEvent("requestfailed", (request) => request.url().endsWith("/v1/events")),
    setHidden(true),
  ]);

  const missed = unique("missed");
  await client.sandboxes.update(shared.id, { labels: { a: missed } });
  await setHidden(false);
  await expect(page.getByRole("row", { name: missed })).toBeVisible();
  await client.sandboxes.update(shared.id, { labels: { a: null } });
});

test("a view that cannot be loaded says why, and can be retried", async ({ page }) => {
  const json = { code: "internal", message: "something broke", retryable: false };
  await page.route("**/v1/secrets", (route) => route.fulfill({ status: 500, json }));
  await page.goto("secrets");
  await expect(page.getByRole("alert")).toContainText(json.message);
  await review(page, "error");
  await page.unrouteAll();
  await page.getByRole("button", { name: "Retry" }).click();
  await expect(page.getByRole("table").or(page.getByText("No secrets yet"))).toBeVisible();
});

test("the keyboard finds a sandbox, and opens and closes its menu and dialogs", async ({
  page,
  shared,
}) => {
  const name = shared.name ?? "";
  await page.goto("keys");
  await expect(heading(page, "Keys")).toBeVisible();
  await page.keyboard.press("g");
  await page.keyboard.type(name);
  await expect(page.getByRole("option", { name })).toBeVisible();
  await review(page, "go-to");
  await page.keyboard.press("Enter");
  await expect(heading(page, name)).toBeVisible();

  await page.setViewportSize({ width: 390, height: 844 });
  await page.goto(`sandboxes/${shared.id}/settings`);
  await expect(page.getByRole("link", { name: "Settings" })).toBeInViewport();
  await review(page, "last-tab");

  await page.goto("sandboxes");
  await expect(heading(page, "Sandboxes")).toBeVisible();
  await page.keyboard.press("/");
  await page.keyboard.type(name);
  await expect(page).toHaveURL(new RegExp(`q=${name}$`));
  const menu = page.getByRole("button", { name: `Actions for ${name}` });
  await menu.press("Enter");
  await expect(page.getByRole("menuitem", { name: "Pause" })).toBeFocused();
  await page.keyboard.press("ArrowUp");
  await page.keyboard.press("Enter");
  const dialog = page.getByRole("dialog", { name: `Delete ${name}?` });
  // A second Enter must not delete it.
  await expect(dialog.getByRole("button", { name: "Cancel" })).toBeFocused();
  await page.keyboard.press("Escape");
  await expect(dialog).toBeHidden();
  await expect(menu).toBeFocused();
});

test("the chosen theme lasts, and a phone's navigation folds away", async ({ page }) => {
  await page.goto("");
  await page.getByRole("button", { name: "Use the dark theme" }).click();
  await page.reload();
  await expect(page.locator("html")).toHaveAttribute("data-theme", "dark");
  await page.getByRole("button", { name: "Use the light theme" }).click();

  await page.setViewportSize({ width: 390, height: 844 });
  await expect(sections(page)).toHaveCount(0);
  await page.getByRole("button", { name: "Menu" }).click();
  await review(page, "navigation");
  await sections(page).getByText("Secrets").click();
  await expect(heading(page, "Secrets")).toBeVisible();
  await expect(sections(page)).toHaveCount(0);
});
