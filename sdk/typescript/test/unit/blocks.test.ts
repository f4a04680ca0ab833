/** A block deletes what it created, and nothing else. */

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { type TestContext, test } from "node:test";
import ts from "typescript";
import { BranchError, Sandbox, scoped } from "../../src/node/index.ts";
import { latch, SDK } from "../support.ts";
import {
  type Answer,
  events,
  failure,
  fakeGateway,
  hangUp,
  json,
  noContent,
  RECORD,
  START,
} from "./fake-gateway.ts";

/** A gateway whose sandboxes have their names as ids. `beforeCreate` can hold up an answer. */
async function cluster(t: TestContext, beforeCreate?: (name: string) => unknown) {
  const gateway = await fakeGateway(t, async (response, request) => {
    const [method, path = ""] = request.line.split(" ");
    const fields = JSON.parse(String(request.body) || "{}");
    let answer: Answer = noContent;
    if (method === "GET") {
      answer = json({ id: path.split("/").at(-1) });
    } else if (path.endsWith("/commands")) {
      answer = events(`${START}event: stdout\ndata: {"text":"up"}\n\n`, "stay");
    } else if (path.endsWith("/branch")) {
      await beforeCreate?.("branch");
      answer = json({
        items: Array.from({ length: fields.count }, (_, index) => ({ id: `b${index}` })),
      });
    } else if (path === "/v1/sandboxes") {
      await beforeCreate?.(fields.name);
      answer = json({ id: fields.name });
    }
    answer(response, request);
  });
  const deletes = () => gateway.lines().filter((line) => line.startsWith("DELETE"));
  return {
    ...gateway,
    deleted: () =>
      deletes()
        .map((line) => line.split("/").at(-1))
        .sort(),
  };
}

test("a block deletes what it created, however it ends", async (t) => {
  const { client, deleted } = await cluster(t);
  const create = (name: string) => Sandbox.create({ name, client });
  assert.equal(await scoped(create("ended"), (box) => box.id), "ended");
  await assert.rejects(
    scoped(create("threw"), () => Promise.reject(new Error("mine"))),
    /mine/,
  );
  await scoped(create("kept"), (box) => box.keep());
  await scoped(Sandbox.get("found", { client }), (box) => box.branch(2));
  assert.deepEqual(deleted(), ["ended", "threw"]);
});

test("a failed delete is thrown, but does not hide the block's own error", async (t) => {
  const refused = failure(403, "forbidden");
  const { client } = await fakeGateway(
    t,
    json(RECORD),
    refused,
    json(RECORD),
    refused,
    json(RECORD),
    failure(404, "not_found"),
  );
  const warn = t.mock.method(console, "warn", () => {});
  await assert.rejects(
    scoped(Sandbox.create({ client }), () => {}),
    { code: "forbidden" },
  );
  await assert.rejects(
    scoped(Sandbox.create({ client }), () => Promise.reject(new Error("mine"))),
    /mine/,
  );
  assert.equal(warn.mock.callCount(), 1);
  await scoped(Sandbox.create({ client }), () => {});
});

test("map gathers in order, lets every branch finish, and deletes those that were not kept", async (t) => {
  const { client, deleted } = await cluster(t);
  const box = await Sandbox.get("parent", { client });
  const [lastEnded, endLast] = latch();
  const error = await box
    .map(
      async (branch, item) => {
        if (item === "fail") throw new Error("mine");
        if (item === "slow") await lastEnded;
        else setImmediate(endLast);
        return item === "keep" ? branch.keep().id : item;
      },
      ["slow", "fail", "keep"],
    )
    .catch((it) => it);
  assert.ok(error instanceof BranchError);
  const outcomes = error.results.map((it) =>
    it.status === "fulfilled" ? it.value : it.reason.message,
  );
  assert.deepEqual(outcomes, ["slow", "mine", "b2"]);
  assert.deepEqual(deleted(), ["b0", "b1"]);
  assert.deepEqual(await box.map((branch, index) => `${branch.id}/${index}`, 2), ["b0/0", "b1/1"]);
});

test("an aborted create or branch leaves nothing behind", async (t) => {
  let abort = new AbortController();
  const { client, deleted } = await cluster(t, () => abort.abort(new Error("enough")));
  await assert.rejects(Sandbox.create({ name: "box", client, signal: abort.signal }), /enough/);
  abort = new AbortController();
  const parent = await Sandbox.get("parent", { client });
  await assert.rejects(parent.branch(2, { signal: abort.signal }), /enough/);
  assert.deepEqual(deleted(), ["b0", "b1", "box"]);
});

