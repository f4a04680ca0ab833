import type { models } from "@coppice/sdk";
import { errorMessage } from "../api";
import { displayName, plural } from "../format";

/** Of a browser's six connections to the gateway, the others are left for the rest of the page. */
const CONCURRENCY = 3;

/** Names one sandbox, and counts several. */
export function nameOrCount(sandboxes: readonly models.Sandbox[]): string {
  const [only] = sandboxes;
  return only && sandboxes.length === 1
    ? displayName(only)
    : plural(sandboxes.length, "sandbox", "sandboxes");
}

/** Acts on every sandbox, even if some fail, and then throws an error that says which did. */
export async function forEachSandbox(
  sandboxes: readonly models.Sandbox[],
  verb: string,
  act: (sandbox: models.Sandbox) => Promise<unknown>,
): Promise<void> {
  const queue = sandboxes.values();
  const failures: string[] = [];
  async function work() {
    for (const sandbox of queue) {
      await act(sandbox).catch((error) =>
        failures.push(`${displayName(sandbox)}: ${errorMessage(error)}`),
      );
    }
  }
  await Promise.all(Array.from({ length: CONCURRENCY }, work));
  if (failures.length === 0) return;
  if (sandboxes.length === 1) throw new Error(`Could not ${verb} ${failures[0]}`);
  const reasons = failures.slice(0, 3).join("; ") + (failures.length > 3 ? "; …" : "");
  throw new Error(`Could not ${verb} ${failures.length} of ${nameOrCount(sandboxes)}. ${reasons}`);
}
