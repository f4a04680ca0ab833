// The `code-interpreter-v1` template, through its JavaScript SDK. `topics/interpreter.rs` runs this.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { type OutputMessage, Sandbox } from "@e2b/code-interpreter";

// With any other, what the SDK does not send to Coppice could go to the hosted service.
assert.match(process.env.E2B_DOMAIN ?? "", /\.invalid$/);

// A new kernel is slow to start under emulation.
const timeoutMs = 180_000 * Number(process.env.COPPICE_TEST_PATIENCE);
const sandbox: Sandbox = await Sandbox.create({
  timeoutMs: 3_600_000,
  requestTimeoutMs: timeoutMs,
});
after(() => sandbox.kill());

test("cells share variables, stream their output and report errors", async () => {
  const heard: string[] = [];
  const onStdout = ({ line }: OutputMessage): void => void heard.push(line);
  await sandbox.runCode("import os; x = 21; print(os.environ['A'])", {
    onStdout,
    envs: { A: "b" },
  });
  assert.equal(heard.join(""), "b\n");
  assert.equal((await sandbox.runCode("x * 2")).text, "42");
  assert.equal((await sandbox.runCode("y")).error?.name, "NameError");
  await assert.rejects(sandbox.runCode("1", { language: "r" }), /no kernel for the language/);
});

test("a table and a picture come back, in strict JSON", async () => {
  const code = "import pandas; t = pandas.DataFrame({'n': [1, None]}); t.plot.bar(); t";
  const [table, figure] = (await sandbox.runCode(code, { timeoutMs })).results;
  assert.deepEqual(table.data, { n: [1, null] });
  assert.equal(Buffer.from(figure.png ?? "", "base64").toString("latin1", 1, 4), "PNG");
  assert.equal(figure.chart?.type, "bar");
});

test("a context is made, used and removed", async () => {
  const context = await sandbox.createCodeContext({ language: "javascript", cwd: "/tmp" });
  const code = "await require('fs/promises').realpath('.')";
  assert.equal((await sandbox.runCode(code, { context, timeoutMs })).text, "/tmp");
  await sandbox.removeCodeContext(context);
  assert.ok((await sandbox.listCodeContexts()).every(({ id }) => id !== context.id));
});
