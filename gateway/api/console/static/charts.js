// Draws the points of /server_history as line charts.

import { html, legend, svg } from "./dom.js";
import { count, duration, percent } from "./format.js";

const WIDTH = 300;
const HEIGHT = 100;
const MIN_SECONDS = 30;

const percentiles = (name) => [
  { name: "p50", field: `${name}_p50_ms`, color: "blue" },
  { name: "p99", field: `${name}_p99_ms`, color: "orange" },
];

const CHARTS = [
  { title: "First token", format: duration, lines: percentiles("first_token") },
  { title: "Gap between tokens", format: duration, lines: percentiles("gap") },
  {
    title: "Cache hit rate",
    format: percent,
    top: 1,
    lines: [{ name: "prompt tokens", field: "hit_rate", color: "green" }],
  },
  {
    title: "Output",
    format: count,
    lines: [{ name: "tokens/s", field: "output_tokens_per_second", color: "blue" }],
  },
];

export function drawCharts(points) {
  return CHARTS.map((chart) => drawChart(chart, points));
}

function drawChart({ title, format, lines, top }, points) {
  const latest = points.at(-1);
  const seconds = Math.max(latest.time - points[0].time, MIN_SECONDS);
  const values = lines.flatMap((line) => points.map((point) => point[line.field] ?? 0));
  const highest = top ?? roundUp(Math.max(...values, 1));
  const place = (time, value) =>
    `${WIDTH * (1 - (latest.time - time) / seconds)} ${HEIGHT * (1 - value / highest)}`;
  const paths = lines.map(({ field, color }) =>
    svg("path", { class: color, d: pathThrough(points, field, place) }),
  );
  const figures = lines.map(({ name, field, color }) => ({
    name: `${name} ${latest[field] === null ? "–" : format(latest[field])}`,
    color,
  }));
  const drawing = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return html(
    "figure",
    { class: "card chart" },
    html("figcaption", {}, title),
    legend(figures),
    html("div", { class: "axis" }, format(highest)),
    svg("svg", drawing, paths),
    html("div", { class: "axis" }, html("span", {}, `${count(seconds)} s ago`), html("span", {}, "now")),
  );
}

/** Return an SVG path that breaks where nothing was measured. A point by itself is a dot. */
function pathThrough(points, field, place) {
  const steps = points.map((point, index) => {
    if (point[field] === null) {
      return "";
    }
    const isJoined = index > 0 && points[index - 1][field] !== null;
    const position = place(point.time, point[field]);
    return isJoined ? `L${position}` : `M${position}h0`;
  });
  return steps.join("");
}

/** Return the least of 1, 2, 5, 10, 20 and so on that is no less than the value. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value);
}
