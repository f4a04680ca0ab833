import { randomBytes } from "node:crypto";
import { mkdir, readFile, writeFile } from "node:fs/promises";
import type { Page } from "@playwright/test";
import { apiUrl } from "./environment";
import { expect, review, test } from "./fixtures";
import { pick, sh, submit } from "./guest";

const PNG =
  "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg==";

const filesAt = (sandbox: { id: string }, path: string) =>
  `sandboxes/${sandbox.id}/files?path=${encodeURIComponent(path)}`;
const editorOf = (page: Page) => page.getByRole("textbox", { name: "The file's content" });
const entry = (page: Page, name: string) =>
  page.getByRole("table").getByRole("link", { name, exact: true });

async function append(page: Page, text: string): Promise<void> {
  await editorOf(page).press("Control+End");
  await page.keyboard.type(text);
}

async function upload(page: Page, name: string, buffer: Buffer): Promise<void> {
  const chooser = page.waitForEvent("filechooser");
  await page.getByRole("button", { name: "Upload" }).click();
  await (await chooser).setFiles({ name, buffer, mimeType: "application/octet-stream" });
}

test("a file is uploaded, edited and downloaded", { tag: "@brief" }, async ({
  page,
  client,
  shared,
  unique,
}) => {
  const folder = `/tmp/${unique("files")}`;
  const name = "<img src=x> 100%25 #1.html";
  const content = "\ufeff<script>alert(1)</script>\r\n";
  await client.files.mkdir(shared.id, folder);
  await page.goto(filesAt(shared, folder));
  await upload(page, name, Buffer.from(content));
  await entry(page, name).click();
  await expect(editorOf(page)).toContainText("<script>alert(1)</script>");

  await append(page, "a\nb");
  await page.keyboard.press("Control+s");
  await expect(page.getByText("Saved", { exact: true })).toBeVisible();
  const download = page.waitForEvent("download");
  await page.getByRole("button", { name: "Download" }).click();
  expect(await readFile(await (await download).path(), "utf8")).toBe(`${content}a\r\nb`);
});

test("an edit keeps the owner, outlives a visit elsewhere, and asks before it overwrites", async ({
  page,
  client,
  shared,
  unique,
}) => {
  const path = `/tmp/${unique("edit")}/main.py`;
  const code = 'import sys\n\n\ndef main() -> int:\n    # Say hello.\n    print("hello", 42)\n';
  await client.files.write(shared.id, path, code, { user: "user", mode: "750" });
  await page.goto(filesAt(shared, path));
  await append(page, "mine");
  await expect(page.getByText("Not saved")).toBeVisible();
  await review(page, "file-editor");

  await page.getByRole("link", { name: "Overview" }).first().click();
  await client.files.write(shared.id, path, "the agent's");
  await page.goBack();
  await expect(editorOf(page)).toContainText("mine");
  await page.getByRole("button", { name: "Save" }).click();
  await expect(page.getByRole("dialog")).toContainText("that change is lost");
  expect(await sh(client, shared, `cat ${path}`)).toBe("the agent's");
  await submit(page, "Overwrite");
  expect(await sh(client, shared, `stat -c '%U %a' ${path}; cat ${path}`)).toBe(
    `user 750\n${code}mine`,
  );
  await expect(page.getByText("Not saved")).toBeHidden();
});

