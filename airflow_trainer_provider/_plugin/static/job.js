// The cards that show one try's job.

import { chart, legend } from "./chart.js";
import { capital, card, duration, hasEnded, html, knownUntil, number, pill, swatch, time } from "./parts.js";

const LOSSES = [
  { key: "loss", name: "Training", color: "var(--line-0)", banded: true },
  { key: "validation_loss", name: "Validation", color: "var(--line-1)", dotted: true },
];

export const CUT_SHORT = "The end of the job's log could not be read. The progress and the loss are the last that were read, and may not be the final ones.";

export const hasCurve = (training) => LOSSES.some(({ key }) => training?.curves[key]?.length);

export function lossCard({ curves, metrics, unit, total, source, not_finite_at: marks = [] }) {
  const lines = LOSSES.map((line) => ({ ...line, points: curves[line.key] ?? [] })).filter((line) => line.points.length);
  if (!lines.length) return null;
  const numbers = Object.entries(metrics).filter(([name]) => !LOSSES.some((line) => line.key === name));
  const named = marks.length ? [...lines, { name: "NaN", color: "var(--failed)" }] : lines;
  return card("loss", "Loss", legend(named), chart(lines, unit, total, marks),
    html("footer", {}, numbers.map(([name, value]) => html("span", {}, `${name.replaceAll("_", " ")} `, html("b", {}, number(value)))),
      html("span", { class: "aside" }, `from ${source === "airflow_trainer" ? "the job's progress lines" : source}`)));
}

export const timelineOf = (job, now) => [job.view.timeline, hasEnded(job) ? null : knownUntil(job, now), job.view.status.faults];

export function timelineCard(timeline, until, faults) {
  const stages = timeline
    .map(([name, began], index) => ({ name, began, seconds: Math.max(0, (timeline[index + 1]?.[1] ?? until ?? began) - began) }))
    .filter(({ name }) => !["succeeded", "failed"].includes(name));
  if (!stages.length) return null;
  const spent = new Map();
  for (const { name, seconds } of stages) spent.set(name, (spent.get(name) ?? 0) + seconds);
  const key = [...spent].map(([name, seconds]) => html("span", {}, swatch(`var(--${name})`), `${capital(name)} `, html("b", {}, duration(seconds))));
  return card("timeline", "Timeline", html("div", { class: "legend" }, key),
    html("div", { class: "stages" }, stages.map(({ name, began, seconds }) =>
      html("div", { "data-tone": name, title: `${capital(name)} for ${duration(seconds)}, from ${time(began)}`, style: { "flex-grow": Math.max(seconds, 1) } }))),
    html("footer", {}, html("span", {}, time(stages[0].began)), html("span", { class: "aside" }, time(until ?? timeline.at(-1)[1]))),
    events(stages, faults ?? []));
}

function events(stages, faults) {
  const stalls = stages.filter(({ name }) => name === "stalled").map(({ began, seconds }) => [began, pill("stalled"), `No progress for ${duration(seconds)}.`]);
  const restarts = faults.map(([count, at, why]) => [at, pill("restarted", `Restart ${count}`), why]);
  const rows = [...stalls, ...restarts].sort(([one], [other]) => one - other);
  return rows.length > 0 && html("ol", { class: "events" }, rows.map(([at, what, why]) =>
    html("li", {}, what, html("span", {}, why), html("span", { class: "aside" }, time(at)))));
}
