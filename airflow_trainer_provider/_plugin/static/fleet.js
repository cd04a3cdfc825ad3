// Who holds accelerators, who waits for them, and what was used of them.

import { card, duration, empty, html, link, number, pill, plural, swatch, table, taskName, tile, time } from "./parts.js";

const DAY_SECONDS = 86400;
const GROUPS = { queue: ["Queue", "No queue"], dag_id: ["DAG"], owner: ["Owner", "No owner"] };

const date = (at) => new Date(at * 1000).toLocaleDateString([], { day: "numeric", month: "short", timeZone: "UTC" });
const muted = (text) => html("span", { class: "muted" }, text);

function hours(seconds) {
  const value = seconds / 3600;
  if (value > 0 && value < 0.005) return "< 0.01";
  return value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 });
}

export function fleetSections({ now, since, total, holding, waiting, unwatched, unrecorded, days, groups }) {
  if (!total.used && !holding.count && !waiting.count && !unrecorded) {
    const text = `No DAG that you may read has a job now, or has used an accelerator in the last ${days.length} days.`;
    return [[heading, now], [empty, "Nothing to show yet", text]];
  }
  return [
    [heading, now],
    [warning, unwatched],
    [tiles, total, holding.count, waiting.count, days.length],
    [holdingCard, holding],
    [waitingCard, waiting],
    [unrecordedNotice, unrecorded],
    [daysCard, days, since],
    [groupCards, groups],
  ];
}

function heading(now) {
  return html("header", { class: "heading" },
    html("div", {}, html("h1", {}, "Accelerators"), html("span", { class: "aside" }, `In the DAGs that you may read, at ${time(now)}`)));
}

function warning({ count, since }) {
  return count > 0 && html("p", { class: "notice warning unwatched" },
    html("b", {}, `Nobody has watched ${plural(count, "job")} since ${time(since)}, so this page may be out of date. `),
    "Check that a triggerer and the workers are running.");
}

function unrecordedNotice(count) {
  return count > 0 && html("p", { class: "notice unrecorded" }, `The hours are too low: an earlier release did not record those of ${plural(count, "job")}.`);
}

function tiles({ held, asked, used, lost }, holding, waiting, days) {
  return html("dl", { class: "fleet tiles" },
    tile("Held now", number(held), `by ${plural(holding, "job")}`),
    tile("Waited for", number(asked), `by ${plural(waiting, "job")}`),
    tile("Hours used", hours(used), `accelerator-hours in ${days} days`),
    tile("Hours lost", hours(lost), used > 0 && `${((100 * lost) / used).toFixed(1)}% of those used`));
}

function state({ phase, reason, blocked, unwatched_seconds: unwatched }) {
  if (unwatched) return [pill("pending", `Last seen ${phase}`), " ", muted(`${duration(unwatched)} ago`)];
  return [blocked ? pill("blocked") : pill(phase), " ", muted(reason)];
}

function jobsCard(name, title, { jobs, count }, headings, cells) {
  if (!count) return null;
  return card(`fleet present ${name}`, title, count > jobs.length && html("span", { class: "aside" }, `${jobs.length} of ${number(count)}`),
    table(["DAG", "Task", "Accelerators", "State", "Owner", "Queue", ...headings], jobs.map((job) => [
      job.dag_id, link(job, taskName(job)), job.accelerators ? html("b", {}, number(job.accelerators)) : "–",
      state(job), job.owner ?? "–", job.queue ?? "–", ...cells(job),
    ])));
}

function holdingCard(holding) {
  return jobsCard("holding", "Holding", holding, ["Run time"], (job) => [duration(job.run_seconds)]);
}

function waitingCard(waiting) {
  const place = (range) => (range ? [...new Set(range)].map(number).join(" to ") : "–");
  return jobsCard("waiting", "Waiting", waiting, ["Place", "Queue time"], (job) => [place(job.position), duration(job.queued_seconds)]);
}

// `used` includes `lost`, so the bar is as long as the first and ends in the second.
function split({ used, lost }, most, side) {
  return html("div", { class: "split", style: { [side]: `${(100 * used) / most}%` } },
    [[used - lost, "running"], [lost, "failed"]].map(([part, tone]) => part > 0 && html("i", { "data-tone": tone, style: { "flex-grow": (100 * part) / used } })));
}

// A round number of hours, whose half is round too.
function axisTop(seconds) {
  const value = Math.max(seconds / 3600, 0.02);
  const power = 10 ** Math.floor(Math.log10(value));
  return 3600 * power * [1, 2, 4, 6, 8, 10].find((factor) => factor * power >= value);
}

function daysCard(days, since) {
  const busiest = Math.max(...days.map((day) => day.used));
  if (!busiest) return null;
  const most = axisTop(busiest);
  const key = html("div", { class: "legend" }, html("span", {}, swatch("var(--running)"), "Useful"), html("span", {}, swatch("var(--failed)"), "Lost"));
  const columns = days.map((day, index) => {
    const name = date(since + index * DAY_SECONDS);
    const said = `${name}: ${hours(day.used)} used, of which ${hours(day.lost)} lost`;
    const labelled = (days.length - 1 - index) % 7 === 0;
    return html("div", { title: said, role: "img", "aria-label": said }, split(day, most, "height"), labelled && html("span", {}, name));
  });
  return card("fleet days", "Accelerator-hours a day (UTC)", key,
    html("div", { class: "plot" }, html("div", { class: "scale" }, [most, most / 2, 0].map((value) => html("span", {}, hours(value)))), html("div", { class: "columns" }, columns)));
}

function groupCards(groups) {
  return html("div", { class: "groups" }, Object.entries(GROUPS).map(([key, [title, nameless]]) => {
    const most = Math.max(...groups[key].map((group) => group.used)) || 1;
    return card(`fleet by-${key}`, `By ${key === "dag_id" ? title : key}`, null,
      table([title, "Held", "Waited for", "Hours used", "Hours lost"], groups[key].map((group) => [
        [group.name ?? muted(nameless), split(group, most, "width")],
        group.held ? number(group.held) : muted("–"),
        group.asked ? number(group.asked) : muted("–"),
        hours(group.used),
        hours(group.lost),
      ])));
  }));
}
