// Runs cells as a browser's console does: `await` works at the top, and a name can be declared
// again. See `wrapper.py`.

import { writeFileSync } from "node:fs";
import { Session } from "node:inspector";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { inspect } from "node:util";
import { runInNewContext } from "node:vm";

const reports = Number(process.argv.at(-1));
const session = new Session();
session.connect();
globalThis.require = createRequire(`${process.cwd()}/`);
// Else a cell's report could overtake its output.
for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);

let interrupt = () => {};
process.on("SIGINT", () => interrupt(new Error("the cell was interrupted")));
// What a cell left running must not end the context.
process.on("uncaughtException", (error) => console.error(error));

function post(method, parameters) {
  return new Promise((resolve, reject) => {
    const answered = (error, answer) => (error ? reject(error) : resolve(answer));
    const send = () => session.post(method, parameters, answered);
    // No handler of a signal runs while a cell computes, but this can stop it.
    runInNewContext("send()", { send }, { breakOnSigint: true });
    interrupt = reject;
  });
}

// The inspector gives descriptions of values. This gets the value, in a box, lest a promise
// be awaited.
async function unwrap({ objectId, value, unserializableValue }) {
  const key = Symbol.for("coppice.value");
  const { result: global } = await post("Runtime.evaluate", { expression: "globalThis" });
  await post("Runtime.callFunctionOn", {
    objectId: global.objectId,
    functionDeclaration: `function (it) { this[Symbol.for("${key.description}")] = [it] }`,
    arguments: [{ objectId, value, unserializableValue }],
  });
  const box = globalThis[key];
  delete globalThis[key];
  return box;
}

async function evaluate(expression) {
  const request = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
  const { result, exceptionDetails } = await post("Runtime.evaluate", request);
  const [value] = await unwrap(exceptionDetails?.exception ?? result);
  await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  if (exceptionDetails) throw value;
  return value === undefined ? {} : { result: text(value) };
}

function text(value) {
  return typeof value === "string" ? value : inspect(value);
}

function failure(thrown) {
  const [ename, evalue] = [thrown?.name ?? "Error", thrown?.message ?? thrown].map(text);
  return { error: { ename, evalue, traceback: [text(thrown?.stack ?? "")] } };
}

function set(variables) {
  for (const [name, value] of Object.entries(variables)) {
    if (value === null) delete process.env[name];
    else process.env[name] = value;
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  const { cell, code, lasting, passing } = JSON.parse(line);
  set(lasting);
  const before = Object.keys(passing).map((name) => [name, process.env[name] ?? null]);
  set(passing);
  const outcome = await evaluate(code).catch(failure);
  set(Object.fromEntries(before));
  writeFileSync(reports, `${JSON.stringify({ cell, ...outcome })}\n`);
}
