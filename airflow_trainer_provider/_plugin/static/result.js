// What a run has made, and what that cost.

import { aside, card, duration, html, link, number, pill, plural, table, taskName, tile } from "./parts.js";

const ROLES = { base: "Base model", baseline: "Baseline", either: "Base or baseline", tuned: "Tuned model" };
const DECISIONS = { waiting: ["queued", "Waits for approval"], approved: ["succeeded", "Approved"], rejected: ["failed", "Rejected"] };
const ROWS = { rows: "read", train_rows: "for training", validation_rows: "held out", bad_rows: "bad", duplicate_rows: "repeated" };

const isOpen = ({ decision }) => decision === "waiting";
const selectable = (text) => html("code", { class: "selectable" }, text);
const facts = (rows) => html("dl", { class: "facts" }, rows.filter(Boolean).map(([name, ...value]) => [html("dt", {}, name), html("dd", {}, value)]));

export const resultSections = ({ approvals, models, comparisons, datasets, tracked, warnings, outputs, cost }) => [
  ...approvals.filter(isOpen).map((approval) => [approvalNotice, approval]),
  [modelCards, models, tracked],
  ...approvals.filter((approval) => !isOpen(approval)).map((approval) => [approvalNotice, approval]),
  [comparisonCards, comparisons, models.length > 1 || comparisons.length > 1],
  [outputsCard, outputs],
  [dataCard, datasets],
  [warningsNotice, warnings],
  [costTiles, cost],
];

function approvalNotice({ task, decision, by }) {
  return html("p", { class: "notice approval" }, pill(...DECISIONS[decision]), by && `by ${by}`, aside(link(task, "Open the request", "/required_actions")));
}

// The first is what the run was for. The others are a click away.
function folded(cards, noun) {
  const [first, ...rest] = cards;
  const more = rest.length > 0 && html("details", {}, html("summary", {}, plural(rest.length, `more ${noun}`)), rest);
  return first && html("div", { class: "stack" }, first, more);
}

function place({ address, pvc, folder }, ...notes) {
  const small = [folder && address, pvc && `on the PVC ${pvc}`, ...notes].filter(Boolean).join(", ");
  return [selectable(folder ?? address), small && html("small", {}, small)];
}

function modelCards(models, tracked) {
  return folded(models.map((model, index) => {
    const { task, kind = "Model", publications = [], parameters } = model;
    const pills = [model.reused && pill("pending", "Reused"), publications.length ? pill("succeeded", "Published") : pill("pending", "Not published")];
    return card("model", [kind, pills], task && aside(link(task, taskName(task))), facts([
      model.place && [model.place.folder ? "Folder" : "Location", place(model.place)],
      ...publications.map(({ place: where, revision, unchanged }) =>
        ["Published to", place(where, revision && `revision ${revision}`, unchanged && "unchanged by this run")]),
      model.made_from && ["Made from", selectable(model.made_from)],
      parameters && ["Parameters", number(parameters)],
      ...(index ? [] : tracked).map(({ url, version }) => ["MLflow", selectable(url), version && html("small", {}, `version ${version} in its registry`)]),
    ]));
  }), "model");
}

function change(score, rival, lowerIsBetter) {
  if (score === undefined || rival === undefined) return "–";
  if (score === rival) return pill("pending", "The same");
  const isBetter = score < rival === lowerIsBetter;
  return pill(isBetter ? "succeeded" : "failed", `${number(Math.abs(score - rival))} ${isBetter ? "better" : "worse"}`);
}

function scoresTable({ columns, lower_is_better: lower }) {
  const [tuned, rival] = [columns.at(-1), columns.at(-2)];
  const rows = Object.keys(tuned.scores).map((name) => [
    [name.replaceAll("_", " "), html("small", {}, `${lower.includes(name) ? "lower" : "higher"} is better`)],
    ...columns.map(({ role, scores }) => html(role === "tuned" ? "b" : "span", {}, name in scores ? number(scores[name]) : "–")),
    ...(rival ? [change(tuned.scores[name], rival.scores[name], lower.includes(name))] : []),
  ]);
  const against = columns.length > 2 ? "Against the baseline" : "Change";
  return table(["Score", ...columns.map(({ role }) => ROLES[role]), ...(rival ? [against] : [])], rows);
}

function answers({ prompt, columns }) {
  return prompt !== null && [
    html("div", { class: "asked" }, html("h3", {}, "Asked"), html("p", {}, prompt)),
    html("div", { class: "answers" }, columns.map(({ role, answer }) =>
      html("div", { "data-role": role }, html("h3", {}, ROLES[role]), html("p", {}, answer || html("i", {}, "It said nothing."))))),
  ];
}

function comparisonCards(comparisons, named) {
  return folded(comparisons.map((comparison) => {
    const { model, columns, train_rows: trained, validation_rows: heldOut } = comparison;
    const sources = columns.filter(({ source }) => source).map(({ role, source }) => html("span", {}, `${ROLES[role]} `, html("b", {}, source)));
    const rows = trained !== null && aside(`on ${plural(trained, "training row")} and ${plural(heldOut, "held-out row")}`);
    return card("scores", named ? `Scores of ${taskName(model)}` : "Scores", rows, scoresTable(comparison), answers(comparison),
      html("footer", {}, columns.length > 1 ? sources : "There was no other model to compare it with."));
  }), "evaluation");
}

function outputsCard(outputs) {
  if (!outputs.length) return null;
  return card("outputs", "Outputs", null, outputs.map(({ task, values }) => html("div", { class: "part" },
    html("h3", {}, link(task, taskName(task))),
    facts(Object.entries(values).map(([name, value]) => [name, selectable(typeof value === "string" ? value : JSON.stringify(value))])))));
}

function dataCard(datasets) {
  if (!datasets.length) return null;
  return card("data", "Data", null, datasets.map((data) => html("div", { class: "part" }, facts([
    ["Source", data.source ? selectable(data.source) : link(data.task, taskName(data.task)), html("small", {}, [data.kind && `${data.kind} rows`, data.revision && `revision ${data.revision}`, data.cached && "reused"].filter(Boolean).join(", "))],
    ["Rows", html("div", { class: "counts" }, Object.entries(ROWS).filter(([key]) => key in data).map(([key, name]) => html("span", {}, html("b", {}, number(data[key])), ` ${name}`)))],
    data.bad_examples && ["First bad rows", data.bad_examples.map((text) => html("div", {}, text))],
    data.warning && ["Warning", html("span", { class: "warned" }, data.warning)],
    ["Full report", place(data.report)],
  ]))));
}

function warningsNotice(warnings) {
  return warnings.length > 0 && html("div", { class: "notice warning warnings" },
    warnings.map(({ task, text }) => html("p", {}, link(task, taskName(task)), `: ${text}`)));
}

function costTiles({ used, lost, tries, unrecorded, reused, steps }) {
  if (!tries && !steps) return null;
  const hours = (seconds) => number(Number((seconds / 3600).toPrecision(3)));
  const spent = unrecorded
    ? tile("Accelerator-hours", used ? `${hours(used)} or more` : "Not known", `an earlier release did not record those of ${plural(unrecorded, "job")}`)
    : [
      tile("Accelerator-hours", hours(used), used ? `${duration(used)} of one accelerator, over all tries` : "no job held an accelerator"),
      used > 0 && tile("Of those, lost", hours(lost), lost ? "work that had to be done again" : "no work was lost"),
    ];
  return html("dl", { class: "tiles cost" }, spent,
    reused > 0 && tile("Steps reused", `${reused} of ${steps}`, "as their inputs had not changed"));
}
