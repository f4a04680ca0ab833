import type { models } from "@coppice/sdk";
import { useClient, useInvalidate } from "../../api";

type PolicyChange = (policy: models.Network) => models.Network;

let previous: Promise<unknown> = Promise.resolve();

/**
 * Returns a function that changes a sandbox's policy. The API replaces a policy whole, so each change
 * waits for the one before, and starts from the server's policy and not from the one on the screen.
 */
export function useChangePolicy(sandbox: models.Sandbox): (change: PolicyChange) => Promise<void> {
  const client = useClient();
  const reread = useInvalidate("sandbox", sandbox.id);
  async function apply(change: PolicyChange) {
    const { network = {} } = await client.sandboxes.get(sandbox.id);
    await client.sandboxes.setNetwork(sandbox.id, change(network));
    await reread();
  }
  return (change) => {
    const result = previous.then(() => apply(change));
    previous = result.catch(() => {});
    return result;
  };
}
