// A task's earlier tries. Each has the shape of a job, and may lack its view.

import { sparkline } from "./chart.js";
import { CUT_SHORT, lossCard, timelineCard, timelineOf } from "./job.js";
import { capital, card, clock, duration, hasEnded, html, number, pill, problem } from "./parts.js";

// A pill, and why the try ended. Airflow itself stores a try that is cleared midway as failed.
function endingOf(tried) {
  const { view, failure, cleared, task_state: state } = tried;
  const error = failure ?? view?.status.error;
  if (state === "success") return [pill("succeeded"), failure ?? (view ? "It succeeded, and was cleared later." : "It succeeded with no job of its own, and was cleared later.")];
  if (error?.startsWith("The task was cleared")) return [pill("pending", "Cleared"), error];
  if (state === "skipped") return [pill("pending", "Skipped"), error ?? "It was skipped."];
  if (error) return [pill("failed"), error];
  if (view && !hasEnded(tried)) {
    const during = `while its job was ${view.status.phase}`;
    return cleared ? [pill("pending", "Cleared"), `It was cleared ${during}.`] : [pill("failed"), `Airflow gave this try up ${during}. Its worker may have died: see its log.`];
  }
  return [pill("failed"), view?.status.message || "Nothing is kept of this try. See its log."];
}

// What the program raised says more than that its pod exited.
const gistOf = (error) => error.match(/^The first error, in pod [^:]+: (.*)/m)?.[1] ?? error.split("\n")[0];

function extentOf(tried) {
  if (!tried.view) return tried.failure && "No job";
  const { unit, at, total } = tried.view.training;
  const where = at !== null && unit !== "percent" && `${unit} ${number(at)}${total ? ` of ${number(total)}` : ""}`;
  return capital([where, `ran ${duration(clock(tried, "run"))}`].filter(Boolean).join(", "));
}

function row(tried, open) {
  const [state, why] = endingOf(tried);
  const { view } = tried;
  const hasDetails = why.trim().includes("\n");
  return html("details", { open: open ? "" : null },
    html("summary", {},
      html("b", {}, `Try ${tried.try_number}`),
      state,
      html("p", { class: hasDetails ? null : "whole" }, gistOf(why)),
      html("span", { class: "aside" }, extentOf(tried)),
      sparkline(view?.training.curves.loss ?? [])),
    html("div", {},
      hasDetails && problem(why),
      view?.status.is_cut_short && problem(CUT_SHORT, "warning"),
      view ? [lossCard(view.training), timelineCard(...timelineOf(tried))] : html("p", { class: "why" }, "It has no curve and no timeline.")));
}

export function triesCard(tries, opensLast) {
  if (!tries.length) return null;
  const count = tries.at(-1).try_number;
  return card("tries", "Earlier tries", count > tries.length && html("span", { class: "aside" }, `the last ${tries.length} of ${count}`),
    [...tries].reverse().map((tried, index) => row(tried, opensLast && !index)));
}
