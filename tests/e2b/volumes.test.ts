// Volumes through E2B's JavaScript SDK. `topics/e2b.rs` runs this.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { Sandbox, Volume, VolumePathNotFoundError } from "e2b";

// With any other, what the SDK does not send to Coppice could go to the hosted service.
assert.match(process.env.E2B_DOMAIN ?? "", /\.invalid$/);

const volume: Volume = await Volume.create(`js-${crypto.randomUUID().slice(0, 8)}`);
after(async () => assert.ok(await Volume.destroy(volume.volumeId)));

test("files are written, listed, changed, read and removed", async () => {
  await assert.rejects(volume.writeFile("/a/b", "text"), VolumePathNotFoundError);
  assert.equal((await volume.makeDir("/a")).type, "directory");
  const entry = await volume.writeFile("/a/b", new Blob(["text"]).stream());
  assert.ok(entry.size === 4 && entry.mtime.getTime() > 0);
  assert.equal((await volume.updateMetadata("/a/b", { mode: 0o600 })).mode, 0o600);

  const again = await Volume.connect(volume.volumeId);
  const paths = (await again.list("/", { depth: 2 })).map((found) => found.path);
  assert.deepEqual(paths, ["/a", "/a/b"]);
  assert.equal(await again.readFile("/a/b"), "text");
  await again.remove("/a");
  assert.equal(await volume.exists("/a/b"), false);
  assert.ok((await Volume.list()).some((found) => found.name === volume.name));
});

test("a sandbox mounts it", async () => {
  await volume.writeFile("/note", "from outside");
  const sandbox = await Sandbox.create({ volumeMounts: { "/mnt/data": volume } });
  try {
    const mounts = (await sandbox.getInfo()).volumeMounts;
    assert.deepEqual(mounts, [{ name: volume.name, path: "/mnt/data" }]);
    assert.equal(await sandbox.files.read("/mnt/data/note"), "from outside");
    await sandbox.files.write("/mnt/data/reply", "from inside");
  } finally {
    await sandbox.kill();
  }
  assert.equal(await volume.readFile("/reply"), "from inside");
});
