// A line chart. A line is {name, color, points}, and may have `format` for its tooltip. A point is [x, mean, low, high], or just [x, y].
// A mark is [from, to], where the loss was NaN.

import { capital, exact, html, number, svg, swatch } from "./parts.js";

const MARGIN = { top: 10, right: 14, bottom: 26 };
const LABEL_GAP = 8;
const DIGIT_WIDTH = 7;
const TOOLTIP_LINES = 8;

const lowOf = (point) => point[2] ?? point[1];
const highOf = (point) => point[3] ?? point[1];
const magnitude = (value) => Math.floor(Math.log10(value) + 1e-9);

function ticks(low, high, count, whole) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(whole ? 1 : 0, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

// With just the digits that tell each from its neighbours.
function labelled(values) {
  const largest = Math.max(...values.map(Math.abs)) || 1;
  const step = values.length > 1 ? values[1] - values[0] : largest / 1000;
  const digits = Math.min(15, magnitude(largest) - magnitude(step * 1.01) + 1);
  const decimals = Math.min(20, Math.max(0, -magnitude(step * 1.01)));
  const label = (value) => {
    if (!value) return "0";
    if (largest < 1e-3 || largest >= 1e15) return value.toExponential(digits - 1);
    if (largest >= 1e5 && digits <= 4) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: digits });
    return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
  };
  return values.map((value) => [value, label(value)]);
}

function scales(lines, total, width, height) {
  const points = lines.flatMap((line) => line.points);
  const right = Math.max(total, ...points.map((point) => point[0])) || 1;
  let [low, high] = [Math.min(...points.map(lowOf)), Math.max(...points.map(highOf))];
  const room = (high - low) * 0.08 || Math.abs(high) * 0.1 || 1;
  [low, high] = [low >= 0 ? Math.max(0, low - room) : low - room, high + room];
  const levels = labelled(ticks(low, high, 7));
  const left = LABEL_GAP + DIGIT_WIDTH * Math.max(3, ...levels.map(([, label]) => label.length));
  return {
    right, low, high, levels,
    x: (value) => left + (value / right) * (width - left - MARGIN.right),
    y: (value) => MARGIN.top + ((high - Math.min(high, Math.max(low, value))) / (high - low)) * (height - MARGIN.top - MARGIN.bottom),
  };
}

function axes({ x, y, low, right, levels }, unit, width, height) {
  return [
    levels.map(([value, label]) => [
      svg("line", { class: "grid", x1: x(0), x2: x(right), y1: y(value), y2: y(value) }),
      svg("text", { class: "level", x: x(0) - LABEL_GAP, y: y(value) + 4, "text-anchor": "end" }, label),
    ]),
    svg("line", { class: "axis", x1: x(0), x2: x(right), y1: y(low), y2: y(low) }),
    ticks(0, right, Math.max(2, width / 110), unit === "step").map((value) =>
      svg("text", { x: x(value), y: height - 6, "text-anchor": x(value) > width - 40 ? "end" : "middle" }, value ? number(value) : `${unit} 0`)),
  ];
}

// The points whose means hide a reading that stands far out from the line's usual noise.
function spikesOf(points, { low, high }) {
  const reach = (point) => Math.max(highOf(point) - point[1], point[1] - lowOf(point));
  const usual = points.map(reach).sort((one, other) => one - other)[points.length >> 1];
  return points.filter((point) => reach(point) > Math.max(8 * usual, (high - low) / 10));
}

function drawLine({ name, color, points, dotted, faint, banded }, scale) {
  const { x, y } = scale;
  const path = (some, valueOf) => some.map((point) => `${x(point[0]).toFixed(1)},${y(valueOf(point)).toFixed(1)}`).join(" ");
  const marked = dotted && points.length <= 40 ? points : points.slice(-1);
  return svg("g", { class: faint ? "line faint" : "line", "data-name": name, style: { "--tone": color } },
    banded && svg("polygon", { points: `${path(points, highOf)} ${path([...points].reverse(), lowOf)}` }),
    spikesOf(points, scale).map((point) =>
      svg("line", { class: "spike", x1: x(point[0]), x2: x(point[0]), y1: y(lowOf(point)), y2: y(highOf(point)) })),
    svg("polyline", { points: path(points, (point) => point[1]) }),
    marked.map((point) => svg("circle", { cx: x(point[0]), cy: y(point[1]), r: 3.5 })));
}

