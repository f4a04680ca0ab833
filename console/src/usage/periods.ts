/** The ranges of time that usage is shown for. The API counts days in UTC, and so do these. */

import type { models } from "@coppice/sdk";

const HOUR = 3_600_000;
const DAY = 24 * HOUR;

export interface Period {
  /** Unix milliseconds. `to` is the first moment that is left out, and may be in the future. */
  from: number;
  to: number;
  by: "hour" | "day";
}

function latest(count: number, by: Period["by"], now: number): Period {
  const step = by === "hour" ? HOUR : DAY;
  const to = (Math.floor(now / step) + 1) * step;
  return { from: to - count * step, to, by };
}

function month(offset: number, now: number): Period {
  const date = new Date(now);
  const start = (months: number) => Date.UTC(date.getUTCFullYear(), date.getUTCMonth() + months);
  return { from: start(offset), to: start(offset + 1), by: "day" };
}

export const PERIODS = [
  { value: "24h", label: "Last 24 hours", at: (now: number) => latest(24, "hour", now) },
  { value: "7d", label: "Last 7 days", at: (now: number) => latest(7 * 24, "hour", now) },
  { value: "30d", label: "Last 30 days", at: (now: number) => latest(30, "day", now) },
  { value: "90d", label: "Last 90 days", at: (now: number) => latest(90, "day", now) },
  { value: "month", label: "This month", at: (now: number) => month(0, now) },
  { value: "last-month", label: "Last month", at: (now: number) => month(-1, now) },
] as const;

export type Figure = Exclude<keyof models.UsageItem, "tenant" | "group">;

export function sum(items: readonly models.UsageItem[], figure: Figure): number {
  return items.reduce((total, item) => total + item[figure], 0);
}

/**
 * The start of each hour or day in Unix seconds, and a figure's sum for each. The API leaves out
 * those with no usage, which are zero here. Those that are still to come are null.
 */
export function overTime({ from, to, by }: Period, report: models.UsageReport, now: number) {
  const step = by === "hour" ? HOUR : DAY;
  const starts = Array.from({ length: (to - from) / step }, (_, index) => from + index * step);
  const groups = Map.groupBy(report.items, ({ group }) => Date.parse(group ?? ""));
  return {
    times: starts.map((start) => start / 1000),
    valuesOf: (figure: Figure) =>
      starts.map((start) =>
        start > now && !groups.has(start) ? null : sum(groups.get(start) ?? [], figure),
      ),
  };
}
