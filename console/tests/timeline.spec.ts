import { readFile } from "node:fs/promises";
import { expect, review, test } from "./fixtures";
import { changedLines, countElements, options, run, savedSteps } from "./history";

/** A page that renders only what is in view stays well under this, whatever it lists. */
const MAX_ELEMENTS = 1500;

const PRICE = `# Prices are in cents.
TAX = 0.20

def total(items, discount=0):
    subtotal = sum(item.price for item in items)
    return round(subtotal * (1 + TAX)) - discount
`;

test("a step shows its command, output and changes, and an undo goes back to it", {
  tag: "@brief",
}, async ({ page, client, create }) => {
  const sandbox = await create({ timeline: 10 });
  await page.goto(`sandboxes/${sandbox.id}/timeline`);
  await expect(page.getByText("No steps yet")).toBeVisible();
  await run(client, sandbox, "echo '<b>42</b>' | tee '/srv/<i>answer'");
  await run(client, sandbox, "rm /srv/*answer; exit 3");

  await expect(options(page, "Steps")).toHaveText([/tee.*Exit 0/, /rm .*Exit 3/]);
  await options(page, "Steps").first().click();
  await expect(page.getByText("<b>42</b>", { exact: true })).toHaveCount(2);
  await expect(options(page, "Paths")).toHaveText([/<i>answer/]);
  await expect(changedLines(page, "added")).toHaveText([/<b>42<\/b>/]);
  await review(page, "timeline-brief");

  await page.getByRole("button", { name: "Undo to here" }).click();
  const dialog = page.getByRole("dialog", { name: "Undo 1 step?" });
  await expect(dialog).toContainText("rm /srv/*answer");
  await dialog.getByRole("button", { name: "Undo" }).click();
  await expect(options(page, "Steps").last()).toContainText("undone");
  expect(await (await client.files.read(sandbox.id, "/srv/<i>answer")).text()).toBe("<b>42</b>\n");
});

test("a branch is made from a step, drawn in the lineage, and compared", async ({
  page,
  client,
  create,
  unique,
}) => {
  const main = await create({ name: unique("checkout"), timeline: 20 });
  await client.files.write(main.id, "/srv/shop/price.py", PRICE);
  await run(
    client,
    main,
    "cd /srv/shop && mkdir tests && echo 'import price' > tests/test_price.py",
  );
  await run(client, main, "cd /srv/shop && grep -n 'subtotal - discount' price.py");
  await run(
    client,
    main,
    "cd /srv/shop && sed -i 's/0.20/0.19/' price.py && echo 'Tax is 19%.' > CHANGES && cat price.py",
  );
  const steps = await savedSteps(client, main);

  await page.goto(`sandboxes/${main.id}/timeline`);
  await expect(options(page, "Steps")).toHaveText([/1 file/, /Exit 1/, /2 files/]);
  await options(page, "Paths").getByText("price.py").click();
  await expect(changedLines(page, "added").locator("mark")).toHaveText(["19"]);
  await review(page, "timeline");
  await page.getByRole("button", { name: "Show only the files" }).click();
  await expect(page.getByRole("heading", { name: "Output" })).toBeHidden();
  await page.getByRole("button", { name: "Show the output and the files" }).click();

  await page.getByRole("listbox", { name: "Steps" }).press("ArrowUp");
  await expect(page).toHaveURL(new RegExp(`step=${steps[1]?.number}$`));
  await expect(page.getByText("No files changed")).toBeVisible();
  await page.getByRole("button", { name: "Branch from here" }).click();
  await page.getByRole("dialog").getByRole("button", { name: "Branch" }).click();
  await expect(page).not.toHaveURL(new RegExp(main.id));
  const branch = await client.sandboxes.update(page.url().split("/").at(-1) ?? "", {
    name: unique("try"),
  });
  await run(
    client,
    branch,
    "cd /srv/shop && sed -i 's/subtotal \\* (1 + TAX)) - discount/(subtotal - discount) * (1 + TAX))/' price.py",
  );
  await savedSteps(client, branch);
  const kept = await client.sandboxes.snapshot(branch.id, { name: unique("fixed"), ttl_s: 600 });

  await page.getByRole("link", { name: "Lineage" }).click();
  await expect(options(page, "Lineage")).toHaveText([
    /mkdir tests/,
    /grep/,
    /Branch, at depth 1.*subtotal/,
    new RegExp(`${kept.name}`),
    new RegExp(`${branch.name}.*You are here`),
    /0\.19/,
    new RegExp(`${main.name}`),
  ]);
  await review(page, "lineage");
  await page.getByRole("checkbox", { name: "Steps" }).uncheck();
  await expect(options(page, "Lineage")).toHaveCount(4);

  await page.getByLabel("Compare with").selectOption(main.id);
  await page.getByRole("link", { name: "Compare" }).click();
  await expect(page.getByRole("region", { name: "From" }).getByRole("listitem")).toHaveText([
    /subtotal/,
  ]);
  await expect(page.getByRole("region", { name: "To" }).getByRole("listitem")).toHaveText([
    /0\.19/,
  ]);
  await options(page, "Paths").getByText("price.py").click();
  await page.getByRole("radio", { name: "Split" }).check();
  await expect(changedLines(page, "added")).toHaveText([/TAX = 0.19/, /- discount$/]);
  await review(page, "compare");
  await page.setViewportSize({ width: 390, height: 844 });

  await expect(page.getByRole("radio", { name: "Split" })).toBeHidden();
  await page.setViewportSize({ width: 1280, height: 800 });
  await page.getByRole("button", { name: "Swap the two sides" }).click();
  await expect(changedLines(page, "removed")).toHaveText([/TAX = 0.19/, /- discount$/]);

  await page.getByRole("button", { name: "Filter" }).click();
  await page.getByLabel("Only under").fill("/srv/shop");
  await page.getByLabel("Leave out").fill("CHANGES");
  await page.keyboard.press("Enter");
  await expect(options(page, "Paths")).toHaveText([/price\.py/]);
  const downloading = page.waitForEvent("download");
  await page.getByRole("button", { name: "Download as a patch" }).click();
  const patch = await readFile(await (await downloading).path(), "utf8");
  expect(patch.match(/^diff --git .*/gm)).toEqual(["diff --git a/price.py b/price.py"]);
  await client.snapshots.delete(kept.id);
});

