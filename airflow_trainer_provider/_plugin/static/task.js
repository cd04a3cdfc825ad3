// One job.

import { chart, legend } from "./chart.js";
import { bar, capital, card, clock, duration, empty, fractionOf, hasEnded, html, isLive, number, percent, pill, statePill, swatch, table, tile, time } from "./parts.js";

const QUIET_SECONDS = 300;
const POD_TONES = { Pending: "starting", Running: "running", Succeeded: "succeeded", Failed: "failed", Stopping: "evicted", Lost: "blocked" };
const LOSSES = [
  { key: "loss", name: "Training", color: "var(--line-0)", banded: true },
  { key: "validation_loss", name: "Validation", color: "var(--line-1)", dotted: true },
];

export function taskSections({ job, manifest, now }) {
  if (!job?.view) return [[nothing, Boolean(manifest)], [manifestCard, manifest]];
  const { status, timeline, training } = job.view;
  const until = isLive(job) ? now : job.written_at;
  return [
    [heading, { ...job, written_at: null, view: { status } }],
    [staleness, job],
    [problem, status.error ?? ((status.blocked || status.phase === "failed") && status.message), status.phase],
    [tiles, job, isLive(job) ? now : 0],
    [lossCard, training, status.phase === "running" && isLive(job)],
    [timelineCard, timeline, hasEnded(job) ? null : until],
    [podsCard, status.pods, status.pod_count, !isLive(job)],
    [manifestCard, manifest],
  ];
}

function nothing(submitted) {
  return submitted
    ? empty("The job has been submitted", "Its state appears here once it is being watched. A task with wait=False does not watch it.")
    : empty("No training job here", "When this task submits a job, its place in the queue, its progress and its loss appear here.");
}

function heading(job) {
  const { job: { kind, namespace, name }, reason, message, blocked, phase } = job.view.status;
  const said = message.replace(`${kind} ${namespace}/${name}`, "It");
  return html("header", { class: "heading" },
    html("div", {}, statePill(job), html("h1", {}, name), reason && html("code", {}, reason), html("span", { class: "aside" }, `${kind} in ${namespace}`)),
    said && !blocked && phase !== "failed" && !/^It (is running|succeeded)\.$/.test(said) && html("p", {}, said));
}

function staleness(job) {
  if (job.earlier_try) return html("p", { class: "notice" }, "This is the job of an earlier try.");
  if (hasEnded(job) || isLive(job)) return null;
  const state = (job.task_state ?? "cleared").replaceAll("_", " ");
  return html("p", { class: "notice" }, `The task's state is "${state}". This is its job as last seen, on ${time(job.written_at)}.`);
}

function problem(text, phase) {
  if (!text) return null;
  const [first, ...rest] = text.split("\n");
  const more = rest.join("\n").trim();
  return html("div", { class: `notice ${phase === "failed" ? "error" : "warning"}` }, html("b", {}, first), more && html("pre", {}, more));
}

function progressTile(job) {
  const { unit, at, total } = job.view.training;
  const fraction = fractionOf(job);
  let where = at === null || unit === "percent" ? "" : `${unit} ${number(at)}${total ? ` of ${number(total)}` : ""}`;
  if (where && fraction === 1 && at < total) where = `last logged at ${where}`;
  if (fraction === null) return where && tile("Progress", capital(where), "of an unknown total");
  return tile("Progress", `${percent(fraction)}%`, where, bar(fraction));
}

function remainingTile({ remaining_seconds: remaining, heard_at: heard }, now) {
  if (heard === null) return null;
  if (now - heard > QUIET_SECONDS) return tile("Last progress", `${duration(now - heard)} ago`, time(heard));
  return remaining !== null && tile("Remaining", duration(remaining), "at the recent pace");
}

function tiles(job, now) {
  const { status, training } = job.view;
  const [low, high] = (isLive(job) && status.position) || [];
  const { loss, validation_loss: validation, win_rate: wins } = training.metrics;
  const ran = clock(job, "run", now);
  const devices = status.accelerators;
  return html("dl", { class: "tiles" },
    low && tile("Place in the queue", low === high ? number(low) : `${number(low)} to ${number(high)}`, low === 1 ? "next in line" : ""),
    progressTile(job),
    isLive(job) && status.phase === "running" && remainingTile(training, now),
    loss !== undefined && tile("Loss", number(loss), validation !== undefined && `validation ${number(validation)}`),
    training.not_finite > 0 && tile("NaN losses", number(training.not_finite), `last at ${training.unit} ${number(training.not_finite_at.at(-1)[1])}`),
    wins !== undefined && tile("Win rate", number(wins), "on held-out rows"),
    tile("Queue time", duration(clock(job, "queue", now)), status.queue && `in ${status.queue}`),
    tile("Run time", duration(ran), devices && `on ${devices} accelerator${devices > 1 ? "s" : ""}`),
    tile("Evictions", status.evictions),
    status.restarts > 0 && tile("Restarts", status.restarts));
}

function lossCard({ curves, metrics, unit, total, source, not_finite_at: marks = [] }, running) {
  const lines = LOSSES.map((line) => ({ ...line, points: curves[line.key] ?? [] })).filter((line) => line.points.length);
  if (!lines.length) {
    const how = "It is read from the logs of the common training frameworks, from JSON progress lines and from trainerStatus.";
    return running && !marks.length && card("loss", "Loss", null, empty("No loss reported yet", how));
  }
  const others = Object.entries(metrics).filter(([name]) => !LOSSES.some((line) => line.key === name));
  const named = marks.length ? [...lines, { name: "NaN", color: "var(--failed)" }] : lines;
  return card("loss", "Loss", legend(named), chart(lines, unit, total, marks),
    html("footer", {}, others.map(([name, value]) => html("span", {}, `${name.replaceAll("_", " ")} `, html("b", {}, number(value)))),
      html("span", { class: "aside" }, `from ${source === "airflow_trainer" ? "the job's progress lines" : source}`)));
}

function timelineCard(timeline, until) {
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
    html("footer", {}, html("span", {}, time(stages[0].began)), html("span", { class: "aside" }, time(until ?? timeline.at(-1)[1]))));
}

function podsCard(pods, count, past) {
  if (!pods?.length) return null;
  const notes = [count > pods.length && `${pods.length} of ${count}`, past && "as last seen"].filter(Boolean).join(", ");
  return card("pods", "Pods", html("span", { class: "aside" }, notes),
    table(["Rank", "Pod", "Node", "State", "Restarts"], pods.map((pod) => [
      pod.rank ?? "–",
      html("code", {}, pod.name),
      pod.node ?? "–",
      [pill(POD_TONES[pod.phase] ?? "pending", pod.phase), " ", [pod.reason, pod.exit_code && `exit code ${pod.exit_code}`].filter(Boolean).join(", ")],
      pod.restarts,
    ])));
}

function manifestCard(text) {
  return text && html("details", { class: "card manifest" }, html("summary", {}, "Manifest"), html("pre", {}, text));
}
