/** It runs on a fleet, whose harness kills gateways and moves sandboxes when it is asked to. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { scoped } from "../../src/node/index.ts";
import { create } from "./cluster.ts";

async function disrupt(action: string): Promise<void> {
  const response = await fetch(`${process.env.COPPICE_TEST_CONTROL_URL}/${action}`, {
    method: "POST",
  });
  assert.ok(response.ok, await response.text());
}

test("no byte is lost or repeated when the gateways are killed and the sandbox moves", () =>
  scoped(create(), async (box) => {
    const counter = "for ((n = 1; ; n++)); do echo $n; [ -e /stop ] && break; sleep 0.02; done";
    const command = await box.start(`${counter}; echo $n >&2`);
    let breaks = 0;
    const events = await command.events({ onDisconnect: () => breaks++ });
    const output = { stdout: "", stderr: "" };
    const read = async () => {
      for await (const event of events) {
        if (event.type === "stdout" || event.type === "stderr") output[event.type] += event.text;
      }
    };
    const drive = async () => {
      const { worker } = box.info;
      await disrupt("gateways/restart");
      await disrupt(`sandboxes/${box.id}/move`);
      assert.notEqual((await box.refresh()).worker, worker);
      await box.files.write("/stop", "");
    };
    await Promise.all([read(), drive()]);

    const count = Number(output.stderr);
    assert.ok(breaks > 0 && count > 1, `${breaks} breaks in ${count} lines`);
    assert.equal(
      output.stdout,
      Array.from({ length: count }, (_, index) => `${index + 1}\n`).join(""),
    );
  }));
