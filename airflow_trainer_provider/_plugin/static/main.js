// Keeps the page current, and in Airflow's theme.

import { fleetSections } from "./fleet.js";
import { query } from "./parts.js";
import { runSections } from "./run.js";
import { taskSections } from "./task.js";

const VIEWS = {
  task: { sections: taskSections, pollSeconds: 3 },
  run: { sections: runSections, pollSeconds: 10 },
  fleet: { sections: fleetSections, pollSeconds: 15 },
};

const view = query.has("task_id") ? "task" : query.has("run_id") ? "run" : "fleet";
// Airflow leaves the placeholder as it is for a task that is not mapped.
if (!/^\d+$/.test(query.get("map_index"))) query.delete("map_index");

const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
let shown = new Map();
let loginIsStored = false; // Airflow 3.1.0 keeps it in localStorage, and later ones in a cookie.

function followTheme() {
  const host = window.frameElement?.ownerDocument.documentElement;
  const apply = () => {
    const dark = host ? host.classList.contains("dark") : matchMedia("(prefers-color-scheme: dark)").matches;
    document.documentElement.className = dark ? "dark" : "light";
  };
  if (host) new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  apply();
}

// A section is [draw, ...data]. It is drawn again only when its data changes, so that a selection survives.
function show(sections) {
  const next = new Map();
  for (const [draw, ...data] of sections) {
    const key = JSON.stringify([draw.name, data]);
    const node = shown.get(key) ?? draw(...data);
    if (node) next.set(key, node);
  }
  for (const [key, node] of shown) if (!next.has(key)) node.remove();
  [...next.values()].forEach((node, index) => {
    if (main.children[index] !== node) main.insertBefore(node, main.children[index] ?? null);
  });
  shown = next;
}

// A table with a running clock is drawn again at every poll, and its reader must not lose their place.
function keepingScroll(redraw) {
  const tables = () => [...main.querySelectorAll(".card .scroll")].map((box) => [box.closest(".card").className, box]);
  const before = tables().map(([card, box]) => ({ card, left: box.scrollLeft, top: box.scrollTop }));
  redraw();
  for (const [card, box] of tables()) {
    const index = before.findIndex((old) => old.card === card);
    if (index >= 0) box.scrollTo(...before.splice(index, 1));
  }
}

function ask() {
  const headers = loginIsStored ? { Authorization: `Bearer ${localStorage.getItem("token") ?? ""}` } : {};
  return fetch(`${view}?${query}`, { headers, signal: AbortSignal.timeout(60000) });
}

async function refresh() {
  let response = await ask();
  if (response.status === 401 && localStorage.getItem("token")) {
    loginIsStored = !loginIsStored;
    response = await ask();
  }
  if (response.status === 401) throw new Error("Your login has ended. Reload the page.");
  if (response.status === 403) throw new Error("You may not read this DAG's tasks and XCom.");
  if (!response.ok) throw new Error(`Airflow answered with status ${response.status}.`);
  const sections = VIEWS[view].sections(await response.json());
  keepingScroll(() => show(sections));
}

async function poll() {
  try {
    if (!document.hidden || !shown.size) await refresh();
    trouble.hidden = true;
  } catch (error) {
    trouble.textContent = `This page is not being updated. ${error.message}`;
    trouble.hidden = false;
  }
  setTimeout(poll, 1000 * VIEWS[view].pollSeconds);
}

followTheme();
poll();
