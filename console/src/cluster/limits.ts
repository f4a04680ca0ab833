/** A tenant's limits, as the forms and the pages show them. */

import type { models } from "@coppice/sdk";
import { formatBytes, formatDuration, formatMib, formatNumber } from "../format";

export interface Limit<Name> {
  name: Name;
  label: string;
  /** What a form asks for the value in. */
  unit?: string;
  /** How many of the API's units make one `unit`, if they differ. The form then takes fractions. */
  scale?: number;
  hint?: string;
  format: (value: number) => string;
}

/** The quotas that a tenant's `usage` counts against. */
export const HELD: readonly Limit<keyof models.Usage>[] = [
  { name: "sandboxes", label: "Sandboxes", hint: "In any state.", format: formatNumber },
  { name: "vcpus", label: "vCPUs", hint: "Of those on a worker.", format: formatNumber },
  {
    name: "memory_mib",
    label: "Memory",
    unit: "MiB",
    hint: "Of those on a worker.",
    format: formatMib,
  },
  { name: "snapshots", label: "Snapshots", hint: "Those that users took.", format: formatNumber },
  { name: "volume_bytes", label: "Volumes", unit: "GiB", scale: 2 ** 30, format: formatBytes },
];

export const QUOTA: readonly Limit<keyof models.Quota>[] = [
  ...HELD,
  {
    name: "requests_per_second",
    label: "Requests a second",
    hint: "At each gateway.",
    format: formatNumber,
  },
];

export const MAXIMA: readonly Limit<keyof models.Maxima>[] = [
  { name: "vcpus", label: "vCPUs", format: formatNumber },
  { name: "memory_mib", label: "Memory", unit: "MiB", format: formatMib },
  { name: "disk_mib", label: "Disk", unit: "MiB", format: formatMib },
  { name: "ttl_s", label: "Time to live", unit: "seconds", format: formatDuration },
  { name: "retain_s", label: "Time suspended", unit: "seconds", format: formatDuration },
  { name: "history_s", label: "History kept", unit: "seconds", format: formatDuration },
];
