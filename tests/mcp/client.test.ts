// The official TypeScript client, over both transports.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const {
  COPPICE_URL = "",
  COPPICE_API_KEY = "",
  COPPICE_TEST_BINARY = "",
  COPPICE_TEST_LABEL,
} = process.env;

async function call(client: Client, name: string, input: Record<string, unknown>) {
  const result = await client.callTool({ name, arguments: input }, { timeout: 300_000 });
  const [content] = result.content;
  assert(content?.type === "text");
  return { failed: result.isError === true, text: content.text };
}

test("a model creates a sandbox over stdio, and uses it over HTTP", async (t) => {
  const local = new Client({ name: "test", version: "1" });
  t.after(() => local.close());
  await local.connect(
    new StdioClientTransport({
      command: COPPICE_TEST_BINARY,
      args: ["mcp", "--memory=256", `--label=test=${COPPICE_TEST_LABEL}`],
      env: { COPPICE_URL, COPPICE_API_KEY },
    }),
  );
  const created = await call(local, "create_sandbox", { purpose: "a test" });
  const sandbox = created.text.match(/^Created sandbox (\w+)/)?.[1];
  assert(sandbox, created.text);

  const remote = new Client({ name: "test", version: "1" });
  t.after(() => remote.close());
  await remote.connect(
    new StreamableHTTPClientTransport(new URL(`${COPPICE_URL}/mcp?sandbox=${sandbox}`), {
      requestInit: { headers: { authorization: `Bearer ${COPPICE_API_KEY}` } },
    }),
  );
  assert.deepEqual((await remote.listTools()).tools, (await local.listTools()).tools);

  const ran = await call(remote, "run_command", { sandbox, command: "seq 9999", wait_s: 280 });
  assert.match(ran.text, /^1\n2\n.*\[\d+ bytes cut.*\n9999\n\[Command \w+: exit code 0\]$/s);
  assert(ran.text.length < 17 << 10);

  const wrong = await call(local, "run_command", { sandbox });
  assert(wrong.failed && wrong.text.includes("`command`"), wrong.text);
  assert.equal((await call(local, "delete_sandbox", { sandbox })).failed, false);
});
