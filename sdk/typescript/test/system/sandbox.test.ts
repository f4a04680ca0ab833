/** The everyday verbs, in one sandbox. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { after, test } from "node:test";
import { CommandFailedError, NotFoundError, Sandbox, scoped } from "../../src/node/index.ts";
import { temporaryDirectory } from "../support.ts";
import { create, find, labels } from "./cluster.ts";

const box = await create({ env: { GREETING: "hello" } });
after(() => box.delete());

test("commands give their output and their end", async () => {
  const pieces: string[] = [];
  const result = await box.run('echo "$GREETING $(cat) from $PWD"; printf "\\377" >&2; exit 3', {
    stdin: "wörld",
    cwd: "/tmp",
    onStdout: (text) => pieces.push(text),
  });
  assert.deepEqual(
    [result.stdout, result.exit_code, [...result.stderrBytes]],
    ["hello wörld from /tmp\n", 3, [255]],
  );
  assert.equal(pieces.join(""), result.stdout);
  assert.throws(() => result.check(), CommandFailedError);
  await assert.rejects(box.run(["no-such-program"]), { code: "program_not_found" });
});

test("a terminal takes input and a new size, and its block kills it", async () => {
  const id = await scoped(box.terminal({ command: ["sh"] }), async (terminal) => {
    await terminal.resize(101, 33);
    await terminal.write("stty size\n");
    let screen = "";
    await find(await terminal.events(), (event) => {
      screen += event.type === "stdout" ? event.text : "";
      return screen.includes("33 101");
    });
    return terminal.id;
  });
  assert.equal((await (await box.command(id)).wait()).signal, 9);
});

test("files and directories go in and out", async (t) => {
  const { files } = box;
  const local = temporaryDirectory(t);
  const [content, longName] = [randomBytes(200_001), "n".repeat(150)];
  fs.mkdirSync(`${local}/in/sub`, { recursive: true });
  fs.writeFileSync(`${local}/in/sub/${longName}`, content, { mode: 0o755 });
  fs.symlinkSync(`sub/${longName}`, `${local}/in/link`);

  await files.upload(`${local}/in`, "/work");
  const changes = await files.watch("/work");
  await files.write("/work/a b+c", "text", { mode: 0o600 });
  await find(changes, (change) => change.path === "a b+c");
  await files.move("/work/a b+c", "/work/notes");
  assert.equal(await files.readText("/work/notes", { offset: 1, length: 2 }), "ex");
  assert.equal((await files.stat("/work/notes")).mode, "600");
  const entries = await files.list("/work", { depth: 2, pageSize: 1 }).all();
  assert.deepEqual(
    entries.map((entry) => entry.name),
    ["link", "notes", "sub", longName],
  );

  await files.download("/work", `${local}/out`);
  assert.deepEqual(fs.readFileSync(`${local}/out/link`), content);
  assert.equal(fs.statSync(`${local}/out/link`).mode & 0o700, 0o700);
  await files.remove("/work");
  assert.equal(await files.exists("/work"), false);
  await assert.rejects(files.read("/work/notes"), NotFoundError);
});

test("a function runs in branches, which are then deleted", async () => {
  await box.files.write("/state", "shared ");
  const results = await box.map(
    async (branch, word) => {
      await branch.run(["sh", "-c", 'printf "$0" >> /state', word], { check: true });
      return branch.files.readText("/state");
    },
    ["left", "right"],
  );
  assert.deepEqual(results, ["shared left", "shared right"]);
  assert.equal(await box.files.readText("/state"), "shared ");
  assert.deepEqual(
    (await Sandbox.list({ labels }).all()).map((it) => it.id),
    [box.id],
  );
});