test("files and folders are made, replaced, moved and deleted", async ({
  page,
  client,
  shared,
  unique,
}) => {
  const name = unique("folder");
  await page.goto(filesAt(shared, "/tmp"));
  await page.getByRole("button", { name: "New folder" }).click();
  await page.getByLabel("Name", { exact: true }).fill(name);
  await submit(page, "Create");
  await expect(page.getByText("This folder is empty")).toBeVisible();

  const bytes = randomBytes(3 << 20);
  await upload(page, "data.bin", Buffer.from("old"));
  await expect(entry(page, "data.bin")).toBeVisible();
  await upload(page, "data.bin", bytes);
  await submit(page, "Replace");
  await expect(page.getByRole("cell", { name: "3 MiB" })).toBeVisible();

  await page.getByRole("button", { name: "New file" }).click();
  await page.getByLabel("Name", { exact: true }).fill("data.bin");
  await page.keyboard.press("Enter");
  await expect(page.getByRole("dialog")).toContainText("already exists");
  await page.keyboard.press("Escape");

  await pick(page, "Actions for data.bin", "Rename or move");
  await page.getByLabel("New path").fill("moved.bin");
  await submit(page, "Move");
  const download = page.waitForEvent("download");
  await pick(page, "Actions for moved.bin", "Download");
  expect(bytes.equals(await readFile(await (await download).path()))).toBe(true);

  const local = test.info().outputPath("project");
  await mkdir(`${local}/src`, { recursive: true });
  await writeFile(`${local}/src/a.txt`, "nested");
  const chooser = page.waitForEvent("filechooser");
  await pick(page, "Actions for this folder", "Upload a folder");
  await (await chooser).setFiles(local);
  await expect(entry(page, "project")).toBeVisible();
  const archive = page.waitForEvent("download");
  await pick(page, "Actions for project", "Download as a tar");
  expect(await readFile(await (await archive).path(), "latin1")).toMatch(/src\/a\.txt.*nested/s);

  await pick(page, "Actions for this folder", "Delete");
  await expect(page.getByRole("dialog")).toContainText("and all that it holds are lost");
  await submit(page, "Delete");
  await sh(client, shared, `test ! -e /tmp/${name}`);
});

test("what is not plain text is shown safely, and cannot be spoilt by a save", async ({
  page,
  client,
  shared,
  unique,
}) => {
  const folder = `/tmp/${unique("kinds")}`;
  await sh(
    client,
    shared,
    String.raw`mkdir -p ${folder}/src; cd ${folder}; echo ${PNG} | base64 -d >dot.png; printf 'caf\xe9' >latin1.txt
      printf '\0\1' >blob; seq 300000 >long.log; mkfifo fifo; ln -s /etc link; echo '<svg onload="alert(1)"/>' >a.svg
      touch $'evil\u202etxt.exe'`,
  );
  await page.goto(filesAt(shared, folder));
  await expect(entry(page, String.raw`evil\u202etxt.exe`)).toBeVisible();
  await review(page, "files");

  const shows = {
    "dot.png": page.getByRole("img", { name: "dot.png" }),
    "latin1.txt": page.getByText("Not UTF-8"),
    "long.log": page.getByText("Only the first 1 MiB"),
    blob: page.getByText("neither text nor"),
    fifo: page.getByText("a FIFO"),
    link: entry(page, "apt"),
  };
  for (const [name, expected] of Object.entries(shows)) {
    await entry(page, name).click();
    await expect(expected).toBeVisible();
    await expect(page.getByRole("button", { name: "Save" })).toHaveCount(0);
    await page.goBack();
  }
  await entry(page, "a.svg").click();
  await expect(editorOf(page)).toContainText("<svg onload");
  await page.goto(filesAt(shared, `${folder}/missing`));
  await expect(page.getByRole("heading", { name: "Not found" })).toBeVisible();
});

test("a folder of thousands of files renders only what is on the screen", async ({
  page,
  client,
  shared,
  unique,
}) => {
  const folder = `/tmp/${unique("many")}`;
  await sh(client, shared, `mkdir ${folder}; cd ${folder}; touch {1000..3499}`);
  await page.goto(filesAt(shared, folder));
  await expect(async () => {
    await page.evaluate(() => scrollTo(0, document.documentElement.scrollHeight));
    await expect(entry(page, "3499")).toBeVisible({ timeout: 500 });
  }).toPass();
  expect(await page.getByRole("row").count()).toBeLessThan(100);
});

