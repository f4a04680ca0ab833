import assert from "node:assert/strict";
import { test } from "node:test";
import { Backoff } from "../../src/http/retry.ts";
import {
  apiError,
  Client,
  ConnectError,
  GuestError,
  HistoryChangedError,
  NotFoundError,
  Sandbox,
  TransportError,
} from "../../src/node/index.ts";
import {
  events,
  exit,
  failure,
  fakeGateway,
  hangUp,
  ID,
  json,
  noContent,
  RECORD,
  START,
} from "./fake-gateway.ts";

type Call = (client: Client) => Promise<unknown>;

const REPEATABLE: Record<string, Call> = {
  "a read": (client) => client.sandboxes.get("name"),
  "a create": (client) => client.sandboxes.create(),
  "a delete by id": (client) => client.sandboxes.delete(ID),
  "an update by id": (client) => client.sandboxes.update(ID, { name: "new" }),
  "an upload of bytes": (client) => client.files.write(ID, "f", "text"),
  "a command in a known generation": (client) =>
    client.commands.start(ID, { command: "x", generation: 1 }),
};

const UNREPEATABLE: Record<string, Call> = {
  "a delete by name": (client) => client.sandboxes.delete("name"),
  "a delete by a name that looks like another kind of id": (client) => client.volumes.delete(ID),
  "a delete by filter": (client) => client.sandboxes.deleteMany({ labels: { a: "1" } }),
  "a delete by path": (client) => client.files.remove(ID, "f"),
  "an update by name": (client) => client.sandboxes.update("name", { name: "new" }),
  "a move": (client) => client.files.move(ID, "a", "b"),
  "a new key": (client) => client.keys.create(),
  "a command in an unknown generation": (client) => client.commands.start(ID, { command: "x" }),
  "input in an unknown generation": (client) => client.commands.writeStdin(ID, "cm1", "x"),
};

for (const [name, call] of Object.entries(REPEATABLE)) {
  test(`${name} is sent again unchanged after a lost answer`, async (t) => {
    const { client, requests } = await fakeGateway(
      t,
      hangUp,
      failure(503, "unavailable"),
      json(RECORD),
    );
    await call(client);
    const sent = requests.map(
      ({ line, headers, body }) => `${line} ${headers["idempotency-key"]} ${body}`,
    );
    assert.deepEqual(sent, Array(3).fill(sent[0]));
    assert.equal(sent[0]?.startsWith("POST"), "idempotency-key" in (requests[0]?.headers ?? {}));
  });
}

for (const [name, call] of Object.entries(UNREPEATABLE)) {
  test(`${name} is sent again only while it has had no effect`, async (t) => {
    const { client, requests } = await fakeGateway(
      t,
      failure(429, "rate_limited"),
      failure(503, "no_leader"),
      hangUp,
    );
    await assert.rejects(call(client), TransportError);
    assert.equal(requests.length, 3);
  });
}

test("an error that waiting does not cure comes at once", async (t) => {
  const errors = {
    no_capacity: 503,
    quota_exceeded: 429,
    start_failed: 500,
    agent_unresponsive: 502,
  };
  for (const [code, status] of Object.entries(errors)) {
    const { client, requests } = await fakeGateway(t, failure(status, code));
    await assert.rejects(client.sandboxes.create(), { code });
    assert.equal(requests.length, 1);
  }
});

test("a load balancer's error and a body that breaks off are retried", async (t) => {
  const { client } = await fakeGateway(
    t,
    (response) => response.writeHead(502).end("Bad Gateway"),
    (response) =>
      response.writeHead(200, { "content-length": 99 }).write("{", () => response.destroy()),
    json(RECORD),
  );
  assert.deepEqual(await client.sandboxes.get(ID), RECORD);
});

test("a delete that finds its own work done succeeds", async (t) => {
  const { client } = await fakeGateway(t, hangUp, failure(404, "not_found"));
  await client.sandboxes.delete(ID);
  await assert.rejects(client.sandboxes.delete(ID), NotFoundError);
});

