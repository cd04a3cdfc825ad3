// A sweep, while it runs and afterwards.

import { chart, legend } from "./chart.js";
import { COLORS, aside, capital, card, html, link, number, pill, swatch, table, tile } from "./parts.js";

const ROWS_AT_FIRST = 100;
const SCORE_DIGITS = 6;
const GROUPS = { succeeded: "Succeeded", going: "In progress", pruned: "Pruned", failed: "Failed" };
const TONES = { succeeded: "succeeded", waiting: "queued", unfinished: "running", pruned: "pending", failed: "failed" };

// What the reader chose in each sweep's leaderboard. It outlasts the card, which every new score replaces.
const choices = new Map();

const color = (place) => (place < COLORS ? `var(--line-${place})` : "var(--pending)");
const groupOf = ({ status }) => (["waiting", "unfinished"].includes(status) ? "going" : status);
const nameOf = (trial) => `Trial ${trial.trial}`;
const spoken = (metric) => metric.replaceAll("_", " ");
const rungName = (step) => (step ? `Step ${number(step)}` : "The end");
const isScored = (task) => typeof task?.score === "number";

export function sweepSections(sweeps) {
  return sweeps.flatMap(({ curves, doing, ...sweep }) => [
    [sweepTitle, sweeps.length > 1 && sweep.name],
    [outdatedNotice, sweep.outdated_task, sweep.name],
    [sweepTiles, sweep],
    [boardCard, sweep, doing],
    [rungsCard, sweep],
    [trialCurvesCard, curves, sweep.trials.length, sweep.name],
  ]);
}

// Writes scores with enough digits that no two different ones look alike.
function scoreWriter(trials) {
  const scores = new Set(trials.flatMap((trial) => [trial, ...trial.tasks]).filter(isScored).map(({ score }) => score));
  const write = (score, digits) => String(Math.abs(score) >= 10 ** digits ? Math.round(score) : Number(score.toPrecision(digits)));
  let digits = SCORE_DIGITS;
  while (digits < 17 && new Set([...scores].map((score) => write(score, digits))).size < scores.size) digits += 1;
  return (score) => write(score, digits);
}

const sweepTitle = (name) => name && html("h1", {}, name);

function outdatedNotice(task) {
  return task && html("p", { class: "notice warning outdated" },
    html("b", {}, "The sweep's result is out of date. "),
    "A trial has been cleared or has changed since ", html("code", {}, task),
    " ran. The scores below are current. Clear that task with its downstream tasks to choose the winner again.");
}

function sweepTiles({ trials, total, metric, mode, is_over: isOver, outdated_task: outdated }) {
  const [first] = trials;
  const isWinner = first?.status === "succeeded" && isOver && !outdated;
  const leads = isScored(first) && (first.status === "succeeded" || (!isOver && groupOf(first) === "going"));
  const rung = leads && first.status !== "succeeded" ? ` at step ${number(first.steps)}` : "";
  const tally = (group) => trials.filter((trial) => groupOf(trial) === group).length;
  const notes = [[tally("going"), isOver ? "unfinished" : "in progress"], [total - trials.length, "not planned yet"], [tally("pruned"), "pruned"], [tally("failed"), "failed"]];
  return html("dl", { class: "tiles sweep" },
    leads && tile(`Best ${spoken(metric)}${isWinner ? "" : " so far"}`, scoreWriter(trials)(first.score), `trial ${first.trial}${rung}, ${mode === "max" ? "highest" : "lowest"} wins`),
    leads && Object.entries(first.values).sort().slice(0, 4).map(([name, value]) => tile(name, String(value), isWinner ? "of the best trial" : "of the leading trial")),
    tile("Trials", number(total), notes.filter(([count]) => count > 0).map(([count, what]) => `${number(count)} ${what}`).join(", ")));
}

// A job that has ended says nothing of its trial, whose task may reject the score or submit another job.
function activity({ task_state: state, phase, blocked, reason, unit, at }) {
  const note = (text) => html("span", { class: "cause" }, text);
  if (state === "up_for_retry") return pill("blocked", "To be retried");
  if (blocked) return [pill("blocked"), note(reason)];
  if (phase === "running") return [pill("running"), at !== null && unit !== "percent" && note(`${unit} ${number(at)}`)];
  return ["queued", "starting"].includes(phase) ? pill(phase) : pill("running", "In progress");
}

function statusCell(trial, doing, { is_over: isOver }) {
  if (trial.status === "waiting") return isOver ? pill("pending", "Not continued") : pill("queued", "Waiting at the rung");
  if (trial.status === "unfinished") return doing ? activity(doing) : pill("pending", "Not started");
  return [pill(String(trial.status)), trial.error && html("span", { class: "cause" }, trial.error)];
}

