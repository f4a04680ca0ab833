import assert from "node:assert/strict";
import { getEventListeners } from "node:events";
import { test } from "node:test";
import { OutputBuffer } from "../../src/handles/output-buffer.ts";
import { LineSplitter } from "../../src/http/bytes.ts";
import { SseConnection, SseParser } from "../../src/http/sse.ts";
import {
  CommandFailedError,
  CommandLostError,
  GuestError,
  ProtocolError,
  Sandbox,
  SandboxSuspendedError,
  TransportError,
} from "../../src/node/index.ts";
import { seededRandom } from "../support.ts";
import {
  events,
  exit,
  failure,
  fakeGateway,
  ID,
  json,
  noContent,
  RECORD,
  START,
  sse,
} from "./fake-gateway.ts";

test("events are the same wherever their chunks end", () => {
  const wire = Buffer.from(
    ": keep-alive\n\nevent: a\r\nid: 1\r\ndata: é\r\ndata:🌳\r\n\r\nevent:b\ndata\n\nevent: cut",
  );
  const random = seededRandom(1);
  for (let round = 0; round < 200; round++) {
    const [parser, messages] = [new SseParser(), []] as [SseParser, unknown[]];
    for (let start = 0, end = 0; start < wire.length; start = end) {
      end += 1 + random(12);
      messages.push(...parser.push(wire.subarray(start, end)));
    }
    assert.deepEqual(messages, [
      { event: "a", id: "1", data: "é\n🌳" },
      { event: "b", id: "1", data: "" },
    ]);
  }
});

test("a line without end is refused", () => {
  const lines = new LineSplitter(10);
  lines.push(Buffer.alloc(10));
  assert.throws(() => lines.push(Buffer.alloc(1)), ProtocolError);
});

test("output is whole and runs once, wherever its connections break", async (t) => {
  const pieces = Array.from({ length: 60 }, (_, index) => `línea ${index}\n`);
  const log = [...pieces.map((text, index) => sse("stdout", index + 1, { text })), exit()];
  const random = seededRandom(2);
  const { client, lines } = await fakeGateway(t, json(RECORD), (response, request) => {
    const after = Number(request.headers["last-event-id"] ?? 0);
    const rest = Buffer.from(log.slice(after).join(""));
    const start = Buffer.from(sse("start", after, { id: "cm1" }));
    const body = Buffer.concat([start, rest.subarray(0, random(600))]);
    events(body, random(2) ? "end" : "break")(response, request);
  });
  const result = await (await Sandbox.get(ID, { client })).run("count");
  assert.equal(result.stdout, pieces.join(""));
  assert.ok(lines().length > 6);
  assert.equal(lines().filter((line) => line.startsWith("POST")).length, 1);
});

test("a stream outlasts passing errors, reports them, and ends at a lasting one", async (t) => {
  const error = (code: string, retryable: boolean) =>
    sse("error", 1, { code, message: code, retryable });
  const { client, header } = await fakeGateway(
    t,
    events(START + sse("mark", 1, {}) + error("worker_unreachable", true)),
    failure(503, "unavailable"),
    events(START + sse("sandbox", 2, { id: "2" }) + error("sandbox_suspended", false)),
  );
  const seen: string[] = [];
  const changes = await client.events.follow({
    onDisconnect: (error) => seen.push(error.message),
    onReconnect: () => seen.push("back"),
  });
  await assert.rejects(async () => {
    for await (const change of changes) seen.push(change.id);
  }, SandboxSuspendedError);
  assert.deepEqual(seen, ["worker_unreachable", "unavailable", "back", "2"]);
  assert.deepEqual([...header("last-event-id"), changes.lastEventId], [undefined, "1", "1", "2"]);
});

test("a stream that makes no progress gives up", async (t) => {
  const { client } = await fakeGateway(t, events(START));
  const changes = await client.events.follow({ reconnectSeconds: 0.2 });
  await assert.rejects(changes[Symbol.asyncIterator]().next(), TransportError);
});

test("a connection that goes silent counts as broken", async (t) => {
  const body = new ReadableStream({
    start: (controller) => controller.enqueue(Buffer.from(START)),
  });
  const response = new Response(body, { headers: { "content-type": "text/event-stream" } });
  const [connection] = await SseConnection.open(response);
  const next = connection.next();
  const later = performance.now() + 45_000;
  t.mock.method(performance, "now", () => later);
  // This stands in for the socket, which keeps a real program alive.
  const alive = setInterval(() => {}, 1000);
  t.after(() => clearInterval(alive));
  await assert.rejects(next, TransportError);
});

test("closing ends a stream quietly, and an abort with its reason", async (t) => {
  const { client } = await fakeGateway(t, events(START, "stay"));
  const abort = new AbortController();
  const closed = await client.events.follow({ signal: abort.signal });
  const listeners = getEventListeners(abort.signal, "abort").length;
  const next = closed[Symbol.asyncIterator]().next();
  closed.close();
  assert.equal((await next).done, true);
  assert.equal(getEventListeners(abort.signal, "abort").length, listeners - 1);

  const aborted = (await client.events.follow({ signal: abort.signal }))
    [Symbol.asyncIterator]()
    .next();
  abort.abort(new Error("enough"));
  await assert.rejects(aborted, /enough/);
});

