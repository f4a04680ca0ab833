/** The SDK against the API's description, its manual and its own packaging. */

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { Resource } from "../../src/http/transport.ts";
import * as sdk from "../../src/node/index.ts";
import { failure, fakeGateway } from "./fake-gateway.ts";

const checkout = new URL("../../../../", import.meta.url);
const read = (path: string) => readFileSync(new URL(path, checkout), "utf8");

/** Calls every method of a group, and of the groups in it, with a placeholder for each argument. */
async function callEverything(group: Resource): Promise<void> {
  for (
    let type = Object.getPrototypeOf(group);
    type !== Resource.prototype;
    type = Object.getPrototypeOf(type)
  ) {
    for (const [name, { value }] of Object.entries(Object.getOwnPropertyDescriptors(type))) {
      if (name === "constructor" || typeof value !== "function") continue;
      const result = value.apply(group, Array(value.length).fill("x"));
      await (result.all?.() ?? result).catch(() => {});
    }
  }
  for (const member of Object.values(group)) {
    if (member instanceof Resource) await callEverything(member);
  }
}

test("every route has a method", async (t) => {
  const gateway = await fakeGateway(t, failure(400, "invalid_request"));
  await callEverything(gateway.client);

  const called = new Set(gateway.lines().map((line) => line.split("?")[0]));
  const { paths } = JSON.parse(read("docs/openapi.json"));
  const routes = Object.keys(paths).flatMap((path) =>
    Object.keys(paths[path]).map((method) => `${method.toUpperCase()} ${path}`),
  );
  assert.ok(routes.length > 100);
  assert.deepEqual(
    routes.filter((route) => !called.has(route.replace(/\{\w+\}/g, "x"))),
    [],
  );
});

test("every error code in the manual has a class", () => {
  const codes = [...read("docs/api.md").matchAll(/^\| \d{3} \| `(\w+)` \|/gm)];
  assert.ok(codes.length > 30);
  for (const [, code = ""] of codes) {
    const name = `${code.replace(/(?:^|_)(.)/g, (_, letter) => letter.toUpperCase())}Error`;
    const error = sdk.apiError({ code, message: "", retryable: false });
    assert.equal(error.constructor, Reflect.get(sdk, name), code);
  }
  for (const code of ["added_later", "constructor"]) {
    assert.equal(sdk.apiError({ code, message: "", retryable: false }).constructor, sdk.ApiError);
  }
});

test("only src/node uses Node, so the rest bundles for a browser", () => {
  const source = "sdk/typescript/src/";
  const files = readdirSync(new URL(source, checkout), { recursive: true, encoding: "utf8" });
  for (const file of files.filter((it) => it.endsWith(".ts") && !it.startsWith("node/"))) {
    const code = read(source + file).replace(/\/\*[\s\S]*?\*\/|\/\/.*/g, "");
    assert.doesNotMatch(code, /"node:|\/node\/|\bprocess\.|\bBuffer\b|\bsetImmediate\b/, file);
  }
});

test("the manifest for git URLs describes the same package", () => {
  const own = JSON.parse(read("sdk/typescript/package.json"));
  const root = JSON.parse(read("package.json").replaceAll("sdk/typescript/", ""));
  for (const field of ["name", "version", "license", "type", "engines", "exports", "files"]) {
    assert.deepEqual(root[field], own[field], field);
  }
  assert.deepEqual({ ...own.devDependencies, ...root.devDependencies }, own.devDependencies);
  assert.equal(own.version, read("Cargo.toml").match(/^version = "(.*)"/m)?.[1]);
});
