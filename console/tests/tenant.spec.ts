/** The pages of secrets, keys and webhooks. */

import { createHmac } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingHttpHeaders } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import { Client, UnauthorizedError } from "@coppice/sdk";
import type { Page } from "@playwright/test";
import { apiUrl, openAddress } from "./environment";
import { expect, review, test } from "./fixtures";

const press = (page: Page, name: string) =>
  page.getByRole("dialog").getByRole("button", { name, exact: true }).click();

async function choose(page: Page, row: string, action: string) {
  await page.getByRole("button", { name: `Actions for ${row}` }).click();
  await page.getByRole("menuitem", { name: action }).click();
}

test("a secret is stored, replaced and deleted, and never shown", async ({
  page,
  client,
  unique,
}) => {
  const name = unique("TOKEN");
  const value = unique("value");
  const stored = async () => (await client.secrets.list().all()).find((it) => it.name === name);
  await page.goto("secrets");
  await page.getByRole("button", { name: "New secret" }).click();
  await page.getByLabel("Name").fill(name);
  await page.getByLabel("Value").fill(value);
  await page.getByLabel("Hosts").fill("a.example.test b.example.test");
  await review(page, "secrets-create");
  await press(page, "Save");
  await expect(page.getByRole("row", { name })).toContainText("a.example.test, b.example.test");
  expect(await page.content()).not.toContain(value);
  await review(page, "secrets");

  await choose(page, name, "Replace");
  await expect(page.getByRole("dialog")).toContainText("will be lost");
  await page.getByLabel("Value").fill("another");
  await page.getByLabel("Hosts").fill("*");
  await press(page, "Replace");
  await expect(page.getByRole("row", { name })).toContainText("Any host");
  expect(await stored()).toMatchObject({ hosts: ["*"] });

  await choose(page, name, "Delete");
  await press(page, "Delete");
  await expect(page.getByRole("dialog")).toBeHidden();
  expect(await stored()).toBeUndefined();
});

test("a narrow key is made, shown once, and revoked", async ({ page, shared, unique }) => {
  const description = unique("CI");
  await page.goto("keys");
  await page.getByRole("button", { name: "New key" }).click();
  await page.getByLabel("Description").fill(description);
  await page.getByLabel("Access").selectOption("use");
  // A limit that is left empty must not make a key with no limit.
  await page.getByLabel("Reaches").selectOption("labels");
  await press(page, "Create");
  await expect(page.getByRole("alert")).toContainText("labels");
  await page.getByLabel("Reaches").selectOption("sandbox");
  await page.getByLabel("Sandbox", { exact: true }).fill(shared.name ?? "");
  await review(page, "keys-create");
  await press(page, "Create");

  const secret = await page.getByText(/^cop_/).innerText();
  const narrow = new Client({ url: apiUrl, apiKey: secret });
  const key = await narrow.keys.current();
  expect(key).toMatchObject({ description, scopes: ["read", "use"], sandbox: shared.id });
  await review(page, "keys-created");
  await press(page, "Done");
  await expect(page.getByRole("row", { name: description })).toContainText(shared.id);
  expect(await page.content()).not.toContain(secret);
  await review(page, "keys");

  await choose(page, description, "Revoke");
  await press(page, "Revoke");
  await expect(page.getByRole("dialog")).toBeHidden();
  await expect(page.getByRole("row", { name: description })).toBeHidden();
  await expect(narrow.keys.current()).rejects.toThrow(UnauthorizedError);
});

test("a webhook is made, shows its deliveries, and is deleted", { tag: "@isolated" }, async ({
  page,
  client,
  create,
  labels,
  unique,
}) => {
  let status = 500;
  const received: { headers: IncomingHttpHeaders; body: string }[] = [];
  await using receiver = createServer(async (request, response) => {
    received.push({ headers: request.headers, body: await text(request) });
    response.writeHead(status, { connection: "close" }).end();
  });
  await once(receiver.listen(0, openAddress), "listening");
  const { port } = receiver.address() as AddressInfo;

  const description = unique("Billing");
  await page.goto("webhooks");
  await expect(page.getByText("No webhooks yet")).toBeVisible();
  await review(page, "webhooks-empty");
  await page.getByRole("button", { name: "New webhook" }).click();
  await page.getByLabel("URL").fill(`http://${openAddress}:${port}/events`);
  await page.getByLabel("Description").fill(description);
  await page.getByLabel("Send all events").uncheck();
  await page.getByLabel("sandbox.running").check();
  await page.getByRole("button", { name: "Add" }).click();
  await page.keyboard.type("case");
  await page.getByLabel("Value 1").fill(labels.case ?? "");
  await review(page, "webhooks-create");
  await press(page, "Create");
  const secret = await page.getByText(/^whsec_/).innerText();
  await press(page, "Done");

  const sandbox = await create();
  await expect(page.getByRole("row", { name: description })).toContainText("Failing");
  await review(page, "webhooks");
  await page.getByRole("link", { name: description }).click();
  await expect(page.getByRole("row", { name: "Failed" }).first()).toContainText("500");
  await review(page, "webhook");
  await page.getByRole("button", { name: "Retry now" }).click();
  status = 204;
  await page.getByRole("radio", { name: "Delivered" }).check();
  await expect(page.locator("tbody tr")).toHaveText([new RegExp(`Delivered.*${sandbox.id}`)]);

  const [{ headers, body }] = received as [(typeof received)[number]];
  const signature = createHmac("sha256", Buffer.from(secret.replace("whsec_", ""), "base64"))
    .update(`${headers["webhook-id"]}.${headers["webhook-timestamp"]}.${body}`)
    .digest("base64");
  expect(headers["webhook-signature"]).toBe(`v1,${signature}`);

  await page.getByRole("button", { name: "Edit" }).click();
  await page.getByLabel("Send all events").check();
  await press(page, "Save");
  await page.getByRole("button", { name: "Disable" }).click();
  await press(page, "Disable");
  await expect(page.getByRole("button", { name: "Enable" })).toBeVisible();
  expect(await client.webhooks.list().all()).toMatchObject([{ events: [], enabled: false }]);

  await page.getByRole("button", { name: "Delete" }).click();
  await press(page, "Delete");
  await expect(page.getByText("No webhooks yet")).toBeVisible();
});
