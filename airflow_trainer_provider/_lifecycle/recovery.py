"""Which faults a running job is stopped for, and whether it is then started again."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.pace import Pulse
from airflow_trainer_provider._lifecycle.policy import Bound, GiveUp, Judgement, Limits, Wait, duration
from airflow_trainer_provider._lifecycle.state import JobState, Phase, Reason
from airflow_trainer_provider._steps.faults import PASSING, RESTART_CODE, Fault

# Kubernetes has already waited nearly a minute for a node by the time that it calls it lost.
LOST_NODE_GRACE = 20.0
# One restart may end before the job is back where it was, by bad luck. Another node is worth one more.
FRUITLESS_RESTARTS = 2


@dataclass(frozen=True)
class Restart:
    """With nodes to avoid it needs a new job. Otherwise new pods will do."""

    history: JobHistory
    avoid: tuple[str, ...] = ()


@dataclass(frozen=True)
class Refusal:
    """A restart might have cured the fault, and there will be none."""

    why: str
    history: JobHistory


def supervise(judgement: Judgement, pulse: Pulse, limits: Limits) -> Judgement:
    """Add what the job's log shows to a judgement that its objects gave."""
    state, history, decision, now = judgement
    if not isinstance(decision, Wait) or decision.move_to:
        return judgement
    nearest = min(_bounds(state, history, pulse, limits, now), key=lambda bound: bound.at, default=None)
    if nearest is None or (decision.seconds is not None and decision.seconds < nearest.at - now):
        return judgement
    return judgement._replace(
        decision=nearest.outcome if nearest.at <= now else replace(decision, seconds=nearest.at - now)
    )


def crashed(judgement: Judgement) -> Judgement | None:
    """The verdict to come, if a pod has crashed. Its job may take minutes to fail, or restart and never say so."""
    state, history, _, now = judgement
    crash = history.setback
    if (
        not crash
        or crash.reason is not Reason.EXIT_CODE
        or crash.bad_input
        or crash.attempt <= history.condemned
    ):
        return None
    failed = replace(state, reason=crash.reason, failure=crash.failure, generation=crash.attempt)
    verdict = GiveUp(crash.reason, f"{state.title} failed: {crash.text}", retryable=True)
    return Judgement(failed, history, verdict, now)


def stalls_at(state: JobState, pulse: Pulse, timeout: float | Literal["auto"]) -> float | None:
    at_work = state.phase is Phase.RUNNING and state.reason is None and state.overdue_since is None
    return pulse.stalls_at(timeout) if at_work else None


def divergence(state: JobState, pulse: Pulse) -> GiveUp:
    fix = "Lower the learning rate, or look for bad rows near that step."
    return GiveUp(Reason.DIVERGED, f"{state.title} diverged. {pulse.diverged} {fix}", retryable=False)


def _bounds(
    state: JobState, history: JobHistory, pulse: Pulse, limits: Limits, now: float
) -> Iterator[Bound]:
    if limits.fail_on_nan and pulse.diverged:
        yield Bound(now, divergence(state, pulse))

    if limits.stall_timeout and (at := stalls_at(state, pulse, limits.stall_timeout)) is not None:
        limit = "auto" if limits.stall_timeout == "auto" else duration(limits.stall_timeout)
        fix = f"Look for the rank that hangs, or raise stall_timeout ({limit}) if such a pause is normal."
        message = f"{state.title} has stalled. {pulse.describe(now)} {fix}"
        yield Bound(at, GiveUp(Reason.STALLED, message, retryable=True))

    may_hurry = limits.max_restarts and limits.blocked_grace is None
    if state.reason is Reason.NODE_LOST and may_hurry and history.blocked_since is not None:
        # A node that has only lost touch with the API server trains on, and the other ranks show it.
        since = max(history.blocked_since, pulse.furthest_at or 0)
        patience = max(LOST_NODE_GRACE, pulse.allowance if since > history.blocked_since else 0)
        nodes = ", ".join(state.lost_nodes)
        message = f"{state.title} has lost node {nodes}. Bring it back, or take it out of the cluster."
        yield Bound(since + patience, GiveUp(Reason.NODE_LOST, message, retryable=True))


def remedy(
    judgement: Judgement, limits: Limits, cause: Fault | None, node: str | None
) -> Restart | Refusal | None:
    """For a judgement that ends the wait badly. None where no restart would help, or none was asked for."""
    (state, history, _, now), reason = judgement, judgement.reason
    # A fault often shows twice, as when a lost node first stalls the other ranks.
    counted = history.condemned >= state.generation

    avoid: tuple[str, ...] = ()
    if not limits.max_restarts or state.bad_input:
        return None
    if reason == Reason.NODE_LOST:
        avoid = state.lost_nodes
    elif reason == Reason.EXIT_CODE and cause is Fault.HARDWARE:
        avoid = (node,) if node else ()
    elif reason == Reason.EXIT_CODE:
        asked = state.failure and state.failure.exit_code == RESTART_CODE
        if not (cause in PASSING or (asked and cause is None)):
            return None
    elif not (reason == Reason.STALLED or (reason == Reason.POD_EVICTED and counted)):
        return None

    history = replace(history, avoided=tuple(sorted({*history.avoided, *avoid})))
    if counted:
        return Restart(history, avoid)
    if history.restarts >= limits.max_restarts:
        return Refusal(f"It has used all of max_restarts ({limits.max_restarts}).", history)
    stuck = history.restarts and history.ledger.run_at_cut is not None
    fruitless = history.fruitless + 1 if stuck else 0
    if fruitless >= FRUITLESS_RESTARTS + bool(avoid):
        return Refusal(f"Its last {fruitless} restarts made no progress, so there will be no more.", history)
    history = replace(
        history,
        restarts=history.restarts + 1,
        fruitless=fruitless,
        condemned=state.generation,
        ledger=history.ledger.cut(history.run_seconds(now)),
    )
    return Restart(history, avoid)
