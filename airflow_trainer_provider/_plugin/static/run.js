// One run: its failures first, then its result, and last its jobs.

import { chart, legend } from "./chart.js";
import { failureSections } from "./failures.js";
import { bar, card, clock, duration, empty, fractionOf, html, link, notFinite, number, pill, plural, statePill, table, taskName } from "./parts.js";
import { resultSections } from "./result.js";
import { sweepSections } from "./sweep.js";

const COLORS = 8;
const LINES_DRAWN = 24;

export function runSections(run) {
  const { sweeps, jobs, job_count: count, now } = run;
  const failures = failureSections(run);
  if (!failures.length && !jobs.length && !sweeps.length && !run.cost.steps) return [[nothing, ["queued", "running"].includes(run.state)]];
  return [...failures, ...resultSections(run), ...(sweeps.length ? sweepSections(sweeps) : [jobCurves(jobs)]), [jobsCard, jobs, count, now]];
}

function nothing(isGoingOn) {
  return isGoingOn
    ? empty("No training jobs in this run yet", "Jobs appear here as their tasks submit them.")
    : empty("Nothing to show of this run", "It has ended, and none of its tasks watched a training job.");
}

function jobCurves(jobs) {
  const all = jobs
    .map((job) => ({ name: taskName(job) + (job.reused ? " (reused)" : ""), ...(job.reused?.training ?? job.view?.training) }))
    .filter(({ curves }) => curves?.loss?.length);
  const unit = all[0]?.unit;
  const drawn = all.filter((each) => each.unit === unit).slice(-LINES_DRAWN);
  const lines = drawn.map(({ name, curves }, index) => ({ name, color: `var(--line-${index % COLORS})`, points: curves.loss }));
  return [curvesCard, lines, unit, all.length];
}

function curvesCard(lines, unit, count) {
  if (!lines.length) return null;
  const title = lines.length < count ? `Training loss, latest ${lines.length} of ${count}` : "Training loss";
  return card("loss", title, legend(lines.slice(0, COLORS)), chart(lines, unit));
}

const lossCell = (training) => (training && "loss" in training.metrics ? [number(training.metrics.loss), " ", notFinite(training)] : ["–", " ", training && notFinite(training)]);

function reusedCells({ reused: { training, run_id: origin }, ...task }) {
  const where = origin && html("span", { class: "why" }, "from ", link({ ...task, run_id: origin }, origin));
  return [[pill("pending", "Reused"), where], "–", lossCell(training)];
}

function jobCells(job) {
  const { status: { reason, restarts }, training } = job.view;
  const notes = [restarts > 0 && plural(restarts, "restart"), job.try_number > 1 && `try ${job.try_number}`].filter(Boolean).join(", ");
  const fraction = fractionOf(job);
  return [[statePill(job), " ", reason, notes && html("span", { class: "why" }, notes)], fraction === null ? "–" : bar(fraction), lossCell(training)];
}

function jobsCard(jobs, count, now) {
  if (!jobs.length) return null;
  return card("jobs", "Jobs", count > jobs.length && html("span", { class: "aside" }, `${jobs.length} of ${count}`),
    table(["Task", "State", "Progress", "Loss", "Queue time", "Run time"], jobs.map((job) => [
      link(job, taskName(job)),
      ...(job.reused ? reusedCells(job) : jobCells(job)),
      ...["queue", "run"].map((name) => (job.view ? duration(clock(job, name, now)) : "–")),
    ])));
}
