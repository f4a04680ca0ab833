import assert from "node:assert/strict";
import { test } from "node:test";
import { InvalidRequestError, Sandbox, scoped } from "../../src/node/index.ts";
import { labels } from "./cluster.ts";

test("cells keep their variables, and give results, output and errors", () =>
  scoped(
    Sandbox.create({ template: "code-interpreter-v1", labels, env: { WHO: "box" } }),
    async (box) => {
      const first = await box.runCode(
        "import os; n = 6; print(os.environ['WHO'], os.environ['OWN'])",
        { env: { OWN: "cell" } },
      );
      assert.equal(first.stdout, "box cell\n");
      assert.equal((await box.runCode("n * 7")).text, "42");
      const table = await box.runCode("import pandas; pandas.DataFrame({'n': [1, 4]})");
      assert.deepEqual(table.results[0]?.data, { n: [1, 4] });
      assert.equal((await box.runCode("1 / 0")).error?.name, "ZeroDivisionError");
      await assert.rejects(box.runCode("1", { language: "cobol" }), InvalidRequestError);

      const context = await box.contexts.create({ language: "bash", cwd: "/tmp" });
      assert.equal((await box.runCode("x=1; pwd", { context })).stdout.trim(), "/tmp");
      await box.contexts.restart(context.id);
      assert.equal((await box.runCode('echo "[$x]"', { context })).stdout.trim(), "[]");
      await box.contexts.delete(context.id);
      assert.ok((await box.contexts.list()).every(({ id }) => id !== context.id));
    },
  ));
