import type { Page } from "@playwright/test";
import { ruleToAllow } from "../src/sandbox/network/rules";
import { consoleUrl, patience } from "./environment";
import { expect, review, test } from "./fixtures";
import { pick, screenOf, sh, submit, typeLine } from "./guest";

const tab = (page: Page, name: string) =>
  page.getByRole("navigation", { name: "Sandbox", exact: true }).getByRole("link", { name });

test("the overview charts CPU and memory, and a name in the URL gives way to the id", async ({
  page,
  client,
  create,
  unique,
}) => {
  const sandbox = await create({ name: unique("web"), labels: { team: "search" } });
  await sh(client, sandbox, "head -c 40M /dev/urandom | md5sum");
  await expect
    .poll(async () => (await client.sandboxes.metricSeries(sandbox.id).all()).length)
    .toBeGreaterThan(3);
  await page.goto(`sandboxes/${sandbox.name}?range=1h`);
  await expect(page).toHaveURL(new RegExp(`/${sandbox.id}\\?range=1h$`));
  await expect(page.locator("canvas")).toHaveCount(4);
  await expect(page.getByText(/^Its own/).locator("..")).toContainText(/\d MiB/);
  await expect(page.getByRole("listitem").filter({ hasText: "Running" })).toBeVisible();
  await review(page, "sandbox-overview");

  await page.goto("sandboxes/no-such-sandbox");
  await expect(page.getByRole("heading", { name: "Not found" })).toBeVisible();
});

test("a refused host is allowed in a click", async ({ page, client, create }) => {
  // An allowed name gets a synthetic address, so none of these lookups leaves the host.
  const sandbox = await create({
    network: { allow: ["kept.example.test"], deny: ["denied.example.test"] },
  });
  await sh(
    client,
    sandbox,
    "for name in a.example.test denied.example.test public kept.example.test; do getent ahostsv4 $name; done; true",
  );
  await page.goto(`sandboxes/${sandbox.id}/network`);
  const log = page.getByRole("table", { name: "Network log" });
  await expect(log.getByText("public", { exact: true })).toBeVisible();
  await expect(log.getByRole("button")).toHaveCount(1);
  await review(page, "network");

  // A new host must not move the button that the pointer is on.
  const allow = log.getByRole("button", { name: "Allow a.example.test" });
  await allow.hover();
  const polled = page.waitForResponse(
    async (response) =>
      response.url().endsWith("/network/log") &&
      (await response.text()).includes("late.example.test"),
  );
  await sh(client, sandbox, "getent ahostsv4 late.example.test; true");
  await polled;
  await page.waitForResponse("**/network/log");
  await expect(log.getByRole("button")).toHaveCount(1);
  await allow.click();
  await expect(log.getByText("Added")).toBeVisible();
  await page.mouse.move(0, 0);
  await expect(log.getByText("late.example.test")).toBeVisible();
  await sh(client, sandbox, "getent ahostsv4 a.example.test");

  await page.getByRole("button", { name: "Remove kept.example.test" }).click();
  await submit(page, "Remove");
  await page.getByLabel("Kind of rule").selectOption("deny");
  await page.getByLabel("Rule", { exact: true }).fill("*.ads.example.test");
  await page.keyboard.press("Enter");
  await expect(page.getByRole("button", { name: "Remove *.ads.example.test" })).toBeVisible();
  expect((await client.sandboxes.get(sandbox.id)).network).toMatchObject({
    allow: ["a.example.test"],
    deny: ["denied.example.test", "*.ads.example.test"],
  });

  await page.getByRole("button", { name: "Edit as JSON" }).click();
  await page.getByRole("textbox", { name: "Policy" }).fill('{"alow": []}');
  await page.getByRole("button", { name: "Save" }).click();
  await expect(page.getByRole("dialog").getByRole("alert")).toContainText("alow");
  await page.getByRole("textbox", { name: "Policy" }).fill("{}");
  await submit(page, "Save");
  await expect(page.getByText("it can reach nothing")).toBeVisible();
});

