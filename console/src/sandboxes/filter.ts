import type { models } from "@coppice/sdk";

/** Which sandboxes the list shows. An empty field matches all, but for the deleted ones. */
export interface SandboxFilter {
  search: string;
  state: string;
  template: string;
  labels: Record<string, string>;
}

export const STATES = [
  "running",
  "paused",
  "suspended",
  "failed",
  "unreachable",
  "starting",
  "suspending",
  "resuming",
  "deleted",
];

export function labelTexts(labels: Record<string, string>): string[] {
  return Object.entries(labels).map(([name, value]) => `${name}=${value}`);
}

export function filterFromUrl(params: URLSearchParams): SandboxFilter {
  const labels = params.getAll("label").map((label) => {
    const [name, ...value] = label.split("=");
    return [name, value.join("=")];
  });
  return {
    search: params.get("q")?.trim() ?? "",
    state: params.get("state") ?? "",
    template: params.get("of") ?? "",
    labels: Object.fromEntries(labels),
  };
}

export function isFiltered({ search, state, template, labels }: SandboxFilter): boolean {
  return Boolean(search || state || template || Object.keys(labels).length > 0);
}

/** Decides as the server does, for a sandbox that changes after the list was read. */
export function matches(sandbox: models.Sandbox, filter: SandboxFilter): boolean {
  const texts = [sandbox.id, sandbox.name ?? "", sandbox.template, ...labelTexts(sandbox.labels)];
  return (
    (filter.state ? sandbox.state === filter.state : sandbox.state !== "deleted") &&
    (!filter.template || sandbox.template === filter.template) &&
    Object.entries(filter.labels).every(([name, value]) => sandbox.labels[name] === value) &&
    texts.some((text) => text.toLowerCase().includes(filter.search.toLowerCase()))
  );
}