test("an undo takes back only the steps that it listed, and can be reversed", async ({
  page,
  client,
  create,
  openAs,
}) => {
  const sandbox = await create();
  const log = async () => (await client.files.read(sandbox.id, "/srv/log")).text();
  await page.goto(`sandboxes/${sandbox.id}/timeline`);
  await review(page, "timeline-off");
  await page.getByRole("button", { name: "Turn on the timeline" }).click();
  await expect(page.getByText("No steps yet")).toBeVisible();
  await run(client, sandbox, "echo a >> /srv/log");
  await run(client, sandbox, "echo b >> /srv/log");
  await expect(options(page, "Steps")).toHaveCount(2);

  await page.getByRole("button", { name: "Undo this step" }).click();
  await run(client, sandbox, "echo c >> /srv/log");
  const dialog = page.getByRole("dialog");
  await dialog.getByRole("button", { name: "Undo" }).click();
  await expect(dialog.getByRole("alert")).toContainText("The timeline has changed");
  await expect(dialog.getByRole("listitem")).toHaveText([/echo b/, /echo c/]);
  expect(await log()).toBe("a\nb\nc\n");
  await review(page, "timeline-undo");
  await dialog.getByRole("button", { name: "Undo" }).click();
  await expect(dialog).toBeHidden();
  expect(await log()).toBe("a\n");

  const { id: command } = await client.commands.start(sandbox.id, {
    command: "echo waiting; read",
    stdin_open: true,
  });
  await page.getByRole("button", { name: "Follow the latest" }).click();
  await expect(page.getByText("waiting", { exact: true })).toBeVisible();
  await expect(page.getByText("The command is still running")).toBeVisible();
  await review(page, "timeline-running");
  await client.commands.writeStdin(sandbox.id, command, "\n");
  await expect(page.getByText("No files changed")).toBeVisible();

  await options(page, "Steps").filter({ hasText: "echo c" }).click();
  await page.getByRole("button", { name: "Reverse the undo" }).click();
  await dialog.getByLabel("Take a snapshot of the present first").uncheck();
  await expect(dialog).toContainText("is lost");
  await dialog.getByRole("button", { name: "Roll back" }).click();
  await expect(options(page, "Steps").filter({ hasText: "undone" })).toHaveText([/echo waiting/]);
  await expect(dialog).toBeHidden();
  expect(await log()).toBe("a\nb\nc\n");

  const { secret } = await client.keys.create({
    scopes: ["read"],
    sandbox: sandbox.id,
    ttl_s: 600,
  });
  const reader = await openAs(secret);
  await reader.goto(page.url());
  await expect(changedLines(reader, "added")).toHaveText([/c$/]);
  await expect(reader.getByRole("button", { name: /Undo|Branch/ })).toHaveCount(0);
  await reader.goto(`sandboxes/${sandbox.id}/timeline?step=999`);
  await expect(reader.getByText("There is no such step")).toBeVisible();
});

test("a long command is said to be cut, and volumes are said not to go back", async ({
  page,
  client,
  create,
  unique,
}) => {
  const volume = await client.volumes.create({ name: unique("data") });
  const sandbox = await create({ timeline: 10, volumes: [{ volume: volume.id, path: "/data" }] });
  try {
    await run(client, sandbox, "true");
    await run(client, sandbox, `echo kept > /data/file # ${"é".repeat(600)}`);
    const [, long] = await savedSteps(client, sandbox);
    const cut = page.getByText("A command is cut here");
    await page.goto(`sandboxes/${sandbox.id}/lineage?node=${long?.snapshot}`);
    await expect(cut).toContainText("120 B");
    await page.getByRole("link", { name: "Open" }).click();
    await expect(cut).toContainText("KiB");
    await expect(page.getByText("Volumes are not compared.")).toBeVisible();
    await options(page, "Steps").first().click();
    await expect(cut).toBeHidden();

    const dialog = page.getByRole("dialog");
    await page.getByRole("button", { name: "Undo to here" }).click();
    await expect(dialog).toContainText("what was changed in /data stays changed");
    await review(page, "timeline-undo-volume");
    await dialog.getByRole("button", { name: "Undo" }).click();
    await expect(dialog).toBeHidden();
    expect(await (await client.files.read(sandbox.id, "/data/file")).text()).toBe("kept\n");
    await options(page, "Steps").last().click();
    await review(page, "timeline-cut");
    await page.getByRole("button", { name: "Reverse the undo" }).click();
    await expect(dialog).toContainText("what was changed in /data stays changed");
  } finally {
    await client.sandboxes.delete(sandbox.id);
    await client.volumes.delete(volume.id);
  }
});

