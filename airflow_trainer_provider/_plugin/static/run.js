// One run: its failures first, then its result, and last its jobs.

import { chart, legend } from "./chart.js";
import { failureSections } from "./failures.js";
import { CUT_SHORT } from "./job.js";
import { COLORS, bar, capital, card, clock, duration, empty, fractionOf, html, inWords, link, notFinite, number, pill, plural, statePill, table, taskName } from "./parts.js";
import { resultSections } from "./result.js";
import { sweepSections } from "./sweep.js";

const LINES_DRAWN = 24;

// A task that was cleared, or waits for its retry, holds its last try's job until the next begins.
const viewOf = (job) => (job.earlier_try ? null : job.view);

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
    .map((job) => ({ name: taskName(job) + (job.reused ? " (reused)" : ""), ...(job.reused?.training ?? viewOf(job)?.training) }))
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
  if (!viewOf(job)) return [[pill("pending", capital(inWords(job.task_state))), html("span", { class: "why" }, "no job since its last try")], "–", "–"];
  const { status: { reason, restarts, is_cut_short: isCutShort }, training } = job.view;
  const notes = [restarts > 0 && plural(restarts, "restart"), job.try_number > 1 && `try ${job.try_number}`].filter(Boolean).join(", ");
  const warning = isCutShort && html("span", { class: "why warned", title: CUT_SHORT }, "the last read, as the log's end was lost");
  const fraction = fractionOf(job);
  return [[statePill(job), " ", reason, notes && html("span", { class: "why" }, notes)], fraction === null ? "–" : bar(fraction), [lossCell(training), warning]];
}

function jobsCard(jobs, count, now) {
  if (!jobs.length) return null;
  return card("jobs", "Jobs", count > jobs.length && html("span", { class: "aside" }, `${jobs.length} of ${count}`),
    table(["Task", "State", "Progress", "Loss", "Queue time", "Run time"], jobs.map((job) => [
      link(job, taskName(job)),
      ...(job.reused ? reusedCells(job) : jobCells(job)),
      ...["queue", "run"].map((name) => (viewOf(job) ? duration(clock(job, name, now)) : "–")),
    ])));
}
