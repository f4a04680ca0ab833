/** How numbers, sizes, times and names are written throughout the console. */

const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const times = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export function formatNumber(value: number): string {
  return numbers.format(value);
}

export function formatBytes(bytes: number): string {
  let value = bytes;
  for (const unit of ["B", "KiB", "MiB", "GiB", "TiB"]) {
    if (Math.abs(value) < 1024) return `${formatNumber(value)} ${unit}`;
    value /= 1024;
  }
  return `${formatNumber(value)} PiB`;
}

export function formatMib(mib: number): string {
  return formatBytes(mib * 1024 * 1024);
}

const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
] as const;

/** Writes a duration in its largest units, such as `2 h 5 min` or `340 ms`. */
export function formatDuration(seconds: number, units: 1 | 2 = 2): string {
  if (seconds === 0) return "0 s";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10 && units === 2) return `${formatNumber(seconds)} s`;
  let rest = Math.round(seconds);
  const largest = UNITS.findIndex(([, size]) => rest >= size);
  const parts = [];
  for (const [unit, size] of UNITS.slice(largest, largest + units)) {
    if (rest >= size) parts.push(`${Math.floor(rest / size)} ${unit}`);
    rest %= size;
  }
  return parts.join(" ");
}

/** Writes a date and time in the user's locale and time zone. */
export function formatTime(at: string | number | Date): string {
  return times.format(new Date(at));
}

export function plural(count: number, one: string, many = `${one}s`): string {
  return `${formatNumber(count)} ${count === 1 ? one : many}`;
}

export function capitalize(text: string): string {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function displayName(resource: { id: string; name?: string | null }): string {
  return resource.name || resource.id;
}

/** Splits what was typed into a field at commas and white space. */
export function splitList(text: string): string[] {
  return text.split(/[\s,]+/).filter(Boolean);
}
