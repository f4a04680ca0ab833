import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { test } from "node:test";
import { inspect } from "node:util";
import { findCredentials } from "../../src/node/credentials.ts";
import {
  ApiError,
  Client,
  ConfigError,
  ProtocolError,
  Sandbox,
  SandboxPausedError,
} from "../../src/node/index.ts";
import { temporaryDirectory } from "../support.ts";
import { failure, fakeGateway, ID, json, noContent, RECORD } from "./fake-gateway.ts";

test("a local server is found, and its key goes nowhere else", (t) => {
  const env = { COPPICE_DATA_DIR: temporaryDirectory(t) };
  assert.throws(() => findCredentials({}, env), /found no running Coppice/);
  const lines = [
    "\ufeffexport COPPICE_URL='http://local'",
    "COPPICE_API_KEY=old",
    "export COPPICE_API_KEY=k=",
  ];
  writeFileSync(`${env.COPPICE_DATA_DIR}/env`, lines.join("\r\n"));

  assert.deepEqual(findCredentials({}, env), { url: "http://local", apiKey: "k=" });
  assert.deepEqual(findCredentials({}, { ...env, COPPICE_API_KEY: "mine" }), {
    url: "http://local",
    apiKey: "mine",
  });
  assert.throws(() => findCredentials({}, { ...env, COPPICE_URL: "http://other" }), ConfigError);
  assert.throws(() => findCredentials({ url: "http://other" }, env), ConfigError);
});

