"""What the Training tab shows of one job: bounded JSON that outlives the job."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self

from airflow_trainer_provider._lifecycle.curve import TrainingProgress
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.pods import Pod, ranked
from airflow_trainer_provider._lifecycle.queueing import position_range
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import JobState, Phase, Reason
from airflow_trainer_provider._objects import Object, dig

FORMAT = 1
VIEW_XCOM = "training"
MANIFEST_XCOM = "training_manifest"

MAX_PODS = 32
MAX_STAGES = 100
MAX_FAULTS = 10
MAX_TEXT = 6000

_STOPPING_SECONDS = 60.0
_STAGES = ("queued", "starting", "running")
_SETBACKS = ("evictions", "restarts")
_COUNTS = (*_SETBACKS, "queued_seconds", "run_seconds", "accelerator_seconds", "lost_accelerator_seconds")
_STANDS_FOR = {"evicted": "queued", "restarted": "starting", "stalled": "running"}
_OF_THE_TRY = ("first_uid", "began", "faults", "earlier_jobs")  # In the status, and not of one job.


def clipped(text: str, limit: int = MAX_TEXT) -> str:
    """An error starts with its cause and ends with its last words, so the middle is what goes."""
    text = (
        text.replace("\0", "").encode(errors="replace").decode()
    )  # Postgres takes neither NUL nor surrogates.
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"


def status_of(state: JobState, history: JobHistory, position: int | None) -> Object:
    """Nothing in it changes with time alone: the page adds the time since `since` to the running clock."""
    return {
        "job": {"kind": state.kind, "namespace": state.namespace, "name": state.name},
        "phase": state.phase.value,
        "reason": state.reason and state.reason.value,
        "blocked": state.blocked,
        "message": clipped(state.message),
        "queue": state.queue,
        "position": position_range(position),
        "evictions": history.evictions,
        "restarts": history.restarts,
        "clock": history.clock and history.clock.value,
        "since": history.since,
        "queued_seconds": history.past_queued,
        "run_seconds": history.past_run,
        "accelerator_seconds": history.ledger.spent(history.past_run),
        "lost_accelerator_seconds": history.ledger.lost,
        **({"accelerators": history.ledger.accelerators} if history.ledger.accelerators else {}),
    }


def pods_of(state: JobState, snapshot: Snapshot) -> Object:
    """The part of the status that lists pods: all of a few, and of many those in trouble first."""
    pods = ranked(snapshot)
    culprit = state.failure and state.failure.pod
    shown = sorted(pods, key=lambda pod: (pod.name != culprit, _phase(pod) in ("Running", "Succeeded")))
    names = {pod.name for pod in shown[:MAX_PODS]}
    return {"pods": [_row(pod) for pod in pods if pod.name in names], "pod_count": len(pods)}


def _phase(pod: Pod) -> str:
    return "Lost" if pod.is_lost else "Stopping" if pod.is_stopping else pod.phase


def _row(pod: Pod) -> Object:
    states = [each.get("state") or {} for each in pod.init_containers + pod.containers]
    ended = [state["terminated"] for state in states if dig(state, "terminated", "exitCode")]
    details = [*ended, *(state["waiting"] for state in states if state.get("waiting")), pod.obj.get("status")]
    return {
        "name": pod.name,
        "rank": pod.rank,
        "node": dig(pod.obj, "spec", "nodeName"),
        "phase": _phase(pod),
        "reason": clipped(dig(details[0], "reason", default=""), 60) or None,
        "exit_code": ended[0]["exitCode"] if ended else None,
        "restarts": sum(each.get("restartCount") or 0 for each in pod.containers),
    }


@dataclass
class JobView:
    attempt: str
    status: Object = field(default_factory=dict)
    timeline: list[list[Any]] = field(default_factory=list)  # [stage, when it began]
    training: TrainingProgress = field(default_factory=TrainingProgress)

    def see(self, state: JobState, status: Object, now: float) -> None:
        is_another_job = "uid" in status and status["uid"] != self.status.get("uid")
        if "error" in self.status and (is_another_job or not state.terminal):
            self._begin_next_job()
        if state.reason is Reason.DELETED and "since" in self.status:
            status = self._without_job(status)
            state = replace(state, since=status["since"])
        evicted, restarted = (status[key] > self.status.get(key, status[key]) for key in _SETBACKS)
        if evicted or restarted or state.phase in (Phase.PENDING, Phase.QUEUED, Phase.STARTING):
            self.training.pause()
        if evicted:
            self._enter("evicted", state.queued_at, now)
        elif restarted:
            self._enter("restarted", None if state.phase is Phase.RUNNING else state.since, now)
        self._catch_up(state, now)
        self.status |= status
        if began := next((at for stage, at in self.timeline if stage == "running"), None):
            self.status.setdefault("began", began)
        if "uid" in status:
            self.status.setdefault("first_uid", status["uid"])

    def stall(self, since: float | None, now: float) -> None:
        """None once the job makes progress again."""
        stage, began = self.timeline[-1] if self.timeline else ("", 0.0)
        if since is not None and stage == "running":
            self._enter("stalled", max(since, began), now)
        elif since is None and stage == "stalled":
            self._enter("running", now, now)

    def restart(self, number: int, why: str, now: float) -> None:
        earlier = [fault for fault in self.status.get("faults", ()) if fault[0] != number]
        self.status["faults"] = [*earlier, [number, now, clipped(why)]][-MAX_FAULTS:]

    def miss(self, speakers: Collection[str]) -> None:
        """The ends of these logs could not be read, so the last numbers may not be the final ones."""
        if ("rank 0" if self.training.speaker is None else self.training.speaker) in speakers:
            self.status["is_cut_short"] = True

    def end(self, ending: Object, now: float) -> None:
        if not self.timeline or self.timeline[-1][0] not in (Phase.SUCCEEDED, Phase.FAILED):
            self._enter(ending["phase"], now, now)
        if self.status.get("ended_unseen"):
            ending = {key: value for key, value in ending.items() if key not in _COUNTS}
        self.status |= ending | {"clock": "stopped", "since": self.timeline[-1][1], "position": None}

    def _without_job(self, status: Object) -> Object:
        """A job that is deleted while nobody watches takes its history along. It lasted at least as long as shown."""
        shown, status = self.status, status | {"queue": self.status.get("queue")}
        if status["queued_seconds"] or status["run_seconds"]:
            return status
        at = max(self.timeline[-1][1], shown["since"], self.training.heard_at or 0)
        counts = {key: shown.get(key, 0) for key in _COUNTS}
        if shown["clock"] == "run":
            counts["run_seconds"] += at - shown["since"]
            counts["accelerator_seconds"] += (at - shown["since"]) * shown.get("accelerators", 0)
        return status | counts | {"since": at, "ended_unseen": True}

    def _begin_next_job(self) -> None:
        """A job that follows a success has clocks of its own, and the page adds the earlier ones to them."""
        last, self.status = self.status, {key: self.status[key] for key in _OF_THE_TRY if key in self.status}
        if not last["error"]:
            self.status["earlier_jobs"] = {
                clock: dig(last, "earlier_jobs", clock, default=0.0) + last[clock]
                for clock in ("queued_seconds", "run_seconds")
            }

    def _catch_up(self, state: JobState, now: float) -> None:
        """Add the present stage, and those that the job went through between two looks."""
        stage = "queued" if state.phase is Phase.PENDING else state.phase.value
        last, began = self.timeline[-1] if self.timeline else ("", 0.0)
        last = _STANDS_FOR.get(last, last)
        if stage == last:
            return
        # A restart is counted while the old pods still run, so that was no new run.
        after_restart = self.timeline[-2:] == [["restarted", began], ["running", began]]
        if stage == "starting" and after_restart and now - began < _STOPPING_SECONDS:
            self.timeline.pop()
            return
        starts = dict(zip(_STAGES, (state.queued_at, state.admitted_at, state.started_at), strict=True))
        first = _STAGES.index(last) + 1 if last in _STAGES else 0
        for skipped in _STAGES[first : _STAGES.index(stage) if stage in _STAGES else None]:
            if (at := starts[skipped]) is not None and at >= began:
                self._enter(skipped, at, now)
        at = starts.get(stage)
        if state.terminal and state.since is not None:  # Where the run clock stops, however late we look.
            at = max(state.since, self.timeline[-1][1] if self.timeline else 0.0)
        self._enter(stage, at if at is not None and at >= began else state.since, now)

    def _enter(self, stage: str, at: float | None, now: float) -> None:
        began = self.timeline[-1][1] if self.timeline else 0.0
        self.timeline.append([stage, max(began, now) if at is None or at < began else at])
        del self.timeline[:-MAX_STAGES]

    def to_dict(self) -> Object:
        return {
            "format": FORMAT,
            "attempt": self.attempt,
            "status": dict(self.status),
            "timeline": list(self.timeline),
            "training": self.training.to_dict(),
        }

    @classmethod
    def resume(cls, stored: Any, attempt: str) -> Self:
        """The stored view if it is this attempt's and can be read, and otherwise a new one."""
        try:
            if (stored["format"], stored["attempt"]) == (FORMAT, attempt):
                timeline = [[str(stage), float(at)] for stage, at in stored["timeline"]]
                return cls(
                    attempt, dict(stored["status"]), timeline, TrainingProgress.from_dict(stored["training"])
                )
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        return cls(attempt)
