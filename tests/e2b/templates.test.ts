// Building a template with E2B's JavaScript SDK. `topics/e2b_templates.rs` runs this.

import assert from "node:assert/strict";
import { writeFile } from "node:fs/promises";
import { test } from "node:test";
import { type LogEntry, Sandbox, Template, waitForFile } from "e2b";

// With any other, what the SDK does not send to Coppice could go to the hosted service.
assert.match(process.env.E2B_DOMAIN ?? "", /\.invalid$/);

test("a template is built, tagged, used and deleted", async () => {
  await writeFile("note.txt", "copied");
  const template = Template({ fileContextPath: process.cwd() })
    .fromBaseImage()
    .copy("note.txt", "notes/")
    .runCmd("cat notes/note.txt")
    .setStartCmd("whoami > started", waitForFile("started"));
  const log: string[] = [];
  const onBuildLogs = ({ message }: LogEntry): void => void log.push(message);
  const built = await Template.build(template, "js:v1", { memoryMB: 256, onBuildLogs });
  assert.ok(log.includes("copied"));
  assert.equal((await Template.assignTags("js:v1", "default")).buildId, built.buildId);

  const sandbox = await Sandbox.create("js");
  assert.equal((await sandbox.commands.run("cat notes/* started")).stdout, "copieduser\n");
  await sandbox.kill();
  // This SDK has no call for templates, but the route is the same.
  assert.ok(await Sandbox.deleteSnapshot("js"));
  assert.ok(!(await Template.exists("js")));
});
