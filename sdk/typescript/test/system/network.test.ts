/** It runs on the isolated network, whose web server records what reaches it. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { Client, scoped } from "../../src/node/index.ts";
import { create, until } from "./cluster.ts";

const HOST = "a.example.test";

test("a refused host is logged, and once allowed gets its secret", async (t) => {
  const { secrets } = new Client();
  await secrets.set("TOKEN", { value: "hidden", hosts: [HOST] });
  t.after(() => secrets.delete("TOKEN"));

  await scoped(create(), async (box) => {
    const curl = () => box.run(["curl", "-sS", `https://${HOST}/`]);
    assert.equal((await curl()).ok, false);
    await until("the refusal is logged", async () =>
      (await box.networkLog().all()).some((it) => it.host === HOST && it.outcome === "refused"),
    );
    const credential = { host: HOST, header: "Authorization", value: `Bearer \${secret.TOKEN}` };
    await box.setNetwork({ allow: [HOST], credentials: [credential] });
    assert.match((await curl()).check().stdout, /hello/);
  });
});
