// The TypeScript side of the benchmark group `sdks`. For each line `ACTION SIDE` on stdin, it does
// that work once, by the SDK or by bare `fetch`, and prints how many seconds it took.

import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { Client, Sandbox } from "../dist/node/index.js";

const { COPPICE_URL, COPPICE_API_KEY, COPPICE_BENCH_SANDBOXES } = process.env;
const authorization = `Bearer ${COPPICE_API_KEY}`;
const client = new Client();
const boxes = [];
for (const id of COPPICE_BENCH_SANDBOXES.split(",")) boxes.push(await Sandbox.get(id, { client }));

const sides = {
  sdk: {
    get: (box) => client.sandboxes.get(box.id),
    run: async (box, env) => (await box.run("true", { env })).stdout,
  },
  bare: {
    async get(box) {
      const url = `${COPPICE_URL}/v1/sandboxes/${box.id}`;
      return (await fetch(url, { headers: { authorization } })).json();
    },
    async run(box, env) {
      const response = await fetch(`${COPPICE_URL}/v1/sandboxes/${box.id}/commands`, {
        method: "POST",
        headers: {
          authorization,
          accept: "text/event-stream",
          "content-type": "application/json",
          "idempotency-key": crypto.randomUUID(),
        },
        body: JSON.stringify({ command: "true", env }),
        // The SDK sets these too, and they spare `fetch` a copy of the body.
        redirect: "error",
        window: null,
      });
      const lines = (await response.text()).split("\n").filter((line) => line.startsWith("data:"));
      return lines.map((line) => JSON.parse(line.slice("data:".length)).text ?? "").join("");
    },
  },
};

/** A simulated worker's command prints its sandbox's id. */
async function run(side, box, env) {
  assert.equal((await side.run(box, env)).trim(), box.id);
}

const actions = {
  get: async (side) => assert.equal((await side.get(boxes[0])).id, boxes[0].id),
  run: (side) => run(side, boxes[0]),
  // No command ends until all of them are running.
  many: (side) =>
    Promise.all(boxes.map((box) => run(side, box, { SIMULATED_BARRIER: `${boxes.length}` }))),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [action, side] = line.split(" ");
  const start = performance.now();
  await actions[action](sides[side]);
  console.log((performance.now() - start) / 1000);
}