function drawMark([from, to], { x, y, low }, unit) {
  const where = from === to ? `at ${unit} ${number(from)}` : `from ${unit} ${number(from)} to ${number(to)}`;
  return svg("rect", { class: "mark", x: x(from) - 1.5, width: x(to) - x(from) + 3, y: MARGIN.top, height: y(low) - MARGIN.top },
    svg("title", {}, `NaN ${where}`));
}

function tooltipRow([{ name, color, format = (value) => exact(Number(value.toPrecision(6))) }, point]) {
  const range = lowOf(point) < highOf(point) && html("small", {}, `${format(lowOf(point))} to ${format(highOf(point))}`);
  return html("div", {}, swatch(color), html("span", {}, name), html("b", {}, format(point[1])), range);
}

function pointAt(at, lines, scale, parts, unit) {
  const nearest = (points, to) => points.reduce((best, point) => (Math.abs(point[0] - to) < Math.abs(best[0] - to) ? point : best));
  const [snapped] = nearest(lines.flatMap((line) => line.points), at);
  const found = lines
    .map((line) => [line, nearest(line.points, snapped)])
    .filter(([, point]) => Math.abs(point[0] - snapped) <= scale.right / 100);
  const left = scale.x(snapped);
  parts.cursor.replaceChildren(
    svg("line", { class: "axis", x1: left, x2: left, y1: MARGIN.top, y2: scale.y(scale.low) }),
    ...found.map(([line, point]) => svg("circle", { cx: scale.x(point[0]), cy: scale.y(point[1]), r: 4, style: { "--tone": line.color } })));
  parts.tooltip.replaceChildren(
    html("b", {}, `${capital(unit)} ${number(snapped)}`),
    ...found.slice(0, TOOLTIP_LINES).map(tooltipRow));
  parts.tooltip.style.left = `${left}px`;
  parts.tooltip.className = snapped > scale.right / 2 ? "tooltip flipped" : "tooltip";
}

export function chart(lines, unit, total, marks = [], label = `Loss by ${unit}`) {
  const frame = html("div", { class: "chart" });
  const observer = new ResizeObserver(() => {
    if (!frame.isConnected) return observer.disconnect();
    const { clientWidth: width, clientHeight: height } = frame;
    if (!width) return; // It is folded away.
    const scale = scales(lines, Math.max(total ?? 0, ...marks.flat()), width, height);
    const parts = { cursor: svg("g", { class: "cursor" }), tooltip: html("div") };
    const pointermove = (event) => {
      const share = (event.clientX - frame.getBoundingClientRect().left - scale.x(0)) / (scale.x(scale.right) - scale.x(0));
      pointAt(share * scale.right, lines, scale, parts, unit);
    };
    frame.replaceChildren(
      svg("svg", { width, height, role: "img", "aria-label": label, pointermove },
        axes(scale, unit, width, height), marks.map((mark) => drawMark(mark, scale, unit)),
        [...lines].reverse().map((line) => drawLine(line, scale)), parts.cursor),
      parts.tooltip);
  });
  observer.observe(frame);
  return frame;
}

// The shape of a curve, in the height of a line of text.
export function sparkline(points) {
  const [highs, right] = [points.map(highOf), points.at(-1)?.[0] || 1];
  const [low, high] = [Math.min(...highs), Math.max(...highs)];
  const path = points.map((point) => `${(point[0] / right) * 96},${20 * ((high - highOf(point)) / (high - low) || 0)}`);
  return svg("svg", { class: "sparkline", width: 96, height: 20, "aria-hidden": true }, svg("polyline", { points: path.join(" ") }));
}

export const legend = (lines) => html("div", { class: "legend" }, lines.map((line) => html("span", {}, swatch(line.color), line.name)));
