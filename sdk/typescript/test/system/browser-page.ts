/** The half of `browser.test.ts` that runs in Chromium. It posts what it saw to `/report`. */

import { Client, Sandbox, scoped } from "../../src/index.ts";

async function useSandbox() {
  const { apiKey, labels } = await (await fetch("/settings")).json();
  const client = new Client({ url: location.origin, apiKey });
  return scoped(Sandbox.create({ client, labels, memory_mib: 256 }), async (box) => {
    await box.files.write("/a", new File(["from a File, "], "a"));
    await box.files.write("/b", new Blob(["from a stream"]).stream());
    return {
      output: (await box.run("cat /a /b")).stdout,
      download: await (await (await box.files.open("/a", { length: 4 })).blob()).text(),
      missing: await box.files.read("/c").catch((error) => error.name),
      local: await box.files.upload("/a", "/c").catch((error) => error.name),
    };
  });
}

await fetch("/report", { method: "POST", body: JSON.stringify(await useSandbox().catch(String)) });
