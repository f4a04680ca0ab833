import { readFile } from "node:fs/promises";
import { OutputDecoder } from "../src/sandbox/output/decoder";
import { expect, review, test } from "./fixtures";
import { pick, screenOf, sh, submit, typeLine } from "./guest";

test("a terminal survives a reload", { tag: "@brief" }, async ({ page, shared }) => {
  await page.goto(`sandboxes/${shared.id}/terminal`);
  // The output asks the terminal what it is. The replay after the reload must not answer again.
  await typeLine(
    page,
    String.raw`n=41; printf '\e[c'; read -rsd c; printf '\e[38;2;200;80;0m%s\e[0m\n' set-$n`,
  );
  await expect(screenOf(page)).toContainText("set-41");

  await page.reload();
  await expect(screenOf(page)).toContainText("set-41");
  await typeLine(page, "echo still-$((n + 1))");
  await expect(screenOf(page)).toContainText("still-42");
  await expect(screenOf(page)).not.toContainText("not found");

  await typeLine(page, "exit 3");
  await expect(page.getByText("Ended · Exit 3")).toBeVisible();
});

test("a terminal follows the window, and lets the keyboard out", async ({ page, shared }) => {
  await page.goto(`sandboxes/${shared.id}/terminal`);
  await typeLine(page, "ls --color /; echo wide-$(($(stty size | cut -d' ' -f2) > 100))");
  await expect(screenOf(page)).toContainText("wide-1");
  await review(page, "terminal");

  await page.keyboard.press("Escape");
  await page.keyboard.press("Shift+Tab");
  await expect(page.getByRole("button", { name: "Turn on screen reader support" })).toBeFocused();

  const first = page.url();
  await page.getByRole("button", { name: "New terminal" }).click();
  await expect(page).not.toHaveURL(first);
  await expect(
    page.getByRole("navigation", { name: "Open terminals" }).getByRole("link"),
  ).toHaveCount(2);
  for (const url of [page.url(), first]) {
    await page.goto(url);
    await page.getByRole("button", { name: "Close this terminal" }).click();
    await submit(page, "Close the terminal");
    await expect(page.getByText("Ended · Signal 9")).toBeVisible();
  }
});

test("a terminal goes on after a suspend, and is no step until it is asked for", async ({
  page,
  client,
  create,
}) => {
  const sandbox = await create({ timeline: 10 });
  await page.goto(`sandboxes/${sandbox.id}/terminal`);
  await expect(page.getByText("No terminal is open")).toBeVisible();
  expect(await client.sandboxes.timeline(sandbox.id).all()).toEqual([]);
  await page.getByRole("button", { name: "Open a terminal" }).click();
  await typeLine(page, "n=1; echo before-$n");
  await expect(screenOf(page)).toContainText("before-1");

  await client.sandboxes.suspend(sandbox.id);
  await page.reload();
  await expect(page.getByText("Waiting for the sandbox to run")).toBeVisible();
  await expect(screenOf(page)).toContainText("before-1");

  await page.getByRole("button", { name: "Resume", exact: true }).click();
  await expect(page.getByText("Waiting for the sandbox to run")).toBeHidden();
  await typeLine(page, "echo after-$n");
  await expect(screenOf(page)).toContainText("after-1");
  expect((await screenOf(page).innerText()).match(/before-1/g)).toHaveLength(1);
});

test("a command's output streams", { tag: "@brief" }, async ({ page, client, shared, unique }) => {
  const gate = `/tmp/${unique("gate")}`;
  await page.goto(`sandboxes/${shared.id}/commands`);
  await page
    .getByLabel("Command to run")
    .fill(`echo '<b>'one-$?; until [ -e ${gate} ]; do sleep .2; done; echo two-$?; exit 7`);
  await page.keyboard.press("Enter");
  const command = page.getByRole("region", { name: "Command", exact: true });
  await expect(screenOf(page)).toContainText("<b>one-0");
  await expect(command.getByText("Running")).toBeVisible();

  await client.files.write(shared.id, gate, "");
  await expect(screenOf(page)).toContainText("two-0");
  await expect(command.getByText("Exit 7", { exact: true })).toBeVisible();
});

test("the list of commands follows an agent, and stops when one is chosen", async ({
  page,
  client,
  create,
}) => {
  const sandbox = await create();
  await page.goto(`sandboxes/${sandbox.id}/commands`);
  await expect(page.getByText("No commands yet")).toBeVisible();
  await sh(client, sandbox, "echo first-$?");
  await expect(screenOf(page)).toContainText("first-0");
  await client.commands.run(sandbox.id, { command: "cat /missing", wait_s: 60 });
  await sh(client, sandbox, "ls --color -l /");
  await expect(screenOf(page)).toContainText("usr");
  await review(page, "commands");

  await page.getByRole("link", { name: /echo first/ }).click();
  await client.commands.start(sandbox.id, { command: "sleep 1000" });
  await expect(page.getByRole("link", { name: /sleep 1000/ })).toBeVisible();
  await expect(screenOf(page)).toContainText("first-0");
  const download = page.waitForEvent("download");
  await pick(page, "Actions for this command", "Download the output");
  expect(await readFile(await (await download).path(), "utf8")).toBe("first-0\n");

  await page.getByRole("link", { name: "Follow the latest" }).click();
  await page.getByRole("button", { name: "Interrupt" }).click();
  await expect(page.getByRole("link", { name: /sleep 1000.*Signal 2/ })).toBeVisible();
});

