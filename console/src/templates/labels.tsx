/** How templates and builds are described wherever they appear. */

import type { models } from "@coppice/sdk";
import { capitalize, formatDuration, formatMib, plural } from "../format";
import { Badge, type Tone, withQuery } from "../ui";
import styles from "./labels.module.css";

const BUILD_TONES: Record<string, Tone> = { building: "info", ready: "success", failed: "danger" };

/** Only the message tells a cancelled build from one that failed, so this decides nothing but words. */
export function wasCancelled({ error }: models.Build): boolean {
  return error?.message.startsWith("it was cancelled") ?? false;
}

export function BuildBadge({ build }: { build: models.Build }) {
  if (wasCancelled(build)) return <Badge dot>Cancelled</Badge>;
  return (
    <Badge tone={BUILD_TONES[build.state]} dot>
      {capitalize(build.state)}
    </Badge>
  );
}

export function TemplateBadge({ template }: { template: models.Template }) {
  const [tone, text]: [Tone, string] = template.progress
    ? ["info", "Building"]
    : template.built
      ? ["success", "Ready"]
      : template.built_in
        ? ["neutral", "Built on first use"]
        : ["warning", "No version"];
  return (
    <Badge tone={tone} dot>
      {text}
    </Badge>
  );
}

export function Tags({ tags }: { tags: readonly string[] }) {
  return (
    <span className={styles.tags} title={tags.join(", ")}>
      {tags.slice(0, 3).map((tag) => (
        <Badge key={tag}>{tag}</Badge>
      ))}
      {tags.length > 3 && <Badge>+{tags.length - 3}</Badge>}
    </span>
  );
}

export function describeSize({ vcpus, memory_mib, disk_mib }: models.Template | models.Build) {
  return `${plural(vcpus, "vCPU")} · ${formatMib(memory_mib)} · ${formatMib(disk_mib)} disk`;
}

export function secondsBetween(start: string, end: string): number {
  return Math.max(Date.parse(end) - Date.parse(start), 0) / 1000;
}

export function describeDuration({ created_at, ended_at }: models.Build): string {
  return ended_at ? formatDuration(secondsBetween(created_at, ended_at)) : "—";
}

/** What to call a template in a create. Its name alone means the tag `latest`, which it may lack. */
export function referenceTo({ name, tags = {} }: models.Template): string {
  const [tag] = Object.keys(tags);
  return tag === undefined || "latest" in tags ? name : `${name}:${tag}`;
}

/** The address of the form for a new sandbox, with `NAME`, `NAME:TAG` or `NAME@BUILD` chosen. */
export function newSandboxHref(template: string): string {
  return withQuery("/sandboxes", { new: "1", template });
}
