/** Ports, volumes, templates, events, keys and usage. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { writeFileSync } from "node:fs";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import {
  BuildFailedError,
  Client,
  ForbiddenError,
  PortClosedError,
  Sandbox,
  scoped,
  Template,
  Volume,
} from "../../src/node/index.ts";
import { temporaryDirectory } from "../support.ts";
import { create, find, labels, unique, until } from "./cluster.ts";

const client = new Client();

const SERVERS = `
import http.server, socket, threading
web = http.server.HTTPServer(("127.0.0.1", 8000), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=web.serve_forever).start()
listener = socket.create_server(("127.0.0.1", 9000))
print("up", flush=True)
connection, _ = listener.accept()
connection.sendall(connection.makefile("rb").read())
connection.close()
`;

test("a server is reached by HTTP and through a tunnel", () =>
  scoped(create(), async (box) => {
    await box.files.write("/srv/page.txt", "served");
    const servers = await box.start(["python3", "-c", SERVERS], { cwd: "/srv" });
    await find(await servers.events(), (event) => event.type === "stdout");

    assert.equal(await (await box.request(8000, "/page.txt")).text(), "served");
    await box.revokeTokens();
    assert.equal((await box.request(8000, "/absent")).status, 404);
    assert.ok((await box.portUrl(8000)).url.includes(`8000-${box.id}`));

    await assert.rejects(box.tunnel(9001), PortClosedError);
    await scoped(box.tunnel(9000), async ({ readable, writable }) => {
      const sent = randomBytes(300_000);
      await new Blob([sent]).stream().pipeTo(writable);
      assert.ok(sent.equals(await buffer(readable)));
    });
  }));

test("a volume has versions, and a branch's copy of it goes with the branch", () =>
  scoped(Volume.create(unique("data")), async (volume) => {
    await volume.files.write("/table", "first");
    await volume.createVersion("v1");
    await volume.files.write("/table", "second");
    assert.equal(await volume.at("v1").readText("/table"), "first");
    await volume.rollback("v1");
    assert.deepEqual(
      (await volume.files.list().all()).map((entry) => entry.size_bytes),
      [5],
    );

    await scoped(
      create({ volumes: [{ volume: volume.id, path: "/data", on_branch: "copy" }] }),
      async (box) => {
        const [copy = ""] = await box.map(async (branch) => {
          assert.equal((await branch.run("cat /data/table")).stdout, "first");
          return branch.info.volumes?.[0]?.volume;
        }, 1);
        await assert.rejects(Volume.get(copy), { code: "not_found" });
      },
    );
    assert.equal(await volume.files.readText("/table"), "first");
  }));

test("a template is built from a directory, with its log", async (t) => {
  const [name, directory] = [unique("app"), temporaryDirectory(t)];
  t.after(() => client.templates.delete(name));
  const content = {
    Dockerfile: "FROM template://base\nCOPY . /app\nRUN echo built $((6 * 7))\n",
    ".dockerignore": "*.env\nDockerfile\n.dockerignore\n",
    "main.py": "",
    "secret.env": "",
  };
  for (const [file, text] of Object.entries(content)) writeFileSync(`${directory}/${file}`, text);

  const log: string[] = [];
  const build = await Template.build(`${name}:v1`, {
    directory,
    memory_mib: 256,
    onLog: (line) => log.push(line.text),
  });
  assert.deepEqual([build.state, build.tags], ["ready", ["v1"]]);
  assert.match(log.join("\n"), /built 42/);
  const listed = await scoped(create({ template: `${name}:v1` }), (box) => box.run("ls -A /app"));
  assert.equal(listed.stdout, "main.py\n");

  const dockerfile = "FROM template://base\nCOPY absent /\n";
  await assert.rejects(
    Template.build(name, { directory, dockerfile, memory_mib: 256 }),
    BuildFailedError,
  );
});

test("events, a narrow key and usage follow a sandbox", async () => {
  const own = { ...labels, job: unique("job") };
  const changes = await client.events.follow({ labels: own });
  const id = await scoped(create({ labels: own }), async (box) => {
    const key = await client.keys.create({ scopes: ["read"], sandbox: box.id, ttl_s: 600 });
    const viewed = await Sandbox.get(box.id, { client: new Client({ apiKey: key.secret }) });
    assert.ok(await viewed.files.exists("/etc"));
    await assert.rejects(viewed.run("true"), ForbiddenError);
    await client.keys.revoke(key.id);
    return box.id;
  });
  await find(changes, ({ sandbox }) => sandbox.id === id && sandbox.state === "deleted");
  const events = await client.events.list({ sandbox: id, pageSize: 1 }).all();
  assert.equal(events.at(-1)?.type, "sandbox.deleted");
  await until("its usage is counted", async () => {
    const { items } = await client.usage.get({ by: "sandbox", pageSize: 20 });
    return items.some((item) => item.group === id && item.vcpu_s > 0);
  });
});
