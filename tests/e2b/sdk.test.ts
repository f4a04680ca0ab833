// E2B's JavaScript SDK. `topics/e2b.rs` runs this.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { CommandExitError, type FilesystemEvent, Sandbox, TimeoutError } from "e2b";

// With any other, what the SDK does not send to Coppice could go to the hosted service.
assert.match(process.env.E2B_DOMAIN ?? "", /\.invalid$/);

const metadata = { "a key": "a b&c" };
const sandbox: Sandbox = await Sandbox.create({ metadata, envs: { A: "b" } });
after(() => sandbox.kill());

test("a command streams its output and its status", async () => {
  const heard: string[] = [];
  const onStdout = (text: string): void => void heard.push(text);
  await assert.rejects(
    sandbox.commands.run("echo $USER $A; exit 3", { onStdout }),
    (error) => error instanceof CommandExitError && error.exitCode === 3,
  );
  assert.equal(heard.join(""), "user b\n");
  await assert.rejects(sandbox.commands.run("sleep 600", { timeoutMs: 1000 }), TimeoutError);
});

test("metrics are a series that the host measured", async () => {
  const last = (await sandbox.getMetrics()).at(-1);
  assert.ok(last && last.memUsed > 0 && last.memUsed <= last.memTotal);
  assert.deepEqual(await sandbox.getMetrics({ end: new Date(1000) }), []);
});

test("a terminal takes keys", async () => {
  let screen = "";
  const onData = (bytes: Uint8Array): void => {
    screen += Buffer.from(bytes).toString();
  };
  const terminal = await sandbox.pty.create({ cols: 91, rows: 21, onData });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(screen, /21 91/);
});

test("files are written, watched, listed and read", async () => {
  await sandbox.files.makeDir("js");
  const first = Promise.withResolvers<FilesystemEvent>();
  const watch = await sandbox.files.watchDir("js", first.resolve);
  await sandbox.files.write([
    { path: "js/é.txt", data: "text" },
    { path: "js/empty", data: "" },
  ]);
  assert.equal((await first.promise).type, "create");
  await watch.stop();
  const names = (await sandbox.files.list("js")).map((entry) => entry.name);
  assert.deepEqual(names, ["empty", "é.txt"]);
  assert.equal(await sandbox.files.read("js/empty"), "");
  assert.equal(await sandbox.files.exists("js/missing"), false);
  assert.equal(await (await fetch(await sandbox.downloadUrl("js/é.txt"))).text(), "text");
});

test("a sandbox is paused, found, resumed and killed under a command", async () => {
  await sandbox.pause();
  assert.equal(await sandbox.isRunning(), false);
  const [found] = await Sandbox.list({ query: { metadata, state: ["paused"] } }).nextItems();
  const resumed = await Sandbox.connect(found.sandboxId);
  const sleeper = await resumed.commands.run("sleep 600", { background: true });
  const ended = assert.rejects(sleeper.wait(), TimeoutError);
  await sandbox.kill();
  await ended;
});
