import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";
import { test } from "node:test";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { collect } from "../../src/http/bytes.ts";
import { packBuildContext } from "../../src/node/build-context.ts";
import { parseDockerignore } from "../../src/node/dockerignore.ts";
import { ProtocolError, Sandbox, TransportError } from "../../src/node/index.ts";
import { decodeHeader, EntryType, encodeHeader, padding } from "../../src/node/tar-header.ts";
import { packTar } from "../../src/node/tar-pack.ts";
import { unpackTar } from "../../src/node/tar-unpack.ts";
import { seededRandom, temporaryDirectory } from "../support.ts";
import { type Answer, failure, fakeGateway, ID, json, RECORD } from "./fake-gateway.ts";

const shell = (script: string, cwd: string, input?: Uint8Array) =>
  execFileSync("bash", ["-ec", script], { cwd, ...(input && { input }) });

/** Each entry is a type, a name, and the content or the link's target. */
function archive(...entries: [type: string, name: string, text?: string][]): Buffer {
  const blocks = entries.flatMap(([type, name, text = ""]) => {
    const [content, link] = type === EntryType.file ? [text, ""] : ["", text];
    const header = encodeHeader({ name, type, link, size: content.length, mode: 0o6755, mtime: 0 });
    return [header, Buffer.from(content), Buffer.alloc(padding(content.length))];
  });
  return Buffer.concat([...blocks, Buffer.alloc(1024)]);
}

test("a directory survives our tar and GNU's, in both directions", async (t) => {
  const dir = temporaryDirectory(t);
  shell(
    `mkdir -p from/empty from/$(printf 'd%.0s' {1..120}) theirs; cd from
     (cd d*; echo deep > file); : > nothing; head -c 70001 /dev/urandom > é; echo odd > $'\\xff'
     echo run > script; chmod 755 script; ln script hard; ln -s d*/file link; ln -s /absent broken`,
    dir,
  );
  shell("tar -xC theirs", dir, await collect(packTar(`${dir}/from`)));
  await unpackTar(`${dir}/ours`, Readable.from([shell("tar -cC from --format=gnu .", dir)]));
  for (const copy of ["theirs", "ours"]) {
    shell(`diff -r --no-dereference from ${copy}; test -x ${copy}/script -a ! -x ${copy}/é`, dir);
  }
});

test("a header holds a size of 8 GiB and more", () => {
  for (const size of [2 ** 33 - 1, 2 ** 33, 2 ** 40 + 5]) {
    const header = { name: "big", type: EntryType.file, mode: 0o644, size, mtime: 1, link: "" };
    assert.deepEqual(decodeHeader(encodeHeader(header)), header);
  }
});

test("an archive changes nothing outside its target", async (t) => {
  const dir = temporaryDirectory(t);
  const { file, symlink, hardLink, directory } = EntryType;
  fs.writeFileSync(`${dir}/victim`, "safe");
  const refused = [
    archive([file, "../victim", "x"]),
    archive([file, `${dir}/victim`, "x"]),
    archive([symlink, "up", ".."], [file, "up/victim", "x"]),
    archive([symlink, "up", ".."], [directory, "up"]),
    archive([symlink, "up", ".."], [hardLink, "a", "up/victim"]),
    archive([symlink, "out", "../victim"], [hardLink, "a", "out"]),
    archive([hardLink, "a", "../victim"]),
    archive([symlink, ".", ".."]),
    archive([file, "a/".repeat(300)]),
    archive([file, "a", "cut short"]).subarray(0, 515),
    archive([file, "a", "no end"]).subarray(0, 1024),
  ];
  for (const [index, tar] of refused.entries()) {
    await assert.rejects(
      unpackTar(`${dir}/${index}`, Readable.from([tar])),
      ProtocolError,
      `${index}`,
    );
  }
  await unpackTar(
    `${dir}/ok`,
    Readable.from([archive([symlink, "a", "../victim"], [file, "a", "x"], ["3", "device"])]),
  );
  assert.deepEqual(fs.readdirSync(`${dir}/ok`), ["a"]);
  assert.equal(fs.lstatSync(`${dir}/ok/a`).mode & 0o7700, 0o700);
  assert.equal(fs.readFileSync(`${dir}/victim`, "utf8"), "safe");
});

