"""From a wait's last judgement to its outcome."""

from dataclasses import replace

from airflow_trainer_provider._cluster.api import Api
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._cluster.postmortem import Postmortem, examine
from airflow_trainer_provider._cluster.wait_types import Assignment, Outcome, Sequel
from airflow_trainer_provider._lifecycle.policy import GiveUp, Judgement
from airflow_trainer_provider._lifecycle.recovery import Refusal, Restart
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import Phase

_MOST_REPLACEMENTS = 20


async def conclude(
    api: Api,
    assignment: Assignment,
    judgement: Judgement,
    mask: Mask | None = None,
    snapshot: Snapshot | None = None,
) -> Outcome:
    """For whoever only looks, and so restarts nothing."""
    return outcome_of(assignment, judgement, await look_into(api, assignment, judgement, mask, snapshot))


async def look_into(
    api: Api, assignment: Assignment, judgement: Judgement, mask: Mask | None, snapshot: Snapshot | None
) -> Postmortem:
    if not error_of(assignment, judgement):
        return Postmortem()
    # A crash that the job got over is not why it ends now.
    return await examine(
        api, assignment.job.namespace, replace(judgement.state, setback=None), snapshot, mask
    )


def error_of(assignment: Assignment, judgement: Judgement) -> str | None:
    state, decision = judgement.state, judgement.decision
    if isinstance(decision, GiveUp):
        return decision.message
    failed = state.phase is Phase.FAILED and (assignment.until == "finished" or not state.admitted)
    return state.message if failed else None


def outcome_of(
    assignment: Assignment, judgement: Judgement, found: Postmortem, remedy: Restart | Refusal | None = None
) -> Outcome:
    state, history, decision, now = judgement
    reason, error = judgement.reason, error_of(assignment, judgement)
    notes = [remedy.why] if isinstance(remedy, Refusal) else []

    allowed = assignment.limits.max_evictions
    may_replace = history.evictions < (_MOST_REPLACEMENTS if allowed is None else allowed)
    replaceable = isinstance(remedy, Restart) or (history.drained and may_replace)
    if history.drained and history.evictions and not replaceable:
        notes += [
            f"It has been started again {history.evictions} times, which is all that max_evictions allows."
        ]

    ledger, run = history.ledger, history.run_seconds(now)
    fails_for_good = error and not replaceable
    ledger = ledger.cut(run) if replaceable else ledger
    sequel = Sequel(
        isinstance(remedy, Restart),
        history.avoided,
        ledger.step,
        history.fruitless,
        history.faults,
        history.pace,
    )
    return Outcome(
        job=assignment.job,
        phase=str(state.phase),
        reason=reason and str(reason),
        queued_seconds=history.queued_seconds(now),
        run_seconds=run,
        evictions=history.evictions,
        outputs=dict(state.outputs or {}),
        error=error and found.explain("\n".join([error, *notes])),
        retryable=decision.retryable if isinstance(decision, GiveUp) else not state.bad_input,
        deadline=assignment.limits.deadline,
        replaceable=replaceable,
        restarts=history.restarts,
        accelerator_seconds=ledger.spent(run),
        lost_accelerator_seconds=ledger.lost_by(run if fails_for_good else ledger.run_at_cut),
        queue=state.queue,
        cause=found.cause and str(found.cause),
        node=found.node,
        rank=found.rank,
        exit_code=found.exit_code,
        sequel=sequel if replaceable else Sequel(avoided=history.avoided),
    )
