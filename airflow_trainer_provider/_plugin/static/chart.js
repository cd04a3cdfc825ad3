// A line chart. A line is {name, color, points}, and a point is [x, mean, low, high].
// A mark is [from, to], where the loss was NaN.

import { capital, html, number, svg, swatch } from "./parts.js";

const MARGIN = { top: 10, right: 14, bottom: 26, left: 46 };
const TOOLTIP_LINES = 8;

function ticks(low, high, count, whole) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(whole ? 1 : 0, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

function scales(lines, total, width, height) {
  const points = lines.flatMap((line) => line.points);
  const right = Math.max(total, ...points.map((point) => point[0])) || 1;
  let [low, high] = [Math.min(...points.map((point) => point[1])), Math.max(...points.map((point) => point[1]))];
  const room = (high - low) * 0.08 || Math.abs(high) * 0.1 || 1;
  [low, high] = [low >= 0 ? Math.max(0, low - room) : low - room, high + room];
  return {
    right, low, high,
    x: (value) => MARGIN.left + (value / right) * (width - MARGIN.left - MARGIN.right),
    y: (value) => MARGIN.top + ((high - Math.min(high, Math.max(low, value))) / (high - low)) * (height - MARGIN.top - MARGIN.bottom),
  };
}

function axes({ x, y, low, high, right }, unit, width, height) {
  return [
    ticks(low, high, 7).map((value) => [
      svg("line", { class: "grid", x1: x(0), x2: x(right), y1: y(value), y2: y(value) }),
      svg("text", { x: x(0) - 8, y: y(value) + 4, "text-anchor": "end" }, number(value)),
    ]),
    svg("line", { class: "axis", x1: x(0), x2: x(right), y1: y(low), y2: y(low) }),
    ticks(0, right, Math.max(2, width / 110), unit === "step").map((value) =>
      svg("text", { x: x(value), y: height - 6, "text-anchor": value > right * 0.98 ? "end" : "middle" }, value ? number(value) : `${unit} 0`)),
  ];
}

function drawLine({ name, color, points, dotted, faint, banded }, { x, y }) {
  const path = (some, column) => some.map((point) => `${x(point[0]).toFixed(1)},${y(point[column]).toFixed(1)}`).join(" ");
  const marked = dotted && points.length <= 40 ? points : points.slice(-1);
  return svg("g", { class: faint ? "line faint" : "line", "data-name": name, style: { "--tone": color } },
    banded && svg("polygon", { points: `${path(points, 3)} ${path([...points].reverse(), 2)}` }),
    svg("polyline", { points: path(points, 1) }),
    marked.map((point) => svg("circle", { cx: x(point[0]), cy: y(point[1]), r: 3.5 })));
}

function drawMark([from, to], { x, y, low }, unit) {
  const where = from === to ? `at ${unit} ${number(from)}` : `from ${unit} ${number(from)} to ${number(to)}`;
  return svg("rect", { class: "mark", x: x(from) - 1.5, width: x(to) - x(from) + 3, y: MARGIN.top, height: y(low) - MARGIN.top },
    svg("title", {}, `NaN ${where}`));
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
    ...found.slice(0, TOOLTIP_LINES).map(([line, point]) => html("div", {}, swatch(line.color), html("span", {}, line.name), html("b", {}, number(point[1])))));
  parts.tooltip.style.left = `${left}px`;
  parts.tooltip.className = snapped > scale.right / 2 ? "tooltip flipped" : "tooltip";
}

export function chart(lines, unit, total, marks = []) {
  const frame = html("div", { class: "chart" });
  const observer = new ResizeObserver(() => {
    if (!frame.isConnected) return observer.disconnect();
    const { clientWidth: width, clientHeight: height } = frame;
    const scale = scales(lines, Math.max(total ?? 0, ...marks.flat()), width, height);
    const parts = { cursor: svg("g", { class: "cursor" }), tooltip: html("div") };
    const pointermove = (event) => {
      const share = (event.clientX - frame.getBoundingClientRect().left - scale.x(0)) / (scale.x(scale.right) - scale.x(0));
      pointAt(share * scale.right, lines, scale, parts, unit);
    };
    frame.replaceChildren(
      svg("svg", { width, height, role: "img", "aria-label": `Loss by ${unit}`, pointermove },
        axes(scale, unit, width, height), marks.map((mark) => drawMark(mark, scale, unit)),
        [...lines].reverse().map((line) => drawLine(line, scale)), parts.cursor),
      parts.tooltip);
  });
  observer.observe(frame);
  return frame;
}

export const legend = (lines) => html("div", { class: "legend" }, lines.map((line) => html("span", {}, swatch(line.color), line.name)));
