// One task: its present try, and below that the earlier ones.

import { CUT_SHORT, hasCurve, lossCard, timelineCard, timelineOf } from "./job.js";
import { bar, capital, card, clock, duration, empty, fractionOf, hasEnded, html, inWords, isLive, link, number, percent, pill, plural, problem, statePill, table, tile, time } from "./parts.js";
import { triesCard } from "./tries.js";

const QUIET_SECONDS = 300;
const POD_TONES = { Pending: "starting", Running: "running", Succeeded: "succeeded", Failed: "failed", Stopping: "evicted", Lost: "blocked" };
const PROGRESS_LINE = 'print(json.dumps({"airflow_trainer": 1, "step": step, "total": total_steps, "loss": float(loss)}), flush=True)';

export function taskSections({ job, tries = [], reused, manifest, is_own_code: isOwnCode = true, now }) {
  const reuse = reused ? [[reuseNotice, reused.text, reused.run_id && { ...job, view: null, run_id: reused.run_id }]] : [];
  if (!job?.view || job.earlier_try) {
    return [
      ...(reused ? reuse : [[withoutJob, job?.task_state, job?.failure, Boolean(manifest) && !job?.earlier_try, tries.length > 0]]),
      ...(hasCurve(reused?.training) ? [[lossCard, reused.training]] : []),
      [triesCard, tries, !reused && !job?.failure],
      [manifestCard, manifest],
    ];
  }
  const { status, training } = job.view;
  const drawn = !hasCurve(training) && hasCurve(reused?.training) ? reused.training : training;
  const hasRun = job.view.timeline.some(([stage]) => stage === "running") || status.phase === "running";
  const lacksCurve = isOwnCode && hasRun && !(hasCurve(drawn) || training.not_finite || status.is_cut_short || reused);
  return [
    [heading, { ...job, written_at: null, view: { status, timeline: job.view.timeline } }, tries.length > 0],
    ...reuse,
    [staleness, job],
    [trouble, status.error ?? ((status.blocked || status.phase === "failed") && status.message), status.phase === "failed" ? "error" : "warning"],
    [trouble, status.is_cut_short && CUT_SHORT, "warning"],
    [tiles, job, isLive(job) ? now : 0],
    lacksCurve ? [howToGetACurve, isLive(job)] : [lossCard, drawn],
    [timelineCard, ...timelineOf(job, now)],
    [triesCard, tries, false],
    [podsCard, status.pods, status.pod_count, !isLive(job)],
    [manifestCard, manifest],
  ];
}

const trouble = (text, tone) => (text ? problem(text, tone) : null);

function withoutJob(state, failure, submitted, wasTried) {
  if (failure) return problem(failure);
  if (submitted) return empty("The job has been submitted", "Its state appears here once it is being watched. A task with wait=False does not watch it.");
  if (wasTried) return html("p", { class: "notice" }, `The task's state is "${inWords(state)}", and it has no job at present.`);
  if (state === "failed") return empty("This task failed with no training job", "Its log says why.");
  return empty("No training job here", "When this task submits a job, its place in the queue, its progress and its loss appear here.");
}

const reuseNotice = (text, origin) => html("p", { class: "notice reused" }, text, " ", origin && link(origin, "Go to that run."));

function heading(job, wasTried) {
  const { job: { kind, namespace, name }, reason, message, blocked, phase } = job.view.status;
  const said = message.replace(`${kind} ${namespace}/${name}`, "It");
  return html("header", { class: "heading" },
    html("div", {}, statePill(job), html("h1", {}, name), reason && html("code", {}, reason),
      html("span", { class: "aside" }, wasTried && `Try ${job.try_number} · `, `${kind} in ${namespace}`)),
    said && !blocked && phase !== "failed" && !/^It (is running|succeeded)\.$/.test(said) && html("p", {}, said));
}

