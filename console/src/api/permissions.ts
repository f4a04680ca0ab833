/** What a key may do. The server enforces it; the console only leaves out what would be refused. */

import type { models } from "@coppice/sdk";
import { capitalize } from "../format";
import { useSession } from "./SessionProvider";

/** What a route needs, as in its `security` in the OpenAPI file. */
export type Requirement = [scope: "read" | "use" | "manage" | "admin", reach?: "tenant"];

/** Whether the key is limited to a sandbox, to labels or to volumes. */
export function isLimited(key: models.Key): boolean {
  return Boolean(key.sandbox || key.volumes || Object.keys(key.labels).length > 0);
}

export function useCan(): (...requirement: Requirement) => boolean {
  const { key } = useSession();
  return (scope, reach) =>
    scope === "admin" ? key.admin : key.scopes.includes(scope) && !(reach && isLimited(key));
}

/** The most that a key may do, in one word. */
export function describeAccess(key: models.Key): string {
  return key.admin ? "Admin" : capitalize(key.scopes.at(-1) ?? "none");
}
