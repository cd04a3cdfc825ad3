"""What the Training tab shows of one job: bounded JSON that outlives the job."""

from dataclasses import dataclass, field
from typing import Any, Self

from airflow_trainer_provider._lifecycle.curve import TrainingProgress
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.pods import Pod, ranked
from airflow_trainer_provider._lifecycle.queueing import position_range
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import JobState, Phase
from airflow_trainer_provider._objects import Object, dig

FORMAT = 1
VIEW_XCOM = "training"
MANIFEST_XCOM = "training_manifest"

MAX_PODS = 32
MAX_STAGES = 100
MAX_TEXT = 6000

_STAGES = ("queued", "starting", "running")
_SETBACKS = ("evictions", "restarts")
_STANDS_FOR = {"evicted": "queued", "restarted": "starting"}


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
        if "error" in self.status and not state.terminal:  # The task has gone on to its next job.
            self.status = {}
        evicted, restarted = (status[key] > self.status.get(key, status[key]) for key in _SETBACKS)
        if evicted or restarted or state.phase in (Phase.PENDING, Phase.QUEUED, Phase.STARTING):
            self.training.pause()
        if evicted:
            self._enter("evicted", state.queued_at, now)
        elif restarted:
            self._enter("restarted", None if state.phase is Phase.RUNNING else state.since, now)
        self._catch_up(state, now)
        self.status |= status

    def end(self, ending: Object, now: float) -> None:
        if not self.timeline or self.timeline[-1][0] not in (Phase.SUCCEEDED, Phase.FAILED):
            self._enter(ending["phase"], now, now)
        self.status |= ending | {"clock": "stopped", "position": None}

    def _catch_up(self, state: JobState, now: float) -> None:
        """Add the present stage, and those that the job went through between two looks."""
        stage = "queued" if state.phase is Phase.PENDING else state.phase.value
        last, began = self.timeline[-1] if self.timeline else ("", 0.0)
        last = _STANDS_FOR.get(last, last)
        if stage == last:
            return
        starts = dict(zip(_STAGES, (state.queued_at, state.admitted_at, state.started_at), strict=True))
        first = _STAGES.index(last) + 1 if last in _STAGES else 0
        for skipped in _STAGES[first : _STAGES.index(stage) if stage in _STAGES else None]:
            if (at := starts[skipped]) is not None and at >= began:
                self._enter(skipped, at, now)
        at = starts.get(stage)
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
