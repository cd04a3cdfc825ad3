// Small pieces that the pages share. Text only ever becomes a text node.

// Airflow 3.1.0 puts a run's id in the address as it is, and a scheduled run's has a "+", which is no space.
export const query = new URLSearchParams(location.search.replaceAll("+", "%2B"));

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") for (const rule of Object.entries(value)) node.style.setProperty(...rule);
    else if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const time = (at) => new Date(at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

// With at least so many significant digits.
function rounded(value, digits) {
  if (value === null) return "NaN";
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  if (value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e9)) return Number(value.toPrecision(digits - 1)).toExponential();
  return value.toLocaleString("en", Math.abs(value) < 10 ** (digits - 1) ? { maximumSignificantDigits: digits } : { maximumFractionDigits: 0 });
}

export const number = (value) => rounded(value, 4);

// All but the noise of floating point.
export const exact = (value) => rounded(value, 15);

export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "min"], [whole % 60, "s"]];
  const first = parts.findIndex(([count]) => count >= 1);
  const shown = first < 0 ? [] : parts.slice(first, first + 2).filter(([count]) => count >= 1);
  return shown.map(([count, unit]) => `${Math.floor(count)} ${unit}`).join(" ") || "0 s";
}

export const pill = (tone, text = capital(tone)) => html("span", { class: "pill", "data-tone": tone }, text);

export const aside = (...children) => html("span", { class: "aside" }, children);

export const COLORS = 8;  // As many as the style sheet has for lines.

export const swatch = (color) => html("i", { class: "swatch", style: { "--tone": color } });

// In floating point, 0.29 * 100 is just under 29.
export const percent = (fraction) => Math.floor(fraction * 100 + 1e-9);

export const bar = (fraction) =>
  html("div", { class: "bar", role: "progressbar", "aria-valuenow": percent(fraction) },
    html("div", { style: { width: `${fraction * 100}%` } }));

export const card = (name, title, aside, ...body) =>
  html("section", { class: `card ${name}` }, html("header", {}, html("h2", {}, title), aside), body);

export const tile = (label, value, note, extra) =>
  html("div", { class: "tile" }, html("dt", {}, label), html("dd", {}, html("b", {}, value), extra, html("small", {}, note)));

export const empty = (title, text) => html("div", { class: "empty" }, html("b", {}, title), html("p", {}, text));

export const table = (headings, rows) =>
  html("div", { class: "scroll" }, html("table", {},
    html("thead", {}, html("tr", {}, headings.map((heading) => html("th", {}, heading)))),
    html("tbody", {}, rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)))))));

// The line of an error's log that its opening quotes, or else the last that names an exception.
function lineThatMatters(lines, opening) {
  const quoted = lines.findLastIndex((line) => line.trim().length > 12 && opening.includes(line.trim().slice(0, 80)));
  const raised = lines.findLastIndex((line) => /^(\[\w+\]:\s*)?[\w.]*(Error|Exception)\b/.test(line));
  return quoted < 0 ? raised : quoted;
}

// An error or a warning. Its details open on the line that matters.
export function problem(text, tone = "error") {
  const [first, ...rest] = text.trim().split("\n");
  const cause = rest[0]?.startsWith("The first error") ? rest.shift() : "";
  const at = lineThatMatters(rest, first + cause);
  const mark = at >= 0 && html("mark", {}, rest[at]);
  const details = rest.length > 0 && html("pre", { tabindex: 0 }, rest.map((line, index) => [index ? "\n" : "", index === at ? mark : line]));
  if (mark || rest.some((line) => line.startsWith("The log of "))) {
    const observer = new ResizeObserver(() => {
      if (!details.clientHeight) return;
      details.scrollTop = mark ? Math.min(mark.offsetTop, mark.offsetTop + mark.offsetHeight + 40 - details.clientHeight) : details.scrollHeight;
      observer.disconnect();
    });
    observer.observe(details);
  }
  return html("div", { class: `notice ${tone}` }, html("b", {}, first), cause && html("p", {}, cause), details);
}

// A link to one of Airflow's own pages, such as /dags/nightly.
export function goTo(path, text) {
  const href = location.pathname.match(/^(.*)\/trainer\/(?:dags\/[^/]+|fleet)\/[^/]+$/)[1] + path;
  // Airflow's frame may not navigate the page around it, but that page's router follows its history.
  const click = (event) => {
    if (!window.frameElement || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    parent.history.pushState(null, "", href);
    parent.dispatchEvent(new PopStateEvent("popstate"));
  };
  return html("a", { href, click }, text);
}

// A link to a tab of a task. The task is of this page's DAG and run, unless it names its own.
export function link(task, text, tab = "/plugin/training") {
  if (!task) return text;
  const dag = task.dag_id ? encodeURIComponent(task.dag_id) : location.pathname.split("/").at(-2);
  const run = encodeURIComponent(task.run_id ?? query.get("run_id"));
  const mapped = task.map_index >= 0 ? `/mapped/${Number(task.map_index)}` : "";
  return goTo(`/dags/${dag}/runs/${run}/tasks/${encodeURIComponent(task.task_id)}${mapped}${tab}`, text);
}

export const taskName = (task) => (task.map_index < 0 ? task.task_id : `${task.task_id} [${task.label ?? task.map_index}]`);

export const inWords = (state) => (state ?? "cleared").replaceAll("_", " ");

export const hasEnded = (job) => ["succeeded", "failed"].includes(job.view.status.phase);

// A job's last step need not be one that it logs.
export function fractionOf({ view: { status, training } }) {
  const trained = training.at !== null || training.fraction !== null;
  return status.phase === "succeeded" && trained ? 1 : training.fraction;
}

export const notFinite = ({ not_finite: count }) => count > 0 && pill("failed", `${number(count)} NaN`);

// Whether somebody is still watching the job, so that its view is the present.
export const isLive = (job) =>
  !hasEnded(job) && !job.earlier_try && ["scheduled", "queued", "running", "deferred"].includes(job.task_state);

// These say more than the phase in which they happen.
const STATES = { NodeLost: ["blocked", "Node lost"], Stopping: ["evicted", "Stopping"], Stalled: ["stalled", "Stalled"] };

export function statePill(job) {
  const { phase, blocked, reason } = job.view.status;
  if (!hasEnded(job) && !isLive(job)) return pill("pending", `Last seen ${phase}`);
  if (!hasEnded(job) && reason in STATES) return pill(...STATES[reason]);
  if (job.view.timeline?.at(-1)?.[0] === "stalled") return pill("stalled");
  return blocked ? pill("blocked", `${capital(phase)}, blocked`) : pill(phase);
}

// Up to when a job that has not ended is known of. One whose task was ended from outside was stopped with it.
export const knownUntil = (job, now) => (isLive(job) ? now : (job.ended_at ?? job.written_at ?? job.view.status.since));

// Summed over the jobs of a task that takes several.
export function clock(job, name, now) {
  const { status } = job.view;
  const key = name === "queue" ? "queued_seconds" : "run_seconds";
  return (status.earlier_jobs?.[key] ?? 0) + status[key] + (status.clock === name ? knownUntil(job, now) - status.since : 0);
}