test("a volume is made, filled, versioned, rolled back and deleted", async ({
  page,
  client,
  unique,
}) => {
  const name = unique("data");
  const read = async () => (await client.volumes.files.read(name, "/notes.txt")).text();
  await page.goto("volumes");
  await page.getByRole("button", { name: "New volume" }).click();
  await page.getByLabel("Name", { exact: true }).fill(name);
  await page.getByRole("radio", { name: "Your own bucket" }).check();
  await review(page, "volume-new");
  await page.getByRole("radio", { name: "Empty" }).check();
  await submit(page, "Create");
  try {
    await upload(page, "notes.txt", Buffer.from("one"));
    await expect(entry(page, "notes.txt")).toBeVisible();
    await page.getByRole("link", { name: "Versions" }).click();
    await page.getByRole("button", { name: "New version" }).click();
    await page.getByLabel("Name", { exact: true }).fill("v1");
    await submit(page, "Create");
    await review(page, "volume-versions");

    await client.volumes.files.write(name, "/notes.txt", "one", { user: "1000:1000", mode: "600" });
    await page.goto(`volumes/${name}?path=/notes.txt`);
    await append(page, " two");
    await page.getByRole("button", { name: "Save" }).click();
    await expect.poll(read).toBe("one two");
    expect(await client.volumes.files.stat(name, "/notes.txt")).toMatchObject({
      owner: "1000",
      mode: "600",
    });

    await page.getByRole("link", { name: "Versions" }).click();
    await entry(page, "v1").click();
    await entry(page, "notes.txt").click();
    await expect(editorOf(page)).toHaveText("one");
    await expect(page.getByText("Read-only")).toBeVisible();

    await page.getByRole("link", { name: "Versions" }).click();
    await pick(page, "Actions for v1", "Roll back to it");
    await submit(page, "Roll back");
    expect(await read()).toBe("one");

    await page.getByRole("link", { name: "Details" }).click();
    await review(page, "volume-details");
    await page.goto("volumes");
    await expect(entry(page, name)).toBeVisible();
    await review(page, "volumes");
    await entry(page, name).click();
    await page.getByRole("button", { name: "Delete" }).click();
    await expect(page.getByRole("dialog")).toContainText("all its versions are lost");
    await submit(page, "Delete");
    await expect(client.volumes.get(name)).rejects.toMatchObject({ code: "not_found" });
  } finally {
    await client.volumes.delete(name).catch(() => {});
  }
});

test("a dropped file is uploaded, and its edits outlive its removal", async ({
  page,
  client,
  shared,
  unique,
}) => {
  const folder = `/tmp/${unique("drop")}`;
  await client.files.mkdir(shared.id, folder);
  await page.goto(filesAt(shared, folder));
  const dataTransfer = await page.evaluateHandle(() => {
    const dropped = new DataTransfer();
    dropped.items.add(new File(["dropped"], "a.txt"));
    return dropped;
  });
  await page.getByText("This folder is empty").dispatchEvent("drop", { dataTransfer });
  await entry(page, "a.txt").click();
  await append(page, " and edited");

  // The edits follow their folder, and can still be reached once the file has gone.
  await page.getByRole("navigation", { name: "Path" }).getByRole("link").last().click();
  await pick(page, "Actions for this folder", "Rename or move");
  await page.getByLabel("New path").fill(`${folder}-moved`);
  await submit(page, "Move");
  await client.files.remove(shared.id, `${folder}-moved/a.txt`);
  await page.getByRole("link", { name: `${folder}-moved/a.txt` }).click();
  await page.getByRole("button", { name: "Save" }).click();
  await expect(page.getByRole("dialog")).toContainText("Something else removed it");
  await submit(page, "Overwrite");
  expect(await sh(client, shared, `cat ${folder}-moved/a.txt`)).toBe("dropped and edited");
});

test("a paused sandbox's files are read from its disk", async ({ page, client, create }) => {
  const sandbox = await create();
  await sh(client, sandbox, String.raw`echo unusual >$'caf\xe9.txt'`);
  await client.sandboxes.pause(sandbox.id);
  await page.goto(`sandboxes/${sandbox.id}/files`);
  await entry(page, "caf\ufffd.txt").click();
  await expect(editorOf(page)).toHaveText("unusual");
  await expect(page.getByText("Read-only")).toBeVisible();
});