test("an archive that breaks off spoils no file, and exposes no private directory", async (t) => {
  const dir = temporaryDirectory(t);
  shell("mkdir -p from/a to; chmod 700 from/a; seq 9999 > from/b; echo mine > to/b", dir);
  const tar = await collect(packTar(`${dir}/from`));
  const broken = Readable.from([tar.subarray(0, 4096)]);
  await assert.rejects(unpackTar(`${dir}/to`, broken), ProtocolError);
  assert.deepEqual(fs.readdirSync(`${dir}/to`), ["a", "b"]);
  assert.equal(fs.readFileSync(`${dir}/to/b`, "utf8"), "mine\n");
  await unpackTar(`${dir}/to`, Readable.from([tar]));
  assert.equal(fs.statSync(`${dir}/to/a`).mode & 0o777, 0o700);
  shell("diff -r from to", dir);
});

test("a build reads the ignore file of the Dockerfile that it builds", async (t) => {
  const dir = temporaryDirectory(t);
  const sent = async (dockerfile?: string) => {
    const context = await packBuildContext(dir, dockerfile);
    const tar = await collect(context.open()).finally(context.remove);
    return String(shell("tar -t | grep -x '[abc]' | xargs", dir, tar));
  };
  shell("touch a b c Containerfile; echo a > .dockerignore; echo b > Dockerfile.dockerignore", dir);
  assert.deepEqual([await sent(), await sent("FROM x")], ["b c\n", "b c\n"]);
  shell("echo c > Containerfile.dockerignore", dir);
  assert.equal(await sent(), "a b\n");
  shell("touch Dockerfile", dir);
  assert.equal(await sent(), "a c\n");
});

test("random archives stay inside their target too", async (t) => {
  const dir = temporaryDirectory(t);
  const random = seededRandom(4);
  const pick = (choices: string[]) => choices[random(choices.length)] ?? "";
  const path = () =>
    Array.from({ length: 1 + random(2) }, () => pick(["a", "a", "b", ".", "..", "victim"])).join(
      "/",
    );
  fs.writeFileSync(`${dir}/victim`, "safe");
  for (let round = 0; round < 300; round++) {
    const tar = archive(
      ...Array.from({ length: 4 }, (): [string, string, string] => [
        pick(["0", "1", "2", "2", "5", "L"]),
        path(),
        path(),
      ]),
    );
    if (random(10) === 0) tar[random(tar.length)] = random(256);
    await unpackTar(`${dir}/target`, Readable.from([tar])).catch(() => {});
    assert.deepEqual(fs.readdirSync(dir).sort(), ["target", "victim"]);
    assert.deepEqual(
      [fs.readFileSync(`${dir}/victim`, "utf8"), fs.statSync(`${dir}/victim`).nlink],
      ["safe", 1],
    );
    fs.rmSync(`${dir}/target`, { recursive: true });
  }
});