test("bad settings are refused, and the key is never shown", () => {
  assert.throws(() => new Client({ url: "localhost:7878", apiKey: "k" }), /not an http:\/\//);
  assert.throws(
    () => new Client({ url: "http://127.0.0.1", apiKey: "cop_se\ncret" }),
    (error) => error instanceof ConfigError && !error.message.includes("cop_se"),
  );
  const client = new Client({ url: "http://127.0.0.1", apiKey: "cop_secret" });
  assert.doesNotMatch(inspect(client, { depth: null, showHidden: true }), /cop_secret/);
});

test("fields go to the body or the query, and options to neither", async (t) => {
  const { client, requests, lines } = await fakeGateway(t, json({ items: [] }));
  const options = { signal: new AbortController().signal, retrySeconds: 1 };
  await client.sandboxes.update("a/b c", { ttl_s: null, ...options });
  await client.sandboxes.diff("x", { exclude: ["*.pyc", "a&b"], pageSize: 2, ...options }).all();
  await client.sandboxes.list({ labels: { a: "1", b: "x=y" } }).all();
  await client.files.stat("x", { path: "\ufffd", path_base64: "_w==" });
  await client.commands.signal("x", "cm1", "TERM", options);
  assert.deepEqual(lines(), [
    "PATCH /v1/sandboxes/a%2Fb%20c",
    "GET /v1/sandboxes/x/diff?exclude=*.pyc&exclude=a%26b&limit=2",
    "GET /v1/sandboxes?label=a%3D1&label=b%3Dx%3Dy",
    "GET /v1/sandboxes/x/files/stat?path_base64=_w%3D%3D",
    "POST /v1/sandboxes/x/commands/cm1/signal",
  ]);
  assert.equal(`${requests[0]?.body} ${requests[4]?.body}`, '{"ttl_s":null} {"signal":"TERM"}');
  assert.equal(requests[0]?.headers.authorization, "Bearer cop_key");
});

test("an argument that would reach something else sends nothing", async (t) => {
  const { client, lines } = await fakeGateway(t, noContent);
  const missing = undefined as never;
  for (const name of ["", ".", "..", missing]) {
    await assert.rejects(client.sandboxes.delete(name), /neither an id nor a name/);
  }
  await assert.rejects(client.sandboxes.deleteMany({ labels: { a: "1", job: missing } }), /"job"/);
  await assert.rejects(client.files.write(ID, "f", missing), /content must be/);
  await assert.rejects(client.files.write(ID, "f", {} as never), /content must be/);
  await assert.rejects(client.files.read(ID, "f", { length: 0 }), RangeError);
  await assert.rejects(client.sandboxes.request(ID, 80, "token", "no-slash"), /start with/);
  assert.deepEqual(lines(), []);
});

test("errors are typed, whoever answers", async (t) => {
  const { client } = await fakeGateway(
    t,
    failure(409, "sandbox_paused"),
    (response) => response.writeHead(403).end("<html>no</html>"),
    (response) => response.end("<html>"),
    (response) => response.writeHead(301, { location: "/elsewhere" }).end(),
  );
  const paused = await client.sandboxes.get(ID).catch((error) => error);
  assert.ok(paused instanceof SandboxPausedError);
  assert.deepEqual(
    [paused.name, paused.status, paused.request_id],
    ["SandboxPausedError", 409, "r1"],
  );
  await assert.rejects(
    client.sandboxes.get(ID),
    (error) => error instanceof ApiError && error.code === "",
  );
  await assert.rejects(client.sandboxes.get(ID), ProtocolError);
  await assert.rejects(client.sandboxes.get(ID), ConfigError);
});

test("a list fetches pages as it is read, and passes empty ones", async (t) => {
  const { client, lines } = await fakeGateway(t, (response, request) => {
    const pages = {
      a: { items: [], next_cursor: "b" },
      b: { items: [{ id: "2" }], next_cursor: null },
    };
    const cursor = request.line.split("cursor=")[1] as keyof typeof pages;
    json(pages[cursor] ?? { items: [{ id: "1" }], next_cursor: "a" })(response, request);
  });
  const list = Sandbox.list({ client });
  for await (const _ of list) break;
  assert.equal(lines().length, 1);
  assert.deepEqual(
    (await list.all()).map((sandbox) => sandbox.id),
    ["1", "2"],
  );
});

test("long input goes in pieces, in order, and closes with the last", async (t) => {
  const { client, requests, header } = await fakeGateway(
    t,
    json(RECORD),
    json({ id: "cm1" }),
    noContent,
  );
  const command = await (await Sandbox.get(ID, { client })).command("cm1");
  await Promise.all([
    command.write(new Uint8Array((1 << 20) + 1)),
    command.write("ab", { close: true }),
  ]);
  const writes = requests.slice(2).map(({ line, body }) => [line.split("/").at(-1), body.length]);
  assert.deepEqual(writes, [
    ["stdin", 1 << 20],
    ["stdin", 1],
    ["stdin?close=true", 2],
  ]);
  assert.equal(new Set(header("idempotency-key").slice(2)).size, 3);
});

test("a port gets a token and never the key, and cannot redirect the request", async (t) => {
  const { client, header } = await fakeGateway(
    t,
    json(RECORD),
    json({ token: "first" }),
    (response) => response.writeHead(302, { location: "/elsewhere" }).end(),
    failure(401, "unauthorized"),
    json({ token: "second" }),
    json("hello"),
  );
  const box = await Sandbox.get(ID, { client });
  assert.equal((await box.request(80)).status, 302);
  assert.equal(await (await box.request(80)).json(), "hello");
  const tokens = header("coppice-port-token");
  assert.deepEqual(tokens.filter(Boolean), ["first", "first", "second"]);
  assert.deepEqual(
    header("authorization").map(Boolean),
    tokens.map((token) => !token),
  );
});

test("a port's own errors are responses, and the gateway's are thrown", async (t) => {
  const { client } = await fakeGateway(
    t,
    failure(502, "port_closed", { "x-request-id": "other" }),
    failure(502, "port_closed"),
  );
  const request = () => client.sandboxes.request(ID, 80, "token", "/");
  assert.equal((await (await request()).json()).code, "port_closed");
  await assert.rejects(request(), { name: "PortClosedError" });
});

test("input that waited behind a failed write is not sent", async (t) => {
  const { client, requests } = await fakeGateway(
    t,
    json(RECORD),
    json({ id: "cm1" }),
    failure(409, "conflict"),
    noContent,
  );
  const command = await (await Sandbox.get(ID, { client })).command("cm1");
  const queued = await Promise.allSettled([
    command.write("a"),
    command.write("b"),
    command.closeStdin(),
  ]);
  assert.deepEqual(
    queued.map((it) => it.status),
    Array(3).fill("rejected"),
  );
  await command.write("again");
  assert.deepEqual(
    requests.slice(2).map(({ body }) => String(body)),
    ["a", "again"],
  );
});
