/** How a chart's data becomes uPlot's options. */

import uPlot from "uplot";
import { resolveColor } from "../ui";
import { seriesToken } from "./colors";

export interface PlotStyle {
  kind: "line" | "bars";
  seriesCount: number;
  height: number;
  bytes: boolean;
  utc: boolean;
  max: number | undefined;
  format: (value: number) => string;
}

const [MINUTE, DAY] = [60, 86400];
const FONT = "11px Inter, system-ui, sans-serif";
const POWERS_OF_TWO = Array.from({ length: 60 }, (_, exponent) => 2 ** exponent);

export function formatMoment(
  seconds: number,
  utc: boolean,
  parts: Intl.DateTimeFormatOptions,
): string {
  const timeZone = utc ? "UTC" : undefined;
  return new Date(seconds * 1000).toLocaleString("en", { hourCycle: "h23", timeZone, ...parts });
}

/** A tick at midnight shows its date, and any other its time. */
function formatTick(seconds: number, step: number, utc: boolean): string {
  const second = step < MINUTE ? "2-digit" : undefined;
  const time = formatMoment(seconds, utc, { hour: "2-digit", minute: "2-digit", second });
  const isDate = step >= DAY || time === "00:00";
  return isDate ? formatMoment(seconds, utc, { month: "short", day: "numeric" }) : time;
}

function translucent(rgb: string, alpha: number): string {
  return rgb.replace("rgb(", "rgba(").replace(")", `, ${alpha})`);
}

/** Bars are centred on their times, so the axis needs half a bar more at each end. */
function timeRange(plot: uPlot, min: number, max: number): uPlot.Range.MinMax {
  const [first = 0, second = first + DAY] = plot.data[0];
  const margin = (second - first) / 2;
  return [first - margin, (plot.data[0].length > 1 ? max : Math.max(first, min)) + margin];
}

/** The colours are those of the current theme. */
export function plotOptions(style: PlotStyle, width: number): uPlot.Options {
  const { kind, seriesCount, height, bytes, utc, max, format } = style;
  const axis = { font: FONT, stroke: resolveColor("--muted"), ticks: { show: false } };
  const series = Array.from({ length: seriesCount }, (_, index): uPlot.Series => {
    const color = resolveColor(seriesToken(index));
    if (kind === "bars") {
      const paths = uPlot.paths.bars?.({ size: [0.72, 36], radius: [0.15, 0] });
      return { paths, fill: color, width: 0, points: { show: false } };
    }
    // A sample with no neighbour has no line, so it needs a point to be seen.
    const points = { show: (plot: uPlot) => plot.data[0].length === 1, fill: color };
    return { stroke: color, fill: translucent(color, 0.08), width: 1.5, points };
  });

  return {
    width,
    height,
    padding: [8, 16, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false }, points: { show: kind === "line" } },
    tzDate: utc ? (seconds) => uPlot.tzDate(new Date(seconds * 1000), "Etc/UTC") : undefined,
    series: [{}, ...series],
    scales: {
      x: kind === "bars" ? { range: timeRange } : {},
      y: { range: (_plot, _min, top) => [0, Math.max(max ?? top * 1.1, top) || 1] },
    },
    axes: [
      {
        ...axis,
        size: 26,
        space: 72,
        grid: { show: false },
        values: (_plot, ticks, _axis, _space, step) => ticks.map((at) => formatTick(at, step, utc)),
      },
      {
        ...axis,
        size: 66,
        space: 32,
        grid: { stroke: resolveColor("--border"), width: 1 },
        ...(bytes && { incrs: POWERS_OF_TWO }),
        values: (_plot, ticks) => ticks.map(format),
      },
    ],
  };
}
