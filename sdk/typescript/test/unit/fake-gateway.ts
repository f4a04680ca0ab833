/** An HTTP server on loopback that answers as a test tells it to, and records what it was asked. */

import { once } from "node:events";
import { createServer, type IncomingHttpHeaders, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { buffer } from "node:stream/consumers";
import type { TestContext } from "node:test";
import { Client } from "../../src/node/index.ts";

export const ID = `sb${"0".repeat(18)}`;
export const RECORD = { id: ID, generation: 7 };

export interface Received {
  /** Such as `GET /v1/sandboxes?limit=2`. */
  line: string;
  headers: IncomingHttpHeaders;
  body: Buffer;
}

export type Answer = (response: ServerResponse, request: Received) => unknown;

export const json =
  (body: unknown, status = 200, headers = {}): Answer =>
  (response) => {
    const text = Buffer.from(JSON.stringify(body));
    response.writeHead(status, { "content-length": text.length, ...headers }).end(text);
  };

export const failure = (status: number, code: string, headers = {}): Answer =>
  json({ code, message: code, request_id: "r1", retryable: status >= 429 }, status, {
    "x-request-id": "r1",
    ...headers,
  });

export const noContent: Answer = (response) => response.writeHead(204).end();

/** The request has arrived, and its answer is lost. */
export const hangUp: Answer = (response) => response.destroy();

export const sse = (event: string, id: string | number, data: unknown): string =>
  `event: ${event}\nid: ${id}\ndata: ${JSON.stringify(data)}\n\n`;

export const START = sse("start", 0, { id: "cm1" });
export const exit = (fields = {}) =>
  sse("exit", "end", { exit_code: 0, reason: "exited", ...fields });

export const events =
  (body: string | Uint8Array, then: "end" | "break" | "stay" = "end"): Answer =>
  (response) => {
    response.writeHead(200, { "content-type": "text/event-stream" }).flushHeaders();
    if (then === "end") response.end(body);
    else response.write(body, () => then === "break" && response.socket?.end());
  };

/** Gives the answers in turn, and repeats the last. */
export async function fakeGateway(t: TestContext, ...answers: Answer[]) {
  const requests: Received[] = [];
  const server = createServer(async (request, response) => {
    const body = await buffer(request).catch(() => undefined);
    if (!body) return;
    const received = { line: `${request.method} ${request.url}`, headers: request.headers, body };
    const answer = answers[requests.length] ?? answers.at(-1);
    requests.push(received);
    answer?.(response, received);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const stop = () => server.close().closeAllConnections();
  t.after(stop);
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  return {
    url,
    server,
    stop,
    requests,
    client: new Client({ url, apiKey: "cop_key" }),
    lines: () => requests.map((request) => request.line),
    header: (name: string) => requests.map((request) => request.headers[name]),
  };
}
