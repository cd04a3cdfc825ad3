"""What the cluster forgets about a job, kept in one annotation on it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import ClassVar, Self

from airflow_trainer_provider._lifecycle.failure_cause import bereft, interrupted, remembered
from airflow_trainer_provider._lifecycle.ledger import Ledger
from airflow_trainer_provider._lifecycle.state import RECURRING, Cause, Interruption, JobState, Phase, Reason
from airflow_trainer_provider._objects import RECORD_ANNOTATION, Object, annotations_of
from airflow_trainer_provider._steps.faults import RESTART_CODE
from airflow_trainer_provider._stored import dump, load

FORMAT = 1
# A fault that is back within this many seconds never went away. The kubelet forgives a crash after as long.
RELAPSE_WINDOW = 600.0


class Clock(StrEnum):
    """The clock that is running, in the order that a job passes them."""

    QUEUE = "queue"
    STARTUP = "startup"
    RUN = "run"
    STOPPED = "stopped"


_CLOCKS = list(Clock)
_CLOCK_OF = {
    Phase.PENDING: Clock.QUEUE,
    Phase.QUEUED: Clock.QUEUE,
    Phase.STARTING: Clock.STARTUP,
    Phase.RUNNING: Clock.RUN,
    Phase.SUCCEEDED: Clock.STOPPED,
    Phase.FAILED: Clock.STOPPED,
}


@dataclass(frozen=True)
class Lull:
    """A recurring fault that is out of sight for now."""

    reason: Reason
    blocked_since: float
    began: float


@dataclass(frozen=True)
class JobHistory:
    # No limit would ever be reached by such a clock.
    __pydantic_config__: ClassVar = {"allow_inf_nan": False}

    verdict: JobState | None = None
    clock: Clock | None = None
    since: float = 0.0  # When that clock started.
    past_queued: float = 0.0  # Seconds, before `since`.
    past_run: float = 0.0
    evictions: int = 0
    inherited_evictions: int = 0  # Those of the jobs that this one replaces.
    false_starts: int = 0
    false_start_seconds: float = 0.0  # Lost to false starts since its pods were last ready.
    blocked_reason: Reason | None = None
    blocked_since: float | None = None
    lull: Lull | None = None
    interruption: Interruption | None = None
    setback: Cause | None = None  # Why a pod last failed.
    squeezed: tuple[int, ...] = ()  # The attempts in which a node ran low and evicted a pod.
    restarts: int = 0
    fruitless: int = 0  # The last so many of them brought no new step.
    generation: int = 0  # The newest generation of its pods that has been seen.
    condemned: int = -1  # The last one whose fault has been counted as a restart.
    renewed: tuple[
        int, ...
    ] = ()  # The generations that its JobSet restarted for a fault, and not for a drain.
    faults: tuple[str, ...] = ()  # Why this job was restarted, the last few times.
    avoided: tuple[str, ...] = ()  # The nodes that have failed it.
    moves: int = 0  # From one of its queues to the next.
    moved_at: float = 0.0
    # These change all the time, and are stored only now and then.
    ledger: Ledger = field(default_factory=Ledger)
    cursors: Mapping[str, str] = field(default_factory=dict)
    pace: Object = field(default_factory=dict)

    @classmethod
    def of(cls, job: Object) -> Self:
        """An absent or damaged history reads as a new one, which the job's own timestamps then fill."""
        with suppress(LookupError, RecursionError, TypeError, ValueError):
            data = json.loads(annotations_of(job)[RECORD_ANNOTATION])
            history = load(cls, data)
            if data["format"] == FORMAT and (not history.verdict or history.verdict.terminal):
                return history
        return cls()

    def dumps(self) -> str:
        plain, new = dump(replace(self, cursors=dict(self.cursors))), JobHistory()
        kept = {f.name: plain[f.name] for f in fields(self) if getattr(self, f.name) != getattr(new, f.name)}
        return json.dumps({"format": FORMAT} | kept, separators=(",", ":"), sort_keys=True)

    @property
    def drained(self) -> bool:
        """Whether the job failed only because a pod was evicted from under it, or turned away by its node."""
        if not (self.verdict and self.verdict.reason is Reason.POD_EVICTED):
            return False
        if self.verdict.unlucky:
            return True
        return any(each and each.evicted for each in (self.verdict.interruption, self.interruption))

    def differs_from(self, stored: "JobHistory") -> bool:
        """In more than what changes all the time."""
        return replace(self, ledger=stored.ledger, cursors=stored.cursors, pace=stored.pace) != stored

    def stepped(self, step: float, at: float) -> Self:
        """With the job's furthest step, which it may have reached before its run clock stopped."""
        run = self.run_seconds(at) - (0.0 if self.clock is Clock.RUN else max(0.0, self.since - at))
        return replace(self, ledger=self.ledger.stepped(step, run))

    def elapsed(self, now: float) -> float:
        return max(0.0, now - self.since)

    def queued_seconds(self, now: float) -> float:
        return self.past_queued + (self.elapsed(now) if self.clock is Clock.QUEUE else 0.0)

    def run_seconds(self, now: float) -> float:
        return self.past_run + (self.elapsed(now) if self.clock is Clock.RUN else 0.0)