test("a click allows one host, whatever name the guest chose", { tag: "@brief" }, () => {
  const at = "2026-01-01T00:00:00Z";
  const refused = {
    outcome: "refused",
    detail: "no rule in `allow` matches it",
    count: 1,
    first_at: at,
    last_at: at,
  };
  const rule = (host: string, port: number | null = null, protocol = "tcp") =>
    ruleToAllow({ ...refused, host, port, protocol })?.rule;
  expect([
    rule("a.test"),
    rule("a.test", 443),
    rule("a.test", 22),
    rule("a.test", 443, "udp"),
    rule("192.0.2.1", 80),
  ]).toEqual(["a.test", "a.test", "a.test:22", "a.test:443", "192.0.2.1:80"]);
  for (const host of ["public", "public.", "*.test", "0.0.0.0/0", "a.test:22", "a.test\npublic"]) {
    expect([rule(host), rule(host, 443)], host).toEqual([undefined, undefined]);
  }
  expect(rule("192.0.2.1")).toBeUndefined();
});

test("settings change only what was touched", async ({ page, client, create, unique }) => {
  const sandbox = await create({ timeline: 20, env: { OLD: "1", KEPT: "2" } });
  await page.goto(`sandboxes/${sandbox.id}/settings`);
  await page.getByRole("button", { name: "Edit the lifetime" }).click();
  await page.getByLabel("Suspend when idle for").selectOption({ label: "15 min" });
  await review(page, "lifetime");
  await submit(page, "Save");
  expect(await client.sandboxes.get(sandbox.id)).toMatchObject({
    idle_suspend_s: 900,
    expires_at: sandbox.expires_at,
  });

  await page.getByRole("button", { name: "Edit the lifetime" }).click();
  await page.getByLabel("Count the 1 h from now").check();
  await submit(page, "Save");
  expect((await client.sandboxes.get(sandbox.id)).expires_at).not.toBe(sandbox.expires_at);
  await review(page, "settings");

  await page.getByRole("button", { name: "Edit history and recovery" }).click();
  await page.getByLabel("Steps to keep").fill("");
  await expect(page.getByRole("dialog")).toContainText("All its steps are lost");
  await submit(page, "Save");

  await page.getByRole("button", { name: "Edit the variables" }).click();
  await client.sandboxes.update(sandbox.id, { env: { MEANWHILE: "3" } });
  await page.getByRole("button", { name: "Remove OLD" }).click();
  await submit(page, "Save");

  const name = unique("renamed");
  await page.getByRole("button", { name: "Edit the name and labels" }).click();
  await page.getByLabel("Name", { exact: true }).fill(name);
  await submit(page, "Save");
  await expect(page.getByRole("heading", { level: 1 })).toHaveText(name);
  const { timeline, env, labels } = await client.sandboxes.get(sandbox.id);
  expect({ timeline, env, labels }).toEqual({
    timeline: null,
    env: { KEPT: "2", MEANWHILE: "3" },
    labels: sandbox.labels,
  });
});

test("no tab wakes a sandbox that a timer suspended", async ({ page, client, create }) => {
  const sandbox = await create();
  await sh(client, sandbox, "echo kept-$? | tee notes.txt");
  await client.sandboxes.update(sandbox.id, { ttl_s: 1, on_ttl: "suspend" });
  await page.goto(`sandboxes/${sandbox.id}`);
  await expect(page.getByText("This sandbox was suspended")).toBeVisible();

  await tab(page, "Commands").click();
  await expect(screenOf(page)).toContainText("kept-0");
  await tab(page, "Files").click();
  await page.getByRole("link", { name: "notes.txt" }).click();
  await expect(page.getByText("kept-0")).toBeVisible();
  for (const [name, text] of [
    ["Terminal", "to open a terminal"],
    ["Ports", "to serve its ports"],
    ["Network", "No traffic yet"],
  ] as const) {
    await tab(page, name).click();
    await expect(page.getByText(text)).toBeVisible();
  }
  expect(await client.sandboxes.get(sandbox.id)).toMatchObject({
    state: "suspended",
    reason: { code: "ttl" },
  });
  const events = await client.events.list({ sandbox: sandbox.id, from: sandbox.created_at }).all();
  expect(events.filter(({ type }) => type === "sandbox.resuming")).toEqual([]);
});

