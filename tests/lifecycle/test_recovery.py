"""What is restarted, how often, and what that is said to cost."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_trainer_provider._cluster.conclusion import outcome_of
from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider._cluster.postmortem import Postmortem
from airflow_trainer_provider._cluster.wait_types import Assignment, Outcome
from airflow_trainer_provider._lifecycle.job_history import JobHistory, advance
from airflow_trainer_provider._lifecycle.ledger import Ledger
from airflow_trainer_provider._lifecycle.pace import Pulse, Stage
from airflow_trainer_provider._lifecycle.policy import GiveUp, Limits, Wait, judge
from airflow_trainer_provider._lifecycle.recovery import Refusal, Restart, remedy, supervise
from airflow_trainer_provider._lifecycle.state import Cause, JobState, Phase, PodFailure, Reason
from airflow_trainer_provider._steps.faults import Fault
from tests.lifecycle.objects import state_of, trainjob, unadmitted

RUNNING = JobState("TrainJob", "ml", "sft", Phase.RUNNING, since=0, started_at=0, accelerators=8)
LOST = replace(RUNNING, reason=Reason.NODE_LOST, lost_nodes=("b",))
QUEUED = JobState("TrainJob", "ml", "sft", Phase.QUEUED, Reason.WAITING_FOR_QUOTA, queue="a", since=0)
AT_STEP_40 = Pulse(100, 600, Stage.TRAINING, readable=True, step=40, furthest=40, furthest_at=100)
LIMITS = Limits(stall_timeout=60, max_restarts=3)


def look(state, at, history=None, limits=LIMITS, pulse=AT_STEP_40):
    return supervise(judge(state, history, limits, at), pulse, limits)


def crash(code=1, **more):
    failure = PodFailure("sft-node-0-1", "node", 1, code, "b")
    return replace(RUNNING, phase=Phase.FAILED, reason=Reason.EXIT_CODE, failure=failure, since=200, **more)


def test_a_stall_is_due_stall_timeout_after_the_last_progress():
    assert look(RUNNING, 130).decision == Wait(30)
    assert look(RUNNING, 160).reason == "Stalled"
    assert look(RUNNING, 9999, limits=Limits()).decision == Wait(None)


@pytest.mark.parametrize("reason", [Reason.STOPPING, Reason.CRASH_LOOP])
def test_a_job_that_is_quiet_for_a_known_reason_has_not_stalled(reason):
    assert isinstance(look(replace(RUNNING, reason=reason), 200).decision, Wait)


def test_a_lost_node_is_waited_for_briefly_unless_the_job_trains_on():
    first = look(LOST, 200)
    assert first.decision == Wait(20)
    assert remedy(look(LOST, 220, first.history), LIMITS, None, None).avoid == ("b",)
    assert isinstance(
        look(LOST, 220, first.history, pulse=replace(AT_STEP_40, furthest_at=215)).decision, Wait
    )
    assert look(LOST, 200, limits=Limits()).decision == Wait(300)


@pytest.mark.parametrize("cause", [*Fault, None])
def test_only_a_fault_outside_the_program_is_restarted(cause):
    cure = remedy(look(crash(), 200), LIMITS, cause, "b")
    nodes = {Fault.HARDWARE: ("b",), Fault.NETWORK: (), Fault.COLLECTIVE_TIMEOUT: ()}
    assert (cure and cure.avoid) == nodes.get(cause)
    assert remedy(look(crash(), 200), Limits(), cause, "b") is None
    assert remedy(look(crash(bad_input=True), 200), LIMITS, cause, "b") is None


def test_a_program_may_ask_for_a_restart_unless_another_rank_has_a_bug():
    assert isinstance(remedy(look(crash(75), 200), LIMITS, None, "b"), Restart)
    assert remedy(look(crash(75), 200), LIMITS, Fault.PROGRAM, "b") is None


def test_a_stall_that_turns_out_to_be_a_lost_node_is_one_restart():
    limits = replace(LIMITS, max_restarts=1)
    stalled = remedy(look(RUNNING, 160), limits, None, None).history
    lost = look(LOST, 220, look(LOST, 200, stalled).history)
    history = remedy(lost, limits, None, None).history
    assert (history.restarts, history.avoided) == (1, ("b",))

    again = remedy(look(replace(RUNNING, generation=1), 400, history), limits, None, None)
    assert isinstance(again, Refusal)
    assert "max_restarts (1)" in again.why


def test_pods_that_we_stopped_unseen_have_not_succeeded_and_their_successors_may():
    history = remedy(look(RUNNING, 160), LIMITS, None, None).history
    done = replace(RUNNING, phase=Phase.SUCCEEDED, since=161)
    assert remedy(look(done, 200, history), LIMITS, None, None).history.restarts == 1
    assert advance(history, done, 200).verdict.reason is Reason.POD_EVICTED
    restarted = advance(history, replace(RUNNING, generation=1), 170)
    assert advance(restarted, done, 200).verdict.phase is Phase.SUCCEEDED


@pytest.mark.parametrize(("cause", "restarts"), [(Fault.NETWORK, 2), (Fault.HARDWARE, 3)])
def test_restarts_that_bring_no_new_step_end_early(cause, restarts):
    limits, history = Limits(max_restarts=10), JobHistory(ledger=Ledger(step=40))
    while isinstance(cure := remedy(judge(crash(), history, limits, 200), limits, cause, "b"), Restart):
        history = replace(cure.history, verdict=None, condemned=-1)
    assert history.restarts == restarts


def test_a_restart_in_place_is_no_eviction_and_a_drain_still_is():
    asked = Cause(Reason.EXIT_CODE, "", crash(75).failure)
    history = advance(JobHistory(), replace(RUNNING, setback=asked, generation=1, evictions=1), 10)
    assert history.evictions == 0
    assert advance(history, replace(RUNNING, generation=2, evictions=2), 20).evictions == 1


def test_what_is_lost_runs_from_the_last_new_step_to_the_next_across_jobs():
    stalled = look(RUNNING, 160)
    stalled = stalled._replace(history=stalled.history.stepped(40, at=100))
    cure = remedy(stalled, LIMITS, None, None)
    assignment = Assignment(JobRef("TrainJob", "ml", "sft"), LIMITS)
    first = outcome_of(assignment, stalled._replace(history=cure.history), Postmortem(), cure)
    assert (first.accelerator_seconds, first.lost_accelerator_seconds) == (8 * 160, 8 * 60)

    second = replace(RUNNING, since=1000, started_at=1000)
    history = advance(Outcome.from_dict(first.to_dict()).inheritance(), second, 1000)
    history = history.stepped(35, at=1020).stepped(41, at=1030).stepped(90, at=1100)
    done = judge(replace(second, phase=Phase.SUCCEEDED, since=1100), history, LIMITS, 1100)
    last = outcome_of(assignment, done, Postmortem())
    assert (last.restarts, last.evictions) == (1, 0)
    assert (last.accelerator_seconds, last.lost_accelerator_seconds) == (8 * 260, 8 * 90)


@given(st.lists(st.tuples(st.integers(0, 100), st.none() | st.integers(0, 20))))
def test_no_more_is_lost_than_was_spent_and_nothing_without_a_cut(events):
    ledger, run = Ledger(accelerators=4), 0
    for seconds, step in events:
        run += seconds
        ledger = ledger.cut(run) if step is None else ledger.stepped(step, run)
    assert 0 <= ledger.lost_by(ledger.run_at_cut) <= ledger.lost_by(run) <= ledger.spent(run)
    assert any(step is None for _, step in events) or ledger.lost_by(ledger.run_at_cut) == 0


def test_each_of_several_queues_gets_the_queue_timeout():
    limits = Limits(queues=("a", "b"), queue_timeout=60)
    assert judge(QUEUED, None, limits, 59).decision == Wait(1)
    moving = judge(QUEUED, None, limits, 60)
    assert moving.decision.move_to == "b"

    moved, in_last = replace(moving.history, moves=1, moved_at=60), replace(QUEUED, queue="b")
    assert judge(in_last, moved, limits, 119).decision == Wait(1)
    assert isinstance(judge(in_last, moved, limits, 120).decision, GiveUp)


def test_what_kueue_said_of_the_last_queue_is_not_held_against_the_next():
    moved = unadmitted("LocalQueue absent doesn't exist")
    moved["status"]["conditions"][0]["observedGeneration"] = moved["metadata"]["generation"] = 1
    assert state_of(trainjob(suspend=True), moved).reason is Reason.QUEUE_NOT_FOUND
    moved["metadata"]["generation"] = 2
    assert state_of(trainjob(suspend=True), moved).reason is Reason.WAITING_FOR_QUOTA


def test_a_job_is_not_moved_out_of_a_queue_that_a_person_chose_or_while_on_hold():
    for state in (replace(QUEUED, queue="theirs"), replace(QUEUED, held=True)):
        assert judge(state, None, Limits(queues=("a", "b")), 9999).decision == Wait(None)