test("commands that follow one another share a connection", async (t) => {
  const { client, server } = await fakeGateway(t, json(RECORD), events(START + exit()));
  let connections = 0;
  server.on("connection", () => connections++);
  const box = await Sandbox.get(ID, { client });
  for (let count = 0; count < 20; count++) await box.run("true");
  assert.ok(connections <= 3, `${connections} connections`);
});

test("a result has the exact bytes, and says how the command ended", async (t) => {
  const { client } = await fakeGateway(
    t,
    json(RECORD),
    events(
      START +
        sse("stdout", 1, { base64: "/wA=" }) +
        sse("later", 1, {}) +
        sse("gap", 2, { bytes: 9 }) +
        exit(),
    ),
    events(START + sse("stderr", 1, { text: "\x1b[2Jno\n" }) + exit({ exit_code: 3 })),
    events(
      START + sse("stdout", 1, { text: "so far" }) + exit({ exit_code: null, reason: "lost" }),
    ),
    events(START + sse("stdout", 1, { text: "so far" })),
    failure(409, "sandbox_failed"),
  );
  const box = await Sandbox.get(ID, { client });
  const { stdoutBytes, stdout, truncated } = await box.run("a");
  assert.deepEqual([[...stdoutBytes], stdout, truncated], [[255, 0], "\ufffd\0", true]);

  const failed = await box.run("b", { check: true }).catch((error) => error);
  assert.ok(failed instanceof CommandFailedError);
  assert.equal(failed.message, "command cm1 exited with 3:\n\ufffd[2Jno");

  for (const command of ["lost while connected", "lost between connections"]) {
    const lost = await box.run(command).catch((error) => error);
    assert.ok(lost instanceof CommandLostError && lost instanceof GuestError, command);
    assert.equal(lost.result.stdout, "so far");
  }
});

test("an abort, or a callback that throws, kills the command", async (t) => {
  const running = events(START + sse("stdout", 1, { text: "up" }), "stay");
  const { client, requests } = await fakeGateway(
    t,
    json(RECORD),
    running,
    noContent,
    running,
    noContent,
  );
  const box = await Sandbox.get(ID, { client });
  const abort = new AbortController();
  const onStdout = () => abort.abort(new Error("enough"));
  await assert.rejects(box.run("a", { signal: abort.signal, onStdout }), /enough/);
  await assert.rejects(box.run("b", { onStdout: () => Promise.reject(new Error("mine")) }), /mine/);
  const signals = requests.filter(({ line }) => line.endsWith("/cm1/signal"));
  assert.deepEqual(
    signals.map(({ body }) => String(body)),
    Array(2).fill('{"signal":"KILL"}'),
  );
});

test("a callback or an abort kills the command, even with an error of the SDK", async (t) => {
  const running = events(START + sse("stdout", 1, { text: "up" }), "stay");
  const answers = [json(RECORD), running, noContent, running, noContent];
  const { client, lines } = await fakeGateway(t, ...answers);
  const box = await Sandbox.get(ID, { client });
  const [error, abort] = [new TransportError("from another call"), new AbortController()];
  await assert.rejects(box.run("a", { onStdout: () => Promise.reject(error) }), error);
  const onStdout = () => abort.abort(error);
  await assert.rejects(box.run("b", { signal: abort.signal, onStdout }), error);
  assert.equal(lines().filter((line) => line.endsWith("/cm1/signal")).length, 2);
});

test("long output keeps its start and its end, in bounded memory", () => {
  const random = seededRandom(3);
  for (let round = 0; round < 300; round++) {
    const limit = random(40);
    const [buffer, all] = [new OutputBuffer(limit), []] as [OutputBuffer, number[]];
    for (let pushes = random(30); pushes > 0; pushes--) {
      const bytes = Uint8Array.from({ length: random(20) }, () => random(256));
      const piece = random(4) ? "a€🌳".slice(0, 1 << random(3)) : bytes;
      buffer.push(piece);
      all.push(...Buffer.from(piece));
    }
    const kept = all.toSpliced(limit >> 1, Math.max(0, all.length - limit));
    assert.deepEqual([[...buffer.bytes()], buffer.truncated], [kept, all.length > limit]);
    assert.ok(buffer.bytes().buffer.byteLength <= 2 * limit + 20);
  }
});

test("hundreds of commands run at once under one signal, and leave no listener on it", async (t) => {
  const COUNT = 300;
  const waiting: (() => void)[] = [];
  const { signal } = new AbortController();
  const { client } = await fakeGateway(t, json(RECORD), (response, request) => {
    events(START, "stay")(response, request);
    if (waiting.push(() => response.end(exit())) < COUNT) return;
    assert.equal(getEventListeners(signal, "abort").length, 1);
    for (const end of waiting) end();
  });
  const box = await Sandbox.get(ID, { client });
  await Promise.all(Array.from({ length: COUNT }, () => box.run("wait", { signal, check: true })));
  assert.deepEqual(getEventListeners(signal, "abort"), []);
});
