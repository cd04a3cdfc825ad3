"""Whether to keep waiting for a job, and for how long."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from airflow_trainer_provider._lifecycle.assess import assess, assess_without_sidecars
from airflow_trainer_provider._lifecycle.job_history import Clock, JobHistory, advance
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import (
    HOPELESS,
    PASSING,
    SIDECARS,
    WRONG_QUEUE,
    JobState,
    Phase,
    Reason,
)
from airflow_trainer_provider._stored import later

Until = Literal["admitted", "finished"]

DEFAULT_GRACE = 900.0
GRACES = dict.fromkeys(WRONG_QUEUE, 120.0) | {
    Reason.POD_SECURITY: 0.0,
    Reason.SIDECAR: 30.0,
    Reason.NODE_LOST: 300.0,
}
QUEUE_PATIENCE = 600.0  # In each of several queues but the last, unless there is a queue_timeout.
QUEUE_VERDICT_SECONDS = 5.0  # For Kueue to say what the next queue makes of a job.
LEAST_PASSING_GRACE = 30.0
# Kueue may requeue a job for ever, each time before startup_timeout is up. Such tries share this many of it.
FALSE_START_ALLOWANCE = 2
# Once may be a neighbour's doing. A job that fills its own node does so again wherever it goes.
SQUEEZE_ALLOWANCE = 1


@dataclass(frozen=True)
class Limits:
    """In seconds. None is no limit, except that `blocked_grace` then depends on the reason."""

    queue_timeout: float | None = None
    startup_timeout: float | None = 1800.0
    run_timeout: float | None = None
    deadline: float | None = None  # When the task's execution_timeout ends, by the cluster's clock.
    max_evictions: int | None = None
    blocked_grace: float | None = None
    stall_timeout: float | Literal["auto"] | None = later(None)  # With None a stall is only warned of.
    fail_on_nan: bool = later(False)
    max_restarts: int = later(0)
    queues: tuple[str, ...] = later(())  # To try in turn, if there are several.


@dataclass(frozen=True)
class Wait:
    seconds: float | None  # Until the nearest limit, should nothing change.
    move_to: str | None = None  # The queue in which it is to wait from now on.


@dataclass(frozen=True)
class Finish:
    """The history holds the verdict."""


@dataclass(frozen=True)
class GiveUp:
    reason: str
    message: str
    retryable: bool


class Judgement(NamedTuple):
    state: JobState
    history: JobHistory
    decision: Wait | Finish | GiveUp
    at: float  # By the cluster's clock.

    @property
    def reason(self) -> str | None:
        return self.decision.reason if isinstance(self.decision, GiveUp) else self.state.reason


class Bound(NamedTuple):
    at: float
    outcome: GiveUp | Wait


def judge(
    seen: Snapshot | JobState,
    history: JobHistory | None,
    limits: Limits,
    now: float,
    until: Until = "finished",
    busy_at: float = 0.0,
) -> Judgement:
    """One look at a job, or at the state of one that is gone. A `history` of None makes it the first look.

    At `busy_at` the job was still at work, whatever the clock of its node says.
    """
    snapshot, state = (seen, assess(seen)) if isinstance(seen, Snapshot) else (None, seen)
    history = history or (JobHistory.of(snapshot.job) if snapshot else JobHistory())
    if state.overdue_since:
        state = replace(state, overdue_since=max(state.overdue_since, busy_at))
    history = advance(history, state, now)
    state = history.verdict or replace(state, evictions=history.evictions)
    if until == "admitted" and state.admitted:
        return Judgement(state, history, Finish(), now)
    decision = decide(state, history, limits, now)
    gives_up_on_sidecars = isinstance(decision, GiveUp) and state.reason in SIDECARS
    if gives_up_on_sidecars and snapshot and (ended := assess_without_sidecars(snapshot)):
        history = advance(history, ended, now)
        return Judgement(history.verdict or ended, history, Finish(), now)
    return Judgement(state, history, decision, now)


def decide(state: JobState, history: JobHistory, limits: Limits, now: float) -> Wait | Finish | GiveUp:
    """`history` must have been advanced with `state`."""
    if history.verdict or state.terminal:
        return Finish()
    nearest = min(_bounds(state, history, limits, now), key=lambda bound: bound.at, default=None)
    if nearest is None:
        return Wait(None)
    return nearest.outcome if nearest.at <= now else Wait(nearest.at - now)


def _bounds(state: JobState, history: JobHistory, limits: Limits, now: float) -> Iterator[Bound]:
    retryable = state.reason not in HOPELESS

    def bound(at: float, reason: str, what: str, fix: str) -> Bound:
        # Where the state knows a cause, its advice is better than ours.
        doing = state.message.removeprefix(f"{state.title} ")
        knows_cause = state.reason is not None and state.overdue_since is None
        message = f"{state.title} {what}. " + (f"It {doing}\n{fix}" if knows_cause else f"{fix}\nIt {doing}")
        return Bound(at, GiveUp(reason, message, retryable))

    if move := _move(state, history, limits):
        yield move
    waits_its_turn = move and state.reason in WRONG_QUEUE

    if (
        state.reason
        and state.blocked
        and not (state.held or waits_its_turn)
        and history.blocked_since is not None
    ):
        grace = limits.blocked_grace
        if grace is None:
            grace = GRACES.get(state.reason, DEFAULT_GRACE)
        if state.reason in PASSING:
            grace = max(grace, LEAST_PASSING_GRACE)
        message = state.message + (f"\nGave up after {duration(grace)} in this state." if grace else "")
        since = max(history.blocked_since, history.moved_at and history.moved_at + QUEUE_VERDICT_SECONDS)
        yield Bound(since + grace, GiveUp(str(state.reason), message, retryable))

    if len(history.squeezed) > SQUEEZE_ALLOWANCE and history.setback:
        message = f"{state.title} seems to fill every node that it runs on: {history.setback.text}"
        yield Bound(now, GiveUp(Reason.NODE_PRESSURE, message, retryable=True))

    if limits.deadline is not None:
        what = "did not finish within the task's execution_timeout"
        yield bound(limits.deadline, "ExecutionTimeout", what, "Raise it if the job needs longer.")

    if limits.max_evictions is not None and history.evictions > limits.max_evictions and not state.held:
        what = f"has had more evictions ({history.evictions}) than max_evictions ({limits.max_evictions})"
        yield bound(now, "TooManyEvictions", what, "Raise max_evictions, or use a higher priority_class.")

    if history.clock is Clock.QUEUE and not move and (limit := limits.queue_timeout) is not None:
        what = f"was not admitted within queue_timeout ({duration(limit)})"
        since = max(history.since, history.moved_at)
        yield bound(since + limit, "QueueTimeout", what, "Raise queue_timeout to wait longer.")

    if history.clock is Clock.RUN and (limit := limits.run_timeout) is not None:
        what = f"did not finish within run_timeout ({duration(limit)})"
        fix = "Raise run_timeout, or check its log for a hang."
        yield bound(history.since + limit - history.past_run, "RunTimeout", what, fix)

    if (limit := limits.startup_timeout) is None or state.held:
        return
    if history.clock is Clock.STARTUP or (state.phase is Phase.PENDING and state.reason is None):
        what = f"did not start within startup_timeout ({duration(limit)})"
        fix = "Check its events, or raise startup_timeout if its image is slow to pull."
        yield bound(history.since + limit, "StartupTimeout", what, fix)
    if history.false_start_seconds and history.false_start_seconds >= FALSE_START_ALLOWANCE * limit:
        what = (
            f"has held quota for {duration(history.false_start_seconds)} without its pods becoming ready, "
            "over several admissions"
        )
        fix = "Check its image and initializers, or have Kueue's waitForPodsReady timeout raised."
        yield bound(now, "StartupTimeout", what, fix)
    limit = max(limit, DEFAULT_GRACE)  # A short startup_timeout is no reason to hurry a controller.
    if state.overdue_since is not None and state.phase is Phase.QUEUED:
        what = f"was evicted, and Kueue is {duration(limit)} late in putting it back in its queue"
        yield bound(state.overdue_since + limit, "NotRequeued", what, "Check Kueue's log, and run it again.")
    elif state.overdue_since is not None and state.reason is Reason.STOPPING:
        what = f"has a pod that is {duration(limit)} past its grace period"
        yield bound(state.overdue_since + limit, Reason.STOPPING, what, "Look at its node.")
    elif state.overdue_since is not None:
        what = f"has had no verdict from its controller for {duration(limit)} since its work ended"
        yield bound(state.overdue_since + limit, "NoVerdict", what, "Check that the controller is running.")


def _move(state: JobState, history: JobHistory, limits: Limits) -> Bound | None:
    """When a job that has a list of queues goes on to the next."""
    ahead = limits.queues[history.moves + 1 :]
    if not ahead or state.phase is not Phase.QUEUED or state.held or state.queue not in limits.queues:
        return None
    patience = QUEUE_PATIENCE if limits.queue_timeout is None else limits.queue_timeout
    if state.reason in WRONG_QUEUE:
        patience = min(patience, QUEUE_VERDICT_SECONDS)
    return Bound(max(history.since, history.moved_at) + patience, Wait(0.0, move_to=ahead[0]))


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{round(seconds / 3600, 1):g} hours"
    if seconds >= 120:
        return f"{round(seconds / 60, 1):g} minutes"
    return "1 second" if seconds == 1 else f"{round(seconds, 1):g} seconds"
