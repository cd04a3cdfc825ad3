// All the jobs of one run, and the leaderboard of a sweep.

import { chart, legend } from "./chart.js";
import { bar, card, clock, duration, empty, fractionOf, html, notFinite, number, pill, statePill, swatch, table, tile } from "./parts.js";

const COLORS = 8;
const LINES_DRAWN = 24;

const color = (index) => (index < COLORS ? `var(--line-${index})` : "var(--pending)");
const keyOf = (task) => `${task.task_id} ${task.map_index}`;
const lossOf = (job) => job?.view.training.curves.loss ?? [];
const nameOf = (job) => (job.map_index < 0 ? job.task_id : `${job.task_id} [${job.label ?? job.map_index}]`);

export function runSections({ leaderboards, trials_drawn: drawn, jobs, job_count: count, now }) {
  if (!jobs.length && !leaderboards.length) {
    return [[empty, "No training jobs in this run yet", "Jobs appear here as their tasks submit them."]];
  }
  const boards = leaderboards.flatMap((board) => {
    const { lines, unit } = trialLines(board.trials.slice(0, drawn), jobs);
    return [[summary, board], [curvesCard, lines, unit, board.trials.length, "best", board.task_id], [boardCard, board, drawn]];
  });
  return [...(boards.length ? boards : [jobCurves(jobs)]), [jobsCard, jobs, count, now]];
}

// A trial that was continued from a checkpoint has a job, and so a piece of its curve, for each rung.
function trialLines(trials, jobs) {
  const byKey = new Map(jobs.map((job) => [keyOf(job), job]));
  const jobsOf = (trial) => (trial.tasks ?? []).map((task) => byKey.get(keyOf(task)));
  const unit = trials.flatMap(jobsOf).find((job) => lossOf(job).length)?.view.training.unit;
  const lines = trials.map((trial, index) => {
    const pieces = jobsOf(trial).map(lossOf).filter((piece) => piece.length);
    const points = pieces.reduce((joined, piece) => [...joined.filter(([at]) => at < piece[0][0]), ...piece], []);
    return { name: `Trial ${trial.trial}`, color: color(index), faint: index > 0, points };
  });
  return { lines: lines.filter((line) => line.points.length), unit };
}

function jobCurves(jobs) {
  const training = jobs.filter((job) => lossOf(job).length);
  const unit = training[0]?.view.training.unit;
  const drawn = training.filter((job) => job.view.training.unit === unit).slice(-LINES_DRAWN);
  const lines = drawn.map((job, index) => ({ name: nameOf(job), color: color(index % COLORS), points: lossOf(job) }));
  return [curvesCard, lines, unit, training.length, "latest"];
}

function curvesCard(lines, unit, count, which) {
  if (!lines.length) return null;
  const title = lines.length < count ? `Training loss, ${which} ${lines.length} of ${count}` : "Training loss";
  return card("loss", title, legend(lines.slice(0, COLORS)), chart(lines, unit));
}

function summary({ trials, metric, mode }) {
  const tally = (status) => trials.filter((trial) => trial.status === status).length;
  const best = trials[0]?.status === "succeeded" && trials[0];
  return html("dl", { class: "tiles" },
    best && tile(`Best ${metric.replaceAll("_", " ")}`, number(best.score), `trial ${best.trial}, ${mode === "max" ? "highest" : "lowest"} wins`),
    best && Object.entries(best.values).slice(0, 4).map(([name, value]) => tile(name, number(value), "of the best trial")),
    tile("Trials", trials.length, `${tally("pruned")} pruned, ${tally("failed")} failed`));
}

function boardCard({ trials, metric }, drawn) {
  const names = [...new Set(trials.flatMap((trial) => Object.keys(trial.values)))];
  return card("leaderboard", "Leaderboard", null,
    table(["#", "Trial", metric, ...names, "Steps", "Status"], trials.map((trial, index) => [
      trial.score === null ? "–" : index + 1,
      [swatch(index < drawn ? color(index) : "transparent"), link(trial.tasks?.at(-1), `Trial ${trial.trial}`)],
      trial.score === null ? "–" : html("b", {}, number(trial.score)),
      ...names.map((name) => (name in trial.values ? number(trial.values[name]) : "–")),
      trial.steps ?? "–",
      [pill(String(trial.status)), trial.error && html("span", { class: "why", title: trial.error }, trial.error)],
    ])));
}

function jobsCard(jobs, count, now) {
  if (!jobs.length) return null;
  return card("jobs", "Jobs", count > jobs.length && html("span", { class: "aside" }, `${jobs.length} of ${count}`),
    table(["Task", "State", "Progress", "Loss", "Queue time", "Run time"], jobs.map((job) => {
      const { status, training } = job.view;
      const [fraction, { restarts }] = [fractionOf(job), status];
      return [
        link(job, nameOf(job)),
        [statePill(job), " ", status.reason, restarts > 0 && html("span", { class: "why" }, `${restarts} restart${restarts > 1 ? "s" : ""}`)],
        fraction === null ? "–" : bar(fraction),
        ["loss" in training.metrics ? number(training.metrics.loss) : "–", " ", notFinite(training)],
        duration(clock(job, "queue", now)),
        duration(clock(job, "run", now)),
      ];
    })));
}

function link(task, text) {
  if (!task) return text;
  const [, root, dag] = location.pathname.match(/^(.*)\/trainer\/dags\/([^/]+)\/[^/]+$/);
  const run = encodeURIComponent(new URLSearchParams(location.search).get("run_id"));
  const mapped = task.map_index >= 0 ? `/mapped/${Number(task.map_index)}` : "";
  const href = `${root}/dags/${dag}/runs/${run}/tasks/${encodeURIComponent(task.task_id)}${mapped}/plugin/training`;
  // Airflow's frame may not navigate the page around it, but that page's router follows its history.
  const click = (event) => {
    if (!window.frameElement || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    parent.history.pushState(null, "", href);
    parent.dispatchEvent(new PopStateEvent("popstate"));
  };
  return html("a", { href, click }, text);
}