test("control sequences make no link, set no title and do not hang the tab", async ({
  page,
  client,
  shared,
}) => {
  const repeats = [..."bILMSTZ"].map((final) => String.raw`x\e[2147483647${final}`).join("");
  const link = String.raw`\e]8;;https://example.test\e\\label\e]8;;\e\\`;
  await sh(client, shared, String.raw`printf '${repeats}\e]0;renamed\a${link}\nreached-%s\n' end`);
  await page.goto(`sandboxes/${shared.id}/commands`);
  await expect(screenOf(page)).toContainText("reached-end");
  await expect(screenOf(page).locator("[class*=underline]")).toHaveCount(0);
  await expect(page).not.toHaveTitle(/renamed/);
});

test("a command that prints without end takes bounded memory, and can be stopped", async ({
  page,
  client,
  create,
}) => {
  const sandbox = await create();
  const { id } = await client.commands.start(sandbox.id, {
    command: `yes ${"endless-".repeat(10)}`,
  });
  const devtools = await page.context().newCDPSession(page);
  let received = 0;
  devtools.on("Network.dataReceived", ({ dataLength }) => {
    received += dataLength;
  });
  await devtools.send("Network.enable");
  await page.goto(`sandboxes/${sandbox.id}/commands/${id}`);

  async function retainedAfter(mib: number): Promise<number> {
    await expect
      .poll(() => received >> 20, { timeout: test.info().timeout })
      .toBeGreaterThanOrEqual(mib);
    await devtools.send("HeapProfiler.collectGarbage");
    const { usedSize, backingStorageSize } = await devtools.send("Runtime.getHeapUsage");
    return usedSize + backingStorageSize;
  }
  const early = await retainedAfter(16);
  const late = await retainedAfter((received >> 20) + 40);
  expect(late - early).toBeLessThan(16 << 20);
  expect(await page.locator("*").count()).toBeLessThan(1500);

  await page.getByRole("button", { name: "Interrupt" }).click();
  await expect(page.getByRole("link", { name: /Signal 2/ })).toBeVisible();
});

test("output goes on from the same byte after the tab was hidden, and after an outage", async ({
  page,
  client,
  shared,
}) => {
  const { id } = await client.commands.start(shared.id, { command: "cat", stdin_open: true });
  const print = (line: string, close = false) =>
    client.commands.writeStdin(shared.id, id, `${line}\n`, { close });
  const setHidden = (value: boolean) =>
    page.evaluate((value) => {
      Object.defineProperty(document, "hidden", { value, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
    }, value);
  const stream = `**/commands/${id}/events*`;
  await page.goto(`sandboxes/${shared.id}/commands/${id}`);
  await print("one");
  await expect(screenOf(page)).toContainText("one");

  const closed = page.waitForEvent("requestfailed", (request) => request.url().includes(id));
  await setHidden(true);
  await closed;
  await print("two");
  await page.route(stream, (route) => route.abort());
  await setHidden(false);
  await expect(page.getByRole("alert")).toContainText("cannot be reached");

  await page.unroute(stream);
  await print("three", true);
  await expect(screenOf(page)).toHaveText("onetwothree");
});

test("a command that ignores an interrupt is killed, and a screen reader gets its output", async ({
  page,
  client,
  shared,
}) => {
  const { id } = await client.commands.start(shared.id, {
    command: "trap '' INT; echo ready-$?; sleep 1000",
  });
  await page.goto(`sandboxes/${shared.id}/commands/${id}`);
  await expect(screenOf(page)).toContainText("ready-0");
  await page.getByRole("button", { name: "Turn on screen reader support" }).press("Enter");
  await expect(page.getByRole("listitem").filter({ hasText: "ready-0" })).toHaveCount(1);

  await page.getByRole("button", { name: "Interrupt" }).click();
  await pick(page, "Actions for this command", "Kill");
  await submit(page, "Kill");
  await expect(page.getByRole("region", { name: "Command", exact: true })).toContainText(
    "Signal 9",
  );
});

test.describe(() => {
  test.use({ hasTouch: true, isMobile: true, viewport: { width: 390, height: 844 } });

  test("a phone has buttons for the keys that its keyboard lacks", async ({ page, shared }) => {
    await page.goto(`sandboxes/${shared.id}/terminal`);
    await typeLine(page, "(echo waits-$?; exec sleep 1000)");
    await expect(screenOf(page)).toContainText("waits-0");
    await page.getByRole("button", { name: "Ctrl-C" }).tap();
    await expect(screenOf(page)).toContainText("^C");
    await typeLine(page, "exit");
    await expect(page.getByText("Ended · Exit 130")).toBeVisible();
  });
});

test("endless accents cannot grow one cell, however they are split", () => {
  const bytes = Buffer.from(`e${"\u0301".repeat(1000)} cafe\u0301 \u{1f469}\u200d\u{1f4bb}`);
  for (const size of [1, 7, bytes.length]) {
    const decoder = new OutputDecoder();
    let text = "";
    for (let at = 0; at < bytes.length; at += size)
      text += decoder.decode(bytes.subarray(at, at + size));
    expect(text).toBe(`e${"\u0301".repeat(16)} cafe\u0301 \u{1f469}\u200d\u{1f4bb}`);
  }
});