test("a diff says what happened to every kind of path, and keeps a guest's names as text", async ({
  page,
  client,
  create,
}) => {
  const sandbox = await create();
  await run(
    client,
    sandbox,
    String.raw`mkdir -p /srv/odd/empty /srv/odd/.git && cd /srv/odd &&
    printf 'a\0b' > binary && ln -s /etc/hosts link && mkfifo pipe && echo x > .git/HEAD &&
    echo x > $'two\nlines' && echo x > $'not\xffutf8' && echo x > '100%25 #?' &&
    printf 'safe\xe2\x80\xaeevil' > reversed && head -c 600000 /dev/zero | tr '\0' x > large`,
  );
  await page.goto(`sandboxes/${sandbox.id}/changes?under=/srv/odd`);
  const expectations = {
    "empty/": "A directory has no lines",
    binary: "This file is binary",
    link: "link to /etc/hosts",
    pipe: "a FIFO",
    HEAD: "Git's own files",
    "two\\nlines": "+1",
    "not\ufffdutf8": "not UTF-8",
    "100%25 #?": "+1",
    reversed: "safe\\u202eevil",
    large: "This file is large",
  };
  await expect(options(page, "Paths")).toHaveCount(Object.keys(expectations).length);
  const diff = page.getByRole("region", { name: "Changed files" });
  for (const [name, text] of Object.entries(expectations)) {
    await options(page, "Paths").getByText(name, { exact: true }).click();
    await expect(diff.locator("code")).toContainText(name.replace(/\/$/, ""));
    await expect(diff).toContainText(text);
  }
  await page.getByRole("button", { name: "Show its changes" }).click();
  await expect(changedLines(page, "added")).toContainText("and 598,000 more characters");
  await review(page, "changes");

  await page.getByLabel("Compare from").selectOption("Something else…");
  await page.getByLabel("Sandbox or snapshot").fill("no-such-thing");
  await page.keyboard.press("Enter");
  await expect(diff.getByRole("alert")).toContainText("no-such-thing");
});

test("a diff of 10,000 files, and of 90,000 lines, renders only what is in view", async ({
  page,
  client,
  create,
}) => {
  const sandbox = await create();
  await run(
    client,
    sandbox,
    "mkdir /srv/many && cd /srv/many && seq -w 9999 | xargs touch && seq 90000 > lines",
  );
  await page.goto(`sandboxes/${sandbox.id}/changes?under=/srv/many&file=/srv/many/lines`);
  await expect(page.getByText("10,000 added")).toBeVisible();
  await expect(page.getByRole("option", { selected: true, name: /lines/ })).toBeInViewport();
  await page.getByRole("button", { name: "Show its changes" }).click();
  await expect(changedLines(page, "added").first()).toBeVisible();
  await page.getByRole("region", { name: "Changed lines" }).press("End");
  await expect(changedLines(page, "added").last()).toHaveText("90000+90000");
  expect(await countElements(page)).toBeLessThan(MAX_ELEMENTS);

  await page.getByRole("listbox", { name: "Paths" }).press("Home");
  await expect(options(page, "Paths").first()).toContainText("0001");
  await expect(options(page, "Paths").first()).toBeInViewport();
  expect(await countElements(page)).toBeLessThan(MAX_ELEMENTS);
});

test("a lineage of 1,000 snapshots renders only what is in view", async ({
  page,
  client,
  shared,
  labels,
}) => {
  const request = { labels, ttl_s: 600 };
  const root = await client.sandboxes.snapshot(shared.id, request);
  const ids = [root.id];
  try {
    // Each round adds nine children to the newest snapshot, so the graph is both long and forked.
    while (ids.length < 1000) {
      const parent = ids.at(-1) ?? "";
      const kept = await Promise.all(
        Array.from({ length: 9 }, () => client.snapshots.keep(parent, request)),
      );
      ids.push(...kept.map(({ id }) => id));
    }
    await page.goto(`snapshots/${root.id}/lineage?node=${ids.at(-1)}`);
    await expect(page.getByText(/1,0\d\d snapshots/)).toBeVisible();
    await expect(options(page, "Lineage").filter({ hasText: ids.at(-1) })).toBeInViewport();
    expect(await countElements(page)).toBeLessThan(MAX_ELEMENTS);
    await review(page, "lineage-large");
  } finally {
    while (ids.length > 0)
      await Promise.all(ids.splice(-20).map((id) => client.snapshots.delete(id)));
  }
});
