import { type KeyboardEvent, useEffect, useEffectEvent, useMemo, useRef, useState } from "react";
import uPlot from "uplot";
import "uplot/dist/uPlot.min.css";
import { useTheme } from "../ui";
import styles from "./Chart.module.css";
import { seriesToken } from "./colors";
import { formatMoment, plotOptions } from "./plot";

export interface Series {
  label: string;
  /** One for each of the chart's times. Null leaves a gap. */
  values: readonly (number | null)[];
}

export interface ChartProps {
  title: string;
  /** Unix times in seconds, in rising order. */
  times: readonly number[];
  /** Each is drawn over those before it. */
  series: readonly Series[];
  format: (value: number) => string;
  kind?: "line" | "bars";
  /** The top of the scale, unless a value is higher. */
  max?: number;
  /** Puts the ticks at powers of two. */
  bytes?: boolean;
  /** Shows times in UTC, and not in the user's time zone. */
  utc?: boolean;
  height?: number;
}

/**
 * A card with values over time. Its legend has the values under the pointer, or else the latest.
 * The arrow keys move through them too, and a screen reader reads them out.
 */
export function Chart({
  title,
  times,
  series,
  format,
  kind = "line",
  max,
  bytes = false,
  utc = false,
  height = 180,
}: ChartProps) {
  const holder = useRef<HTMLDivElement>(null);
  const [plot, setPlot] = useState<uPlot>();
  const [pointed, setPointed] = useState<number | null>(null);
  const theme = useTheme();
  const formatValue = useEffectEvent(format);
  const seriesCount = series.length;

  // biome-ignore lint/correctness/useExhaustiveDependencies: a canvas must be redrawn in a new theme.
  useEffect(() => {
    const element = holder.current;
    if (!element) return;
    const style = { kind, seriesCount, height, bytes, utc, max, format: formatValue };
    const hooks = { setCursor: [({ cursor }: uPlot) => setPointed(cursor.idx ?? null)] };
    const made = new uPlot({ ...plotOptions(style, element.clientWidth), hooks }, [[]], element);
    const observer = new ResizeObserver(() => made.setSize({ width: element.clientWidth, height }));
    observer.observe(element);
    setPlot(made);
    return () => {
      observer.disconnect();
      made.destroy();
    };
  }, [kind, seriesCount, height, bytes, utc, max, theme]);

  const data = useMemo(() => [times, ...series.map(({ values }) => values)], [times, series]);
  useEffect(() => {
    if (plot?.series.length === data.length) plot.setData(data as uPlot.AlignedData);
  }, [plot, data]);

  const last = times.length - 1;
  const latest = times.findLastIndex((_, at) => series.some(({ values }) => values[at] != null));
  const index = Math.min(pointed ?? latest, last);
  const moment = describeMoment(times, index, utc);
  const readings = series.map(({ label, values }) => {
    const value = values[index];
    return { label, text: value == null ? "—" : format(value) };
  });

  function onKeyDown(event: KeyboardEvent) {
    const to = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: last }[event.key];
    if (to === undefined || event.altKey) return;
    event.preventDefault();
    const at = times[to];
    if (at === undefined) return;
    plot?.setCursor({ left: plot.valToPos(at, "x"), top: 0 });
    setPointed(to);
  }

  return (
    <section className={styles.chart}>
      <header>
        <h2>{title}</h2>
        <span>{moment}</span>
      </header>
      <ul>
        {readings.map(({ label, text }, index) => (
          <li key={label}>
            <i style={{ background: `var(${seriesToken(index)})` }} />
            {label} <strong>{text}</strong>
          </li>
        ))}
      </ul>
      <div
        ref={holder}
        role="slider"
        tabIndex={0}
        aria-label={`${title} over time`}
        aria-valuemin={0}
        aria-valuemax={Math.max(last, 0)}
        aria-valuenow={Math.max(index, 0)}
        aria-valuetext={[moment, ...readings.map((it) => `${it.label} ${it.text}`)].join(", ")}
        className={styles.plot}
        style={{ height }}
        onKeyDown={onKeyDown}
        onBlur={() => plot?.setCursor({ left: -10, top: -10 })}
      />
    </section>
  );
}

/** Writes a time only as exactly as the chart's times need. */
function describeMoment(times: readonly number[], index: number, utc: boolean): string {
  const at = times[index];
  if (at === undefined) return "No data yet";
  const areWhole = (unit: number) => times.every((time) => time % unit === 0);
  const parts: Intl.DateTimeFormatOptions = {
    month: "short",
    day: "numeric",
    ...(!areWhole(86400) && { hour: "2-digit", minute: "2-digit" }),
    ...(!areWhole(60) && { second: "2-digit" }),
  };
  return formatMoment(at, utc, parts) + (utc ? " UTC" : "");
}