function boardCard(sweep, doing) {
  const { trials, metric, rungs, name, reused = [] } = sweep;
  if (!choices.has(name)) choices.set(name, { group: null, rows: ROWS_AT_FIRST, top: 0, left: 0 });
  const [chosen, write] = [choices.get(name), scoreWriter(trials)];
  const names = [...new Set(trials.flatMap((trial) => Object.keys(trial.values)))].sort();
  const score = (of, isLast) => (isScored(of) ? html(isLast ? "b" : "span", { class: "score", title: of.score }, write(of.score)) : "–");
  const byRung = ({ tasks }) => [...rungs, 0].map((_, index) => score(tasks[index], index === tasks.findLastIndex(isScored)));
  const headings = ["#", "Trial", ...(rungs.length ? [...rungs, 0].map(rungName) : [capital(spoken(metric)), "Steps"]), ...names, "Status"];
  const row = (trial, place) => [
    isScored(trial) ? place + 1 : "–",
    [swatch(color(place)), link(trial.tasks.at(-1), nameOf(trial))],
    ...(rungs.length ? byRung(trial) : [score(trial, true), trial.steps ?? "–"]),
    ...names.map((each) => String(trial.values[each] ?? "–")),
    html("div", { class: "status" }, statusCell(trial, doing[trial.trial], sweep), reused.includes(trial.trial) && pill("pending", "Reused")),
  ];

  const [filters, body] = [html("div", { class: "filters" }), html("div")];
  const button = (text, choice, pressed) =>
    html("button", { type: "button", "aria-pressed": pressed, click: () => fill(Object.assign(chosen, choice)) }, text);
  function fill() {
    const within = (group) => [...trials.entries()].filter(([, trial]) => !group || groupOf(trial) === group);
    const groups = Object.keys(GROUPS).filter((group) => within(group).length || group === chosen.group);
    const listed = within(chosen.group);
    const list = table(headings, listed.slice(0, chosen.rows).map(([place, trial]) => row(trial, place)));
    list.addEventListener("scroll", () => Object.assign(chosen, { top: list.scrollTop, left: list.scrollLeft }));
    requestAnimationFrame(() => list.scrollTo(chosen.left, chosen.top));
    filters.replaceChildren(...(groups.length > 1 ? [null, ...groups] : []).map((group) =>
      button(`${GROUPS[group] ?? "All"} ${number(within(group).length)}`, { group, top: 0 }, group === chosen.group)));
    body.replaceChildren(list, html("footer", {},
      rungs.length > 0 && html("span", {}, `The ${spoken(metric)} at each rung. Scores compare only within a column.`),
      listed.length > chosen.rows && button(`Show all ${number(listed.length)}`, { rows: Infinity })));
  }
  fill();
  return card("leaderboard", "Leaderboard", filters, body);
}

function rung({ trials, rungs, keep_one_in: keep, is_over: isOver }, index) {
  const step = rungs[index] ?? 0;
  const entered = trials.filter((trial) => trial.tasks.length > index);
  const fate = (trial) => (trial.tasks.length > index + 1 ? "succeeded" : trial.status);
  const count = (status) => entered.filter((trial) => fate(trial) === status).length;
  const scored = entered.filter((trial) => isScored(trial.tasks[index])).length;
  const told = count("waiting") + count("unfinished")
    ? [`${number(scored)} of ${number(entered.length)} scored`, step && !isOver && `${number(Math.max(1, Math.floor(entered.length / keep)))} will go on`]
    : [count("succeeded") && `${number(count("succeeded"))} ${step ? "went on" : "finished"}`, count("pruned") && `${number(count("pruned"))} pruned`];
  const said = [...told, count("failed") && `${number(count("failed"))} failed`].filter(Boolean).join(", ");
  return html("li", {}, html("b", {}, rungName(step)),
    html("div", { class: "stages" }, Object.keys(TONES).filter(count).map((status) => html("div", { "data-tone": TONES[status], style: { "flex-grow": count(status) } }))),
    html("small", {}, said || "not reached"));
}

function rungsCard(sweep) {
  const { trials, rungs, metric } = sweep;
  if (!rungs.length) return null;
  const format = scoreWriter(trials);
  const lines = trials
    .map((trial, place) => ({
      name: nameOf(trial), color: color(place), faint: place > 0, dotted: true, format,
      points: trial.tasks.filter(isScored).map(({ step, score }) => [step, score]),
    }))
    .filter((line) => line.points.length);
  const title = `${capital(spoken(metric))} by rung`;
  return card("rungs", title, legend(lines.filter((line) => line.color !== color(COLORS))),
    html("ol", {}, [...rungs, 0].map((_, index) => rung(sweep, index))),
    lines.length > 0 && chart(lines, "step", rungs.at(-1), [], title));
}

function trialCurvesCard({ unit, lines: curves }, count) {
  if (!curves.length) return null;
  const lines = curves.map((curve) => ({ name: nameOf(curve), color: color(curve.place), faint: curve.place > 0, points: curve.points }));
  const partial = curves.filter((curve) => !curve.is_whole).map(nameOf).join(", ");
  return card("loss", lines.length < count ? `Training loss, ${lines.length} of ${number(count)} trials` : "Training loss",
    legend(lines.filter((line) => line.color !== color(COLORS))), chart(lines, unit),
    partial && html("footer", {}, aside(`A part of the curve is missing for ${partial}: no run of this DAG has a record of that round's training.`)));
}
