import type { models } from "@coppice/sdk";

export type RuleList = "allow" | "allow_udp" | "deny";

/** A name with at least one dot. Its last label starts with a letter, so it is not an address. */
const HOST_NAME = /^([a-z0-9_-]+\.)+[a-z][a-z0-9-]*$/i;
const IPV4_ADDRESS = /^(\d{1,3}\.){3}\d{1,3}$/;
/** The ports that a rule for a name covers when it lists none. */
const WEB_PORTS = [80, 443];

/**
 * The narrowest rule that would let a refused connection through, if a missing rule was the cause.
 *
 * The guest chose the host. So one that a policy would read as more than a single host, such as
 * `public` or `*.com`, gets no rule.
 */
export function ruleToAllow(
  record: models.NetworkRecord,
): { list: RuleList; rule: string } | undefined {
  const { host, port, protocol, outcome, detail } = record;
  if (outcome !== "refused" || !detail.includes("no rule in `allow")) return undefined;
  const isName = HOST_NAME.test(host);
  if (protocol === "udp")
    return isName && port ? { list: "allow_udp", rule: `${host}:${port}` } : undefined;
  if (isName && (!port || WEB_PORTS.includes(port))) return { list: "allow", rule: host };
  if (port && (isName || IPV4_ADDRESS.test(host)))
    return { list: "allow", rule: `${host}:${port}` };
  return undefined;
}

export function formatRule(rule: models.Rule): string {
  if (typeof rule === "string") return rule;
  const ports = rule.ports?.length ? `:${rule.ports.join(",")}` : "";
  return rule.host + ports + (rule.tls ? ` (${rule.tls})` : "");
}

export function hasRule(policy: models.Network | undefined, list: RuleList, rule: string): boolean {
  return (policy?.[list] ?? []).some((it) => formatRule(it) === rule);
}

export function withRule(policy: models.Network, list: RuleList, rule: string): models.Network {
  return hasRule(policy, list, rule)
    ? policy
    : { ...policy, [list]: [...(policy[list] ?? []), rule] };
}

export function withoutRule(policy: models.Network, list: RuleList, rule: string): models.Network {
  return { ...policy, [list]: (policy[list] ?? []).filter((it) => formatRule(it) !== rule) };
}
