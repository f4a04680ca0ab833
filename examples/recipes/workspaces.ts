// A long-lived workspace for each user, from docs/recipes.md.

import { Client, NameTakenError, NotFoundError, Sandbox } from "@coppice/sdk";

const DAY_S = 24 * 60 * 60;

/** Returns the user's workspace, running. `user` is an id of your own, such as a number. */
async function workspace(user: number): Promise<Sandbox> {
  const name = `workspace-${user}`;
  try {
    const box = await Sandbox.get(name);
    const { state, generation } = box.info;
    // A failed sandbox still has its files. The key keeps two requests from both booting it.
    const reboot = { disk_only: true, idempotencyKey: `reboot-${box.id}-${generation}` };
    await box.resume(state === "failed" ? reboot : {});
    return box;
  } catch (error) {
    if (!(error instanceof NotFoundError)) throw error;
  }
  try {
    return await Sandbox.create({
      name,
      labels: { user: String(user) },
      memory_mib: 256,
      idle_suspend_s: 600,
      retain_s: 90 * DAY_S,
      checkpoint_s: 60,
    });
  } catch (error) {
    // Another request of the same user has just created it.
    if (error instanceof NameTakenError) return workspace(user);
    throw error;
  }
}

// The first visit. The suspend stands in for ten idle minutes.
const box = await workspace(42);
await box.files.write("notes.txt", "Where I left off");
await box.suspend();

// A later visit. Your server gives the browser a key for this one sandbox.
const { id, client } = await workspace(42);
const { secret } = await client.keys.create({ scopes: ["use"], sandbox: id, ttl_s: 900 });

// The browser uses that key.
const mine = await Sandbox.get(id, { client: new Client({ url: client.url, apiKey: secret }) });
console.log((await mine.run("cat notes.txt")).stdout);

// The user closes their account.
await box.delete();
