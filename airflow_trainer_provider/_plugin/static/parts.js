// Small pieces that both pages use. Text only ever becomes a text node.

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

export function number(value) {
  if (value === null) return "NaN";
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  if (value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e9)) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", Math.abs(value) < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 });
}

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "min"], [whole % 60, "s"]];
  const first = parts.findIndex(([count]) => count >= 1);
  const shown = first < 0 ? [] : parts.slice(first, first + 2).filter(([count]) => count >= 1);
  return shown.map(([count, unit]) => `${Math.floor(count)} ${unit}`).join(" ") || "0 s";
}

export const pill = (tone, text = capital(tone)) => html("span", { class: "pill", "data-tone": tone }, text);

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
const STATES = { NodeLost: ["blocked", "Node lost"], Stopping: ["evicted", "Stopping"], Stalled: ["blocked", "Stalled"] };

export function statePill(job) {
  const { phase, blocked, reason } = job.view.status;
  if (!hasEnded(job) && !isLive(job)) return pill("pending", `Last seen ${phase}`);
  if (!hasEnded(job) && reason in STATES) return pill(...STATES[reason]);
  return blocked ? pill("blocked", `${capital(phase)}, blocked`) : pill(phase);
}

export function clock(job, name, now) {
  const { status } = job.view;
  const until = isLive(job) ? now : job.written_at;
  return status[name === "queue" ? "queued_seconds" : "run_seconds"] + (status.clock === name ? until - status.since : 0);
}