test("a failed sandbox says why, and can be rolled back or restarted", async ({
  page,
  client,
  create,
}) => {
  const sandbox = await create();
  const crash = () =>
    client.commands.start(sandbox.id, { command: "sleep 1; echo c >/proc/sysrq-trigger" });
  await client.files.write(sandbox.id, "/root/state", "saved");
  const snapshot = await client.sandboxes.snapshot(sandbox.id, { ttl_s: 600 });
  await client.files.write(sandbox.id, "/root/state", "later");
  await page.goto(`sandboxes/${sandbox.id}`);
  await crash();
  await expect(page.getByRole("alert")).toContainText("Linux crashed inside the sandbox");
  await review(page, "sandbox-failed");

  await page.getByRole("link", { name: "Browse its files" }).click();
  await page.getByRole("link", { name: "state" }).click();
  await expect(page.getByText("later", { exact: true })).toBeVisible();
  await page.getByRole("link", { name: "See what to do" }).click();
  await page.getByRole("button", { name: "Roll back" }).click();
  await expect(page.getByRole("dialog")).toContainText("is lost for good");
  await submit(page, "Roll back");
  expect(await sh(client, sandbox, "cat state")).toBe("saved");
  await expect(page.getByRole("alert")).toHaveCount(0);

  await client.files.write(sandbox.id, "/root/state", "newest");
  await crash();
  await page.getByRole("button", { name: "Restart from disk" }).click();
  await page.getByRole("button", { name: "Restart", exact: true }).click();
  await expect(page.getByRole("alert")).toHaveCount(0, { timeout: test.info().timeout });
  expect(await sh(client, sandbox, "cat state")).toBe("newest");
  await client.snapshots.delete(snapshot.id);
});

test.describe(() => {
  test.use({ otherOrigins: /^https?:\/\/8123-/ });

  test("a port's page is previewed on another origin", async ({ page, client, create }) => {
    const sandbox = await create();
    await page.goto(`sandboxes/${sandbox.id}/ports`);
    await expect(page.getByText("Nothing is listening")).toBeVisible();

    await client.files.write(
      sandbox.id,
      "/srv/index.html",
      '<h1>Hello</h1><script src="app.js"></script>',
    );
    await client.files.write(
      sandbox.id,
      "/srv/app.js",
      `let parentIs = "open";
       try { parent.localStorage.length } catch { parentIs = "closed" }
       document.body.append("The console is " + parentIs);`,
    );
    await client.commands.start(sandbox.id, {
      command: "python3 -m http.server 8123 --bind 127.0.0.1",
      cwd: "/srv",
    });
    await sh(client, sandbox, "until (: </dev/tcp/127.0.0.1/8123) 2>/dev/null; do sleep .5; done");
    await page.getByRole("button", { name: "Look for ports again" }).click();
    await page.getByRole("link", { name: "8123" }).click();
    const preview = page.frameLocator("iframe").locator("body");
    await expect(preview).toContainText("The console is closed");
    expect(page.url()).not.toContain("token");
    await review(page, "ports");

    await page.getByLabel("Path").fill("//app.js");
    await page.keyboard.press("Enter");
    await expect(preview).toContainText("let parentIs");

    await pick(page, "Settings of this port", "Make it public");
    await submit(page, "Make it public");
    await expect(page.getByRole("link", { name: "8123 Public" })).toBeVisible();
    expect((await client.sandboxes.get(sandbox.id)).public_ports).toEqual([8123]);
    await pick(page, "Settings of this port", "Make it private");
    await submit(page, "Make it private");
    expect((await client.sandboxes.get(sandbox.id)).public_ports ?? []).toEqual([]);

    await pick(page, "Settings of this port", "Send localhost as the host");
    await expect.poll(async () => (await client.sandboxes.get(sandbox.id)).rewrite_host).toBe(true);

    // The preview gets a new token, and every other one ends.
    const { token } = await client.sandboxes.portUrl(sandbox.id, 8123);
    await pick(page, "Settings of this port", "Revoke all tokens");
    await submit(page, "Revoke");
    await expect(client.sandboxes.request(sandbox.id, 8123, token, "/")).rejects.toMatchObject({
      code: "unauthorized",
    });
    await expect(preview).toContainText("let parentIs");
  });
});

async function createLink(page: Page, access: string, description: string): Promise<string> {
  await page.getByRole("button", { name: "Share" }).click();
  await page.getByRole("radio", { name: access }).check();
  await page.getByLabel("Who it is for").fill(description);
  await page.getByRole("button", { name: "Create a link" }).click();
  return page.getByRole("dialog").locator("pre").innerText();
}