test("no retry comes before Retry-After", async (t) => {
  const error = apiError({ code: "rate_limited", message: "", retryable: true, retry_after: 3 });
  assert.ok((new Backoff(30).next(error) ?? 0) >= 3000);

  const { client, requests } = await fakeGateway(
    t,
    failure(429, "rate_limited", { "retry-after": 31 }),
  );
  await assert.rejects(client.sandboxes.get(ID), { code: "rate_limited", retry_after: 31 });
  assert.equal(requests.length, 1);
});

test("an abort ends the wait for a retry", async (t) => {
  const abort = new AbortController();
  const { client } = await fakeGateway(t, (response, request) => {
    failure(429, "rate_limited", { "retry-after": 3000 })(response, request);
    setTimeout(() => abort.abort(new Error("enough")), 50);
  });
  await assert.rejects(
    client.sandboxes.get(ID, { signal: abort.signal, retrySeconds: 9000 }),
    /enough/,
  );
});

test("a repeated command is pinned to the generation from before its first attempt", async (t) => {
  const { client, header } = await fakeGateway(
    t,
    json(RECORD),
    hangUp,
    events(""),
    failure(409, "history_changed"),
    json({ ...RECORD, generation: 8 }),
  );
  const box = await Sandbox.get(ID, { client });
  await assert.rejects(box.run("deploy"), HistoryChangedError);
  assert.deepEqual(header("coppice-generation").slice(1, 4), [undefined, "7", "7"]);
  assert.equal(box.info.generation, 8);
});

test("a guest that has no room for keys gets a command without one, once", async (t) => {
  const full = failure(429, "limit_exceeded");
  const { client, header } = await fakeGateway(
    t,
    json(RECORD),
    full,
    events(START + exit()),
    full,
    hangUp,
    full,
  );
  const box = await Sandbox.get(ID, { client });
  assert.ok((await box.run("true")).ok);
  await assert.rejects(box.run("true"), TransportError);
  await assert.rejects(box.run("true", { idempotencyKey: "mine" }), { code: "limit_exceeded" });
  assert.deepEqual(header("idempotency-key").slice(1).map(Boolean), [
    true,
    false,
    true,
    false,
    true,
  ]);
});

test("input waits for a command that is slow to read it", async (t) => {
  const full = failure(429, "limit_exceeded");
  const { client, requests } = await fakeGateway(t, noContent, full, noContent);
  await client.commands.writeStdin(ID, "cm1", `${"a".repeat(1 << 20)}end`);
  assert.deepEqual(
    requests.map(({ body }) => body.length),
    [1 << 20, 3, 3],
  );
});

test("a stream is uploaded once, and an opener once for each attempt", async (t) => {
  async function* content() {
    yield* ["a", "b"];
  }
  const { client, requests } = await fakeGateway(t, failure(503, "no_leader"), hangUp, noContent);
  await assert.rejects(client.files.write(ID, "f", content()), { code: "no_leader" });
  await client.files.write(ID, "f", content);
  assert.deepEqual(
    requests.map(({ body }) => String(body)),
    ["ab", "ab", "ab"],
  );
});

test("a dead guest, a dead network and a wrong URL are told apart", async (t) => {
  const gateway = await fakeGateway(t, failure(409, "sandbox_failed"), (response) => {
    response.destroy();
    gateway.stop();
  });
  await assert.rejects(gateway.client.files.stat(ID, "f"), GuestError);

  // Its last attempts cannot connect, but its first may have had an effect.
  const error = await gateway.client.sandboxes.create({ retrySeconds: 0.3 }).catch((it) => it);
  assert.equal(error.constructor, TransportError);
  assert.equal(error.idempotencyKey, gateway.header("idempotency-key")[1]);

  const fresh = new Client({ url: gateway.url, apiKey: "k", retrySeconds: Infinity });
  await assert.rejects(fresh.ready(), ConnectError);
});