def advance(history: JobHistory, state: JobState, now: float) -> JobHistory:
    """The history once `state` has been seen. It is equal to the old one unless there is news to store."""
    if history.verdict:
        return history
    history = _note_setback(history, state)
    renewals = sum(generation < state.generation for generation in history.renewed)
    state = replace(state, evictions=state.evictions + history.inherited_evictions - renewals)
    history = _keep_time(_note_blockage(history, state, now), state, now)
    if state.reason is Reason.UNKNOWN and not state.failure and not state.bad_input and history.setback:
        state = remembered(state, history.setback)

    interruption = history.interruption
    # A new pod makes up for it, unless another rank had left by then.
    if interruption and (state.launched_at or 0) >= interruption.at > (state.deserted_at or 0):
        interruption = None
    # An evicted pod is gone by the time that its job claims success, so only the history knows of it.
    if not interruption and state.phase in (Phase.STARTING, Phase.RUNNING):
        interruption = state.interruption
    generation = max(history.generation, state.generation)
    if state.phase is Phase.SUCCEEDED and history.condemned >= generation:  # We stopped them, seen or not.
        state = interrupted(state, interruption or Interruption("", now, evicted=True))
    if state.phase is Phase.SUCCEEDED and interruption and interruption.spoils(state.since):
        state = interrupted(state, interruption)
    # The other ranks crash for want of an evicted one, and may do so before it has stopped.
    cause = interruption or state.interruption
    if (
        state.reason is Reason.EXIT_CODE
        and not state.bad_input
        and cause
        and cause.evicted
        and cause.spoils(state.since)
    ):
        state = bereft(state, cause)

    evictions = max(history.evictions, state.evictions)
    ledger = history.ledger.cut(history.past_run) if evictions > history.evictions else history.ledger
    return replace(
        history,
        ledger=replace(ledger, accelerators=max(ledger.accelerators, state.accelerators)),
        verdict=replace(state, evictions=evictions, setback=None) if state.terminal else None,
        evictions=evictions,
        generation=generation,
        false_starts=state.false_starts if state.workload else history.false_starts,
        false_start_seconds=0.0 if state.ready else history.false_start_seconds,
        interruption=interruption,
        setback=None if state.terminal else history.setback,
    )


def _note_setback(history: JobHistory, state: JobState) -> JobHistory:
    """Controllers delete failed pods, at a restart or at their backoffLimit."""
    if not (cause := state.setback):
        return history
    if cause.reason is Reason.NODE_PRESSURE and cause.attempt not in history.squeezed:
        history = replace(history, squeezed=(*history.squeezed, cause.attempt))
    asks_for_restart = cause.failure and cause.failure.exit_code == RESTART_CODE
    drained = any(each and each.evicted for each in (state.interruption, history.interruption))
    if asks_for_restart and not drained and cause.attempt not in history.renewed:
        history = replace(history, renewed=(*history.renewed, cause.attempt))
    return replace(history, setback=cause)


def _note_blockage(history: JobHistory, state: JobState, now: float) -> JobHistory:
    reason = state.reason if state.blocked else None
    if reason == history.blocked_reason and (reason is None) == (history.blocked_since is None):
        return history
    lull = history.lull
    if history.blocked_reason and history.blocked_reason in RECURRING and history.blocked_since is not None:
        lull = Lull(history.blocked_reason, history.blocked_since, began=now)

    since: float | None
    if reason is None:
        since = None
    elif lull and lull.reason == reason and now - lull.began < RELAPSE_WINDOW:
        since, lull = lull.blocked_since, None
    elif history.clock is None and not state.admitted:
        since = min(state.since or now, now)  # What bars a job from its queue has mostly done so all along.
    else:
        since = now
    return replace(history, blocked_reason=reason, blocked_since=since, lull=lull)


def _keep_time(history: JobHistory, state: JobState, now: float) -> JobHistory:
    """Replay, from the objects' timestamps, each change of clock since the history was last written."""
    clock = _CLOCK_OF[state.phase]
    evicted = state.evictions > history.evictions
    if clock is history.clock and not evicted:
        return history

    target = _CLOCKS.index(clock)
    reached = _CLOCKS.index(history.clock) if history.clock else -1
    went_back = history.clock is not None and (evicted or target < reached)
    milestones = [
        (Clock.QUEUE, state.queued_at),
        (Clock.STARTUP, state.admitted_at),
        (Clock.RUN, state.started_at),
    ]
    # Queueing ends at admission, although start-up is timed from the newest pod.
    passed = milestones[: target + (clock is Clock.STARTUP)]
    if went_back:
        # A time from before the history's own belongs to the previous round.
        changes = [(each, at) for each, at in passed if at is not None and at > history.since]
        since = state.since if state.since is not None and state.since > history.since else now
    else:
        changes = [(each, at) for each, at in passed[reached + 1 :] if at is not None]
        since = state.since if state.since is not None else now
    changes.append((clock, since))

    if state.false_starts > history.false_starts and history.clock in (Clock.STARTUP, Clock.RUN):
        lost = history.elapsed(min(changes[0][1], now))
        history = replace(history, false_start_seconds=history.false_start_seconds + lost)
    for each, at in changes:
        at = max(history.since, min(at, now))
        history = replace(
            history,
            clock=each,
            since=at,
            past_queued=history.queued_seconds(at),
            past_run=history.run_seconds(at),
        )
    return history