test("a dropped folder is uploaded whole, and a download can be cancelled", async ({
  page,
  client,
  shared,
  unique,
}) => {
  const folder = `/tmp/${unique("transfers")}`;
  await sh(client, shared, `mkdir ${folder}; truncate -s 100G ${folder}/huge`);
  const local = test.info().outputPath("project");
  await mkdir(`${local}/src`, { recursive: true });
  await writeFile(`${local}/a.txt`, "top");
  await writeFile(`${local}/src/b.txt`, "-nested");
  await page.goto(filesAt(shared, folder));

  // Only a drag that comes from outside the page can hold a folder.
  await expect(entry(page, "huge")).toBeVisible();
  const { x = 0, y = 0 } = (await entry(page, "huge").boundingBox()) ?? {};
  const devtools = await page.context().newCDPSession(page);
  const data = { items: [], files: [local], dragOperationsMask: 1 };
  for (const type of ["dragEnter", "dragOver", "drop"] as const) {
    await devtools.send("Input.dispatchDragEvent", { type, x, y, data });
  }
  await expect(page.getByText("Uploaded 2 files")).toBeVisible();
  expect(await sh(client, shared, `cd ${folder}/project; cat a.txt src/b.txt`)).toBe("top-nested");

  const saved: string[] = [];
  page.on("download", (download) => saved.push(download.suggestedFilename()));
  await pick(page, "Actions for huge", "Download");
  await expect(page.getByText(/Downloading huge: .* so far/)).toBeVisible();
  const closed = page.waitForEvent("requestfailed", (request) => request.url().includes("huge"));
  await page.getByRole("button", { name: "Cancel" }).click();
  await closed;
  await expect(page.getByText("Downloading")).toBeHidden();
  expect(saved).toEqual([]);
  await client.files.remove(shared.id, folder);
});

test("a version is copied to a new volume, and deleted", async ({ page, client, unique }) => {
  const [name, copy] = [unique("data"), unique("copy")];
  await client.volumes.create({ name });
  try {
    await client.volumes.files.write(name, "/old.txt", "old");
    await client.volumes.versions.create(name, { name: "v1" });
    await client.volumes.files.write(name, "/new.txt", "new");
    await page.goto(`volumes/${name}/versions`);
    await pick(page, "Actions for v1", "Copy to a new volume");
    await page.getByLabel("Name", { exact: true }).fill(copy);
    await submit(page, "Create");
    await expect(page.getByRole("heading", { level: 1 })).toHaveText(copy);
    await expect(page.getByRole("table").getByRole("link")).toHaveText(["old.txt"]);

    await page.goBack();
    await pick(page, "Actions for v1", "Delete");
    await submit(page, "Delete");
    await expect(page.getByText("No versions yet")).toBeVisible();
  } finally {
    await Promise.allSettled([name, copy].map((volume) => client.volumes.delete(volume)));
  }
});

test("a bucket that cannot be used is refused with its cause, and the form stays", async ({
  page,
  unique,
}) => {
  // The address rules refuse the test server's own address, so nothing is sent to it.
  const bucket = {
    url: "s3://data/corpus",
    endpoint: apiUrl,
    region: "eu-west-1",
    secret: "S3",
  };
  await page.goto("volumes?new=1");
  await page.getByRole("radio", { name: "Your own bucket" }).check();
  const fields = {
    Name: unique("bucket"),
    Bucket: bucket.url,
    Endpoint: bucket.endpoint,
    Region: bucket.region,
    Secret: bucket.secret,
  };
  for (const [name, value] of Object.entries(fields)) {
    await page.getByRole("textbox", { name, exact: true }).fill(value);
  }
  const sent = page.waitForRequest((request) => request.method() === "POST");
  await page.keyboard.press("Enter");
  expect((await sent).postDataJSON()).toEqual({
    name: fields.Name,
    bucket: { ...bucket, virtual_hosted: false },
  });
  await expect(page.getByRole("dialog").getByRole("alert")).toContainText("loopback");
  await expect(page.getByLabel("Region")).toHaveValue(bucket.region);
});