test("a .dockerignore is read as Docker reads it", async (t) => {
  const cases: [rules: string, excluded: string[], kept: string[]][] = [
    ["\ufeff.env\r\n# x\r\n\r\n", [".env", ".env/a"], ["a/.env", "xenv", ".envrc", "# x"]],
    ["/build/\n./a/../b", ["build", "build/x", "b"], ["a", "a/build"]],
    ["*.md\n!README*.md\nREADME-secret.md", ["a.md", "README-secret.md"], ["README.md", "d/a.md"]],
    [
      "**/*.pem\n**.log\nx/**/y",
      ["k.pem", "a/b/k.pem", "a/b.log", "x/y", "x/1/2/y"],
      ["pem", "xy"],
    ],
    [
      "t?p\n[a-c]1\n[^x]2\n\\*3\n{a,b}\n🌳",
      ["tmp", "b1", "y2", "*3", "{a,b}", "🌳"],
      ["t/p", "d1", "x2", "a3", "a"],
    ],
  ];
  for (const [rules, excluded, kept] of cases) {
    assert.deepEqual([...excluded, ...kept].filter(parseDockerignore(rules).excludes), excluded);
  }
  const dir = temporaryDirectory(t);
  shell("mkdir -p big/keep other; touch big/keep/a big/b other/c top", dir);
  const tar = await collect(packTar(dir, parseDockerignore("big\nother\n!big/keep")));
  assert.equal(String(shell("tar -t", dir, tar)), "big/keep\nbig/keep/a\ntop\n");
});

test("a download that breaks off starts again, and never leaves half a file", async (t) => {
  const dir = temporaryDirectory(t);
  const broken: Answer = (response) => response.write("half", () => response.socket?.end());
  const file = json({ kind: "file" });
  const { client } = await fakeGateway(
    t,
    json(RECORD),
    file,
    broken,
    (response) => response.end("whole"),
    file,
    broken,
  );
  const { files } = await Sandbox.get(ID, { client });
  await files.download("f", `${dir}/f`);
  await assert.rejects(files.download("f", `${dir}/f`, { retrySeconds: 0 }), TransportError);
  assert.deepEqual([fs.readdirSync(dir), fs.readFileSync(`${dir}/f`, "utf8")], [["f"], "whole"]);
});

test("a range is cut from a file that is sent whole", async (t) => {
  const { client, header } = await fakeGateway(t, (response) => response.end("0123456789"));
  const download = await client.files.read(ID, "/proc/x", { offset: 2, length: 3 });
  assert.deepEqual([await download.text(), ...header("range")], ["234", "bytes=2-4"]);
  await assert.rejects(download.bytes(), /already been read/);
});

test("a source's own error abandons the upload, and is not retried", async (t) => {
  const { client, requests } = await fakeGateway(t, json({}));
  const open = t.mock.fn(async function* () {
    yield "half";
    throw new Error("mine");
  });
  await assert.rejects(client.files.write(ID, "f", open), { message: "mine" });
  assert.deepEqual([open.mock.callCount(), requests], [1, []]);
});

test("a sandbox that is gone does not pass for a missing file", async (t) => {
  const missing = failure(404, "not_found");
  const { client } = await fakeGateway(t, json(RECORD), missing, json({}), missing);
  const { files } = await Sandbox.get(ID, { client });
  assert.equal(await files.exists("f"), false);
  await assert.rejects(files.exists("f"), { code: "not_found" });
});

test("transfers hold little of what they carry", async (t) => {
  const MIB = 128;
  setFlagsFromString("--expose-gc");
  setFlagsFromString("--no-concurrent-array-buffer-sweeping");
  const collectGarbage = runInNewContext("gc");
  const heldMib: number[] = [];
  async function* content() {
    for (let index = 1; index <= MIB * 16; index++) {
      yield new Uint8Array(64 << 10);
      if (index % 1024 > 0) continue;
      collectGarbage();
      heldMib.push(process.memoryUsage().arrayBuffers >> 20);
    }
  }
  const { client, server } = await fakeGateway(t);
  server.removeAllListeners("request").on("request", (request, response) => {
    if (request.method === "GET") pipeline(content, response);
    else request.resume().on("end", () => response.writeHead(204).end());
  });

  await client.files.write(ID, "f", content());
  let received = 0;
  for await (const chunk of await client.files.read(ID, "f")) received += chunk.length;
  assert.equal(received, MIB << 20);
  assert.equal(heldMib.length, 4);
  assert.ok(Math.max(...heldMib) < MIB / 4, `held ${heldMib} MiB`);
});
