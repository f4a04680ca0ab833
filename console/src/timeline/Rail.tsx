import { seriesToken } from "../charts/colors";
import type { Rails, Stroke } from "./graph";
import styles from "./Rail.module.css";

const LANE_WIDTH = 18;

export type Marker = "step" | "failed" | "running" | "snapshot" | "fork" | "sandbox";

function paint({ color, undone }: Stroke) {
  return { color: `var(${undone ? "--muted" : seriesToken(color)})` };
}

/** One row's slice of a graph: the lines that pass through it, and its node. */
export function Rail({ rails, marker, height }: { rails: Rails; marker: Marker; height: number }) {
  const { through, stroke, entry, exit } = rails;
  const centre = (lane: number) => (lane + 0.5) * LANE_WIDTH;
  const [x, y] = [centre(through.length), height / 2];
  const left = x - LANE_WIDTH;
  const lines: [path: string, stroke: Stroke | null | false][] = [
    [`M${x} 0V${y}`, entry === "above" && stroke],
    [`M${left} 0V${y - 12}Q${left} ${y} ${left + 12} ${y}H${x}`, entry === "left" && stroke],
    [`M${x} ${y}V${height}`, exit],
    ...through.map((line, lane): [string, Stroke | null] => [`M${centre(lane)} 0V${height}`, line]),
  ];

  return (
    <svg aria-hidden="true" className={styles.rail} width={x + LANE_WIDTH / 2} height={height}>
      {lines.map(
        ([path, line]) =>
          line && <path key={path} d={path} style={paint(line)} data-undone={line.undone} />,
      )}
      <g
        transform={`translate(${x} ${y})`}
        style={paint(stroke)}
        data-marker={marker}
        data-undone={stroke.undone}
      >
        {marker === "sandbox" ? (
          <rect x={-5.5} y={-5.5} width={11} height={11} rx={3} />
        ) : marker === "snapshot" || marker === "fork" ? (
          <rect x={-4} y={-4} width={8} height={8} rx={1} transform="rotate(45)" />
        ) : (
          <circle r={4} />
        )}
      </g>
    </svg>
  );
}
