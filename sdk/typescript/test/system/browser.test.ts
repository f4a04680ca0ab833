/** Chromium loads the SDK's source from a server that also passes the API's routes on. */

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer, request as forward } from "node:http";
import type { AddressInfo } from "node:net";
import { json } from "node:stream/consumers";
import { test } from "node:test";
import ts from "typescript";
import { Sandbox } from "../../src/node/index.ts";
import { temporaryDirectory } from "../support.ts";
import { labels } from "./cluster.ts";

const PAGE = '<script type="module" src="/test/system/browser-page.ts"></script>';
const CHROMIUM_FLAGS = [
  "--headless",
  "--no-sandbox",
  "--disable-gpu",
  "--disable-background-networking",
  "--no-proxy-server",
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

function compile(path: string): string {
  const source = readFileSync(new URL(`../..${path}`, import.meta.url), "utf8");
  const compilerOptions = { target: ts.ScriptTarget.ES2022, module: ts.ModuleKind.ES2022 };
  return ts.transpileModule(source, { compilerOptions }).outputText;
}

test("a page creates, uses and deletes a sandbox", async (t) => {
  const server = createServer(async (request, response) => {
    const { url = "", method, headers } = request;
    if (url.startsWith("/v1/")) {
      const upstream = forward(process.env.COPPICE_URL + url, { method, headers }, (answer) =>
        answer.pipe(response.writeHead(answer.statusCode ?? 502, answer.headers)),
      );
      request.pipe(upstream);
    } else if (/^[\w/-]+\.ts$/.test(url)) {
      response.setHeader("content-type", "text/javascript").end(compile(url));
    } else if (url === "/settings") {
      response.end(JSON.stringify({ apiKey: process.env.COPPICE_API_KEY, labels }));
    } else if (url === "/report") {
      server.emit("report", await json(request));
    } else {
      response.setHeader("content-type", "text/html").end(PAGE);
    }
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const page = `http://127.0.0.1:${(server.address() as AddressInfo).port}/`;
  const profile = `--user-data-dir=${temporaryDirectory(t)}`;
  const browser = spawn("chromium", [...CHROMIUM_FLAGS, profile, page], { stdio: "ignore" });

  const [report] = await once(server, "report");
  browser.kill();
  await once(browser, "exit");
  server.close().closeAllConnections();
  assert.deepEqual(report, {
    output: "from a File, from a stream",
    download: "from",
    missing: "NotFoundError",
    local: "ConfigError",
  });
  assert.deepEqual(await Sandbox.list({ labels }).all(), []);
});