test("a link with a terminal works until it is revoked", { tag: "@brief" }, async ({
  page,
  shared,
  openAs,
  unique,
}) => {
  const description = unique("colleague");
  await page.goto(`sandboxes/${shared.id}/settings`);
  const link = await createLink(page, "With its terminal", description);
  const colleague = await openAs(null);
  await colleague.goto(link);
  await tab(colleague, "Terminal").click();
  await typeLine(colleague, "echo shared-$((6 * 7)); exit");
  await expect(screenOf(colleague)).toContainText("shared-42");
  expect(colleague.url()).not.toContain("shr_");
  await expect(
    colleague.getByRole("button", { name: /^(Share|Delete|Branch|Suspend)$/ }),
  ).toHaveCount(0);

  await page.getByRole("button", { name: `Revoke ${description}` }).click();
  await submit(page, "Revoke");
  await expect(colleague.getByText(/expired|revoked/).first()).toBeVisible();
  await expect(screenOf(colleague)).toHaveCount(0);
});

test("a read-only link watches, and changes nothing", async ({ page, client, create, openAs }) => {
  const sandbox = await create();
  await client.files.write(sandbox.id, "notes.txt", "for reading");
  await page.goto(`sandboxes/${sandbox.id}/terminal`);
  await typeLine(page, "echo owner-$((1 + 1))");
  const link = await createLink(page, "Read-only", "Ada");
  await expect(page.getByRole("button", { name: "Revoke Ada" })).toBeVisible();
  await review(page, "share");

  const colleague = await openAs(null);
  const changes: string[] = [];
  colleague.on("request", (request) => {
    if (request.method() !== "GET" && !request.url().endsWith("/sign-in"))
      changes.push(request.url());
  });
  await colleague.goto(link);
  await expect(colleague.locator("canvas")).toHaveCount(4);
  await review(colleague, "shared-view");
  await tab(colleague, "Terminal").click();
  await expect(screenOf(colleague)).toContainText("owner-2");
  await typeLine(colleague, "touch typed");
  await tab(colleague, "Files").click();
  await colleague.getByRole("link", { name: "notes.txt" }).click();
  await expect(colleague.getByText("for reading")).toBeVisible();
  const controls = colleague.getByRole("button", { name: /^(Save|Run|Add|Edit|Share|Upload)/ });
  for (const [name, text] of [
    ["Files", "notes.txt"],
    ["Commands", "1 command"],
    ["Network", "No traffic yet"],
    ["Settings", "Lifetime"],
  ] as const) {
    await tab(colleague, name).click();
    await expect(colleague.getByText(text).first()).toBeVisible();
    await expect(controls).toHaveCount(0);
  }
  await expect(tab(colleague, "Ports")).toHaveCount(0);
  expect(changes).toEqual([]);
});

test("a link that expires ends the page that is open", async ({ client, shared, openAs }) => {
  const colleague = await openAs(null);
  const { code } = await client.sandboxes.share(shared.id, { ttl_s: 20 * patience });
  await colleague.goto(new URL(`sandboxes/${shared.id}#code=${code}`, consoleUrl).href);
  await expect(colleague.getByRole("heading", { level: 1, name: shared.name ?? "" })).toBeVisible();
  await expect(colleague.getByText(/expired/).first()).toBeVisible({
    timeout: test.info().timeout,
  });
});

test("a suspended sandbox is resized, and a deleted one keeps its history", async ({
  page,
  client,
  create,
}) => {
  const sandbox = await create({ history_s: 600 });
  await sh(client, sandbox, "echo kept-$? | tee notes.txt");
  await client.sandboxes.suspend(sandbox.id);
  await page.goto(`sandboxes/${sandbox.id}/settings`);
  await page.getByRole("button", { name: "Edit the size" }).click();
  await expect(page.getByRole("dialog")).toContainText("are lost");
  await page.getByLabel("Memory (MiB)").fill("320");
  await page.getByRole("button", { name: "Restart", exact: true }).click();
  await expect(page.getByRole("dialog")).toBeHidden({ timeout: test.info().timeout });
  expect(await client.sandboxes.get(sandbox.id)).toMatchObject({
    state: "running",
    memory_mib: 320,
  });

  await client.sandboxes.delete(sandbox.id);
  await expect(page.getByText("can still be read")).toBeVisible();
  await expect(page.getByRole("button", { name: /^(Edit|Share|Delete)/ })).toHaveCount(0);
  await tab(page, "Commands").click();
  await expect(screenOf(page)).toContainText("kept-0");
  await tab(page, "Files").click();
  await expect(page.getByRole("link", { name: "notes.txt" })).toBeVisible();
  await client.sandboxes.update(sandbox.id, { history_s: null });
  await page.goto(`sandboxes/${sandbox.id}`);
  await expect(page.getByText("Only its record is left")).toBeVisible();
});
