/** Snapshots, the timeline, and the ways in which a sandbox and a program can end. */

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { test } from "node:test";
import { Client, CommandLostError, GuestError, Sandbox, scoped } from "../../src/node/index.ts";
import { SDK } from "../support.ts";
import { create, labels, unique, until } from "./cluster.ts";

test("steps are listed, compared and undone, and snapshots are read", () =>
  scoped(create({ timeline: 10 }), async (box) => {
    await box.run("mkdir /work; echo one > /work/file");
    await scoped(box.snapshot(), async (snapshot) => {
      await box.run("echo two > /work/file");
      const query = { from: snapshot.id, path: "/work" };
      const changes = await box.diff(query).all();
      assert.deepEqual(
        changes.map((it) => `${it.change} ${it.path}`),
        ["modified /work/file"],
      );
      assert.match(Buffer.from(await box.patch(query)).toString(), /^-one\n\+two$/m);
      assert.equal(await snapshot.files.readText("/work/file"), "one\n");
    });
    assert.match((await box.timeline().all()).at(-1)?.text ?? "", /echo two/);
    await box.undo();
    assert.equal(await box.files.readText("/work/file"), "one\n");

    await box.suspend();
    await assert.rejects(box.run("true"), { code: "sandbox_suspended" });
    await box.resume();
    const results = await box.map("echo $COPPICE_BRANCH_INDEX $(cat /work/file)", 2);
    assert.deepEqual(
      results.map((result) => result.stdout),
      ["0 one\n", "1 one\n"],
    );
  }));

test("a command whose answer is lost runs once, and never in another generation", async () => {
  let beforeLoss: (() => Promise<void>) | undefined;
  const client = new Client({
    async fetch(url, init) {
      const [response, step] = [await fetch(url, init), beforeLoss];
      if (!step) return response;
      beforeLoss = undefined;
      await response.text();
      await step();
      throw new TypeError("the answer was lost");
    },
  });
  await scoped(create({ client }), (box) =>
    scoped(box.snapshot(), async (snapshot) => {
      beforeLoss = async () => {};
      assert.equal((await box.run("echo ran >> /log; cat /log")).stdout, "ran\n");
      assert.equal(await box.files.readText("/log"), "ran\n");

      beforeLoss = () => box.rollback(snapshot);
      await assert.rejects(box.run("echo ran >> /log"), { code: "history_changed" });
      assert.equal(await box.files.exists("/log"), false);
    }),
  );
});

test("a guest that dies is reported as such", () =>
  scoped(create(), async (box) => {
    const command = await box.start("read; echo c > /proc/sysrq-trigger", { stdin_open: true });
    const lost = assert.rejects(command.wait(), (error) => error instanceof GuestError);
    await command.write("\n").catch(() => {});
    await lost;
    await assert.rejects(
      box.run("true"),
      (error) => error instanceof GuestError && !(error instanceof CommandLostError),
    );
  }));

test("Ctrl-C deletes the block's sandbox, and leaves one that it only found", () =>
  scoped(create(), async (found) => {
    const own = { ...labels, owner: unique("child") };
    const program = `import { Sandbox, scoped } from "${SDK}";
      await scoped(Sandbox.get("${found.id}"), (found) =>
        scoped(Sandbox.create({ memory_mib: 256, labels: ${JSON.stringify(own)} }), () =>
          found.run("echo up; sleep 600", { onStdout: console.log })));`;
    const child = spawn(process.execPath, ["--input-type=module", "--eval", program], {
      stdio: ["ignore", "pipe", "inherit"],
    });
    await once(child.stdout, "data");
    assert.equal((await Sandbox.list({ labels: own }).all()).length, 1);
    child.kill("SIGINT");
    assert.deepEqual(await once(child, "exit"), [null, "SIGINT"]);
    assert.deepEqual(await Sandbox.list({ labels: own }).all(), []);
    await until(
      "the command is killed",
      async () => (await found.commands().all()).at(-1)?.signal === 9,
    );
  }));
