// Why a run has failed.

import { html, link, pill, plural, problem, taskName } from "./parts.js";

const TASKS_NAMED = 3;

export function failureSections({ state, failures: { causes, others } }) {
  if (causes.length) return [[failures, causes, others]];
  return state === "failed" ? [[unexplained]] : [];
}

function failures(causes, others) {
  return html("section", { class: "failures" }, causes.map(cause), others > 0 && html("p", { class: "aside" }, `${plural(others, "more task")} failed.`));
}

function cause({ error, tasks }) {
  const names = tasks.slice(0, TASKS_NAMED).map((task, index) => [index ? ", " : "", task.has_job ? link(task, taskName(task)) : link(task, taskName(task), "")]);
  const more = tasks.length > TASKS_NAMED && ` and ${tasks.length - TASKS_NAMED} more`;
  return html("div", {},
    html("header", { class: "heading" }, html("div", {}, pill("failed"), html("h1", {}, names, more), html("span", { class: "aside" }, link(tasks[0], "Open the log", "")))),
    problem(error ?? "Airflow keeps the cause of this failure only in its log."));
}

function unexplained() {
  return html("section", { class: "failures" }, problem("The run has failed, though no task is to blame. It was marked as failed, or it ran out of time."));
}
