// The program of docs/tutorial.md.

import { Client, Sandbox, scoped } from "@coppice/sdk";

const { REPO_URL: repo, GIT_TOKEN: token } = process.env;
if (!repo || !token) throw new Error("Set REPO_URL and GIT_TOKEN");
const index = process.env.PACKAGE_INDEX ?? "https://pypi.org/simple";
const gitHost = new URL(repo).host;

const client = new Client();
await client.secrets.set("TUTORIAL_TOKEN", { value: token, hosts: [gitHost] });
const password = `\${secret.TUTORIAL_TOKEN}`;
const box = await Sandbox.create({
  memory_mib: 256,
  ttl_s: 3600,
  timeline: 20,
  network: {
    allow: [gitHost, new URL(index).host, "files.pythonhosted.org"],
    credentials: [{ host: gitHost, basic: { username: "git", password } }],
  },
});
await box.run(["git", "clone", repo, "/work"], { check: true });
console.log(...(await box.files.list("/work").all()).map((entry) => entry.name));

const install = ["pip", "install", "--index-url", index, "-r", "requirements.txt"];
await box.run(install, { cwd: "/work", check: true });

const test = (sandbox: Sandbox) => sandbox.run("python3 -m unittest 2>&1", { cwd: "/work" });
console.log((await test(box)).stdout);

const server = await box.start("python3 server.py", { cwd: "/work" });
for await (const _ of await server.events()) break; // It prints a line once it listens.
console.log("Open", (await box.portUrl(8000)).url);

const page = async (sandbox: Sandbox) => (await sandbox.request(8000, "/")).text();
console.log(await page(box));

const fixes = [
  "max(stable, key=float)",
  "max(stable, key=lambda v: [int(n) for n in v.split('.')])",
  "max(stable, key=Version)",
];

async function tryFix(branch: Sandbox, fix: string) {
  const source = await branch.files.readText("/work/releases.py");
  await branch.files.write("/work/releases.py", source.replace("max(stable)", fix));
  return { branch, fix, result: await test(branch) };
}

const winner = await scoped(box.branch(fixes.length), async (branches) => {
  const attempts = await branches.gather((branch, i) => tryFix(branch, fixes[i]));
  for (const { fix, result } of attempts) {
    console.log(fix, "->", result.stdout.trimEnd().split("\n").at(-1));
  }
  return attempts.find(({ result }) => result.ok)?.branch.keep();
});
if (!winner) throw new Error("No fix passed the tests");

console.log(await page(winner));
const changes = { from: box.id, path: "/work", exclude: ["__pycache__"] };
for await (const entry of winner.diff(changes)) console.log(entry.change, entry.path);
console.log(new TextDecoder().decode(await winner.patch(changes)));

await winner.run("rm -r /work", { check: true });
await winner.undo();
console.log("After the undo:", await page(winner));

await box.delete();
await winner.delete();
await client.secrets.delete("TUTORIAL_TOKEN");