function staleness(job) {
  if (hasEnded(job) || isLive(job)) return null;
  const notice = problem(job.failure ?? `The task's state is "${inWords(job.task_state)}".`, job.task_state === "failed" ? "error" : "");
  notice.append(html("p", {}, `This is the job as it was last seen, on ${time(job.written_at)}.`));
  return notice;
}

function progressTile(job) {
  const { unit, at, total } = job.view.training;
  const fraction = fractionOf(job);
  let where = at === null || unit === "percent" ? "" : `${unit} ${number(at)}${total ? ` of ${number(total)}` : ""}`;
  if (where && fraction === 1 && at < total) where = `last ${job.view.status.is_cut_short ? "read" : "logged"} at ${where}`;
  if (fraction === null) return where && tile("Progress", capital(where), "of an unknown total");
  return tile("Progress", `${percent(fraction)}%`, where, bar(fraction));
}

function remainingTile({ remaining_seconds: remaining, heard_at: heard }, now) {
  if (heard === null) return null;
  if (now - heard > QUIET_SECONDS) return tile("Last progress", `${duration(now - heard)} ago`, time(heard));
  return remaining !== null && tile("Remaining", duration(remaining), "at the recent pace");
}

function tiles(job, now) {
  const { status, training } = job.view;
  const [low, high] = (isLive(job) && status.position) || [];
  const { loss, validation_loss: validation, win_rate: wins } = training.metrics;
  const ran = clock(job, "run", now);
  const devices = status.accelerators;
  return html("dl", { class: "tiles" },
    low && tile("Place in the queue", low === high ? number(low) : `${number(low)} to ${number(high)}`, low === 1 ? "next in line" : ""),
    progressTile(job),
    isLive(job) && status.phase === "running" && remainingTile(training, now),
    loss !== undefined && tile(status.is_cut_short ? "Last loss read" : "Loss", number(loss), validation !== undefined && `validation ${number(validation)}`),
    training.not_finite > 0 && tile("NaN losses", number(training.not_finite), `last at ${training.unit} ${number(training.not_finite_at.at(-1)[1])}`),
    wins !== undefined && tile("Win rate", number(wins), "on held-out rows"),
    tile("Queue time", duration(clock(job, "queue", now)), status.queue && `in ${status.queue}`),
    tile("Run time", duration(ran), status.ended_unseen ? "or longer, as its end was not seen" : devices && `on ${plural(devices, "accelerator")}`),
    tile("Evictions", status.evictions),
    status.restarts > 0 && tile("Restarts", status.restarts));
}

function howToGetACurve(live) {
  const line = html("code", {}, PROGRESS_LINE);
  // navigator.clipboard needs HTTPS, and a permission that Airflow's frame lacks.
  const click = ({ target }) => {
    getSelection().selectAllChildren(line);
    if (document.execCommand("copy")) target.textContent = "Copied";
  };
  return html("section", { class: "card how" },
    html("b", {}, live ? "No loss reported yet" : "This job reported no loss"),
    html("p", {}, "transformers, TRL, Megatron and other common frameworks get a curve from what they already print. In your own code, import json and run this after each step, on rank 0."),
    html("div", { class: "copy" }, line, html("button", { type: "button", click }, "Copy")));
}

function podsCard(pods, count, past) {
  if (!pods?.length) return null;
  const notes = [count > pods.length && `${pods.length} of ${count}`, past && "as last seen"].filter(Boolean).join(", ");
  return card("pods", "Pods", html("span", { class: "aside" }, notes),
    table(["Rank", "Pod", "Node", "State", "Restarts"], pods.map((pod) => [
      pod.rank ?? "–",
      html("code", {}, pod.name),
      pod.node ?? "–",
      [pill(POD_TONES[pod.phase] ?? "pending", pod.phase), " ", [pod.reason, pod.exit_code && `exit code ${pod.exit_code}`].filter(Boolean).join(", ")],
      pod.restarts,
    ])));
}

function manifestCard(text) {
  return text && html("details", { class: "card manifest" }, html("summary", {}, "Manifest"), html("pre", {}, text));
}