test("an aborted create is repeated only if its answer was lost", async (t) => {
  for (const [first, methods] of [
    [hangUp, "POST POST DELETE"],
    [failure(503, "no_leader"), "POST"],
  ] as const) {
    const abort = new AbortController();
    const abortAndFail: Answer = (response, request) => {
      abort.abort(new Error("enough"));
      first(response, request);
    };
    const { client, lines } = await fakeGateway(t, abortAndFail, json(RECORD), noContent);
    await assert.rejects(Sandbox.create({ client, signal: abort.signal }), /enough/);
    assert.equal(
      lines()
        .map((line) => line.split(" ")[0])
        .join(" "),
      methods,
    );
  }
});

/** Runs a program, compiled as a user's would be, since this Node has no `await using`. */
function start(t: TestContext, url: string, body: string) {
  const program = `import { cleanUpBeforeExit, Sandbox, scoped } from "${SDK}";
    const forever = () => new Promise(() => setInterval(() => {}, 1000));
    ${body}`;
  const compilerOptions = { target: ts.ScriptTarget.ES2022, module: ts.ModuleKind.ES2022 };
  const { outputText } = ts.transpileModule(program, { compilerOptions });
  const child = spawn(process.execPath, ["--input-type=module", "--eval", outputText], {
    env: { COPPICE_URL: url, COPPICE_API_KEY: "k", NODE_NO_WARNINGS: "1" },
    stdio: ["ignore", "pipe", "inherit"],
  });
  t.after(() => child.kill("SIGKILL"));
  return { child, printed: once(child.stdout, "data"), exited: once(child, "exit") };
}

test("Ctrl-C deletes what blocks own, kills a run, and ends the program as usual", async (t) => {
  const { url, deleted, lines } = await cluster(t);
  const { child, printed, exited } = start(
    t,
    url,
    `
    const workspace = await Sandbox.create({ name: "workspace" });
    await using found = await Sandbox.get("found");
    await using box = await Sandbox.create({ name: "box" });
    await scoped(box.branch(2), async (branches) => {
      branches[1].keep();
      await workspace.run("serve", { onStdout: console.log });
    });`,
  );
  await printed;
  child.kill("SIGINT");
  assert.deepEqual(await exited, [null, "SIGINT"]);
  assert.deepEqual(deleted(), ["b0", "box"]);
  assert.ok(lines().includes("POST /v1/sandboxes/workspace/commands/cm1/signal"));
});

test("Ctrl-C during a create deletes its sandbox, and the program goes no further", async (t) => {
  const gateway = await cluster(t, async (name) => {
    if (name !== "late") return;
    child.kill("SIGINT");
    // The delete of the first sandbox shows that the program has seen the signal.
    await once(gateway.server, "request");
  });
  const { child, exited } = start(
    t,
    gateway.url,
    `
    await using first = await Sandbox.create({ name: "first" });
    await Sandbox.create({ name: "late" });
    process.exit(3);`,
  );
  assert.deepEqual(await exited, [null, "SIGINT"]);
  assert.deepEqual(gateway.deleted(), ["first", "late"]);
});

test("a second Ctrl-C does not wait", async (t) => {
  const { url } = await fakeGateway(t, json(RECORD), () => child.kill("SIGINT"));
  const { child, printed, exited } = start(
    t,
    url,
    `await scoped(Sandbox.create(), () => (console.log(), forever()));`,
  );
  await printed;
  child.kill("SIGINT");
  assert.deepEqual(await exited, [null, "SIGINT"]);
});

test("a program that handles the signal decides for itself", async (t) => {
  const { url, deleted, lines } = await cluster(t);
  const { child, printed, exited } = start(
    t,
    url,
    `
    process.once("SIGINT", () => Sandbox.get("carried-on").then(() => console.log()));
    process.on("SIGTERM", () => cleanUpBeforeExit().then(() => process.exit(5)));
    await scoped(Sandbox.create({ name: "box" }), () => (console.log(), forever()));`,
  );
  await printed;
  child.kill("SIGINT");
  await once(child.stdout, "data");
  assert.deepEqual(lines(), ["POST /v1/sandboxes", "GET /v1/sandboxes/carried-on"]);
  child.kill("SIGTERM");
  assert.deepEqual(await exited, [5, null]);
  assert.deepEqual(deleted(), ["box"]);
});
