"""Lost nodes and stopping pods, with the conditions that Kubernetes 1.34 writes."""

import pytest

from airflow_trainer_provider._lifecycle.assess import assess
from airflow_trainer_provider._lifecycle.job_history import Clock
from airflow_trainer_provider._lifecycle.pods import Roster, is_lost, ranked
from airflow_trainer_provider._lifecycle.policy import GiveUp, Wait
from airflow_trainer_provider._lifecycle.snapshot import gather
from tests.lifecycle.objects import (
    T0,
    admitted,
    child_job,
    cond,
    deleting,
    exited,
    jobset,
    make,
    pod,
    running,
    state_of,
    trainjob,
)
from tests.lifecycle.recordings import moments_of
from tests.lifecycle.waiter import Waiter

JOB = trainjob(nodes=2), jobset(), child_job(size=2), admitted(at=5)
READY = cond("Ready", 10), cond("ContainersReady", 10)
SILENT = cond("Ready", 100, "False"), cond("ContainersReady", 10)
UNREADY = tuple(cond(name, 100, "False", "ContainersNotReady") for name in ("Ready", "ContainersReady"))
TAINTED = cond("DisruptionTarget", 400, reason="DeletionByTaintManager")


def rank(number, *conditions, container=running(10), gpus="8", **more):  # noqa: B008
    spec = {"nodeName": f"gpu-{number}", "containers": [{"resources": {"limits": {"nvidia.com/gpu": gpus}}}]}
    return pod(number, container, *(conditions or READY), spec=spec, **{"at": 6} | more)


@pytest.mark.parametrize(
    ("seen", "lost"),
    [
        (rank(1, *SILENT), True),
        (rank(1, *SILENT, TAINTED, meta=deleting(400)), True),
        (rank(1, *UNREADY, TAINTED, container=None, meta=deleting(400)), True),
        (rank(1), False),
        (rank(1, *UNREADY), False),
        (rank(1, cond("Ready", 10, "False", "ReadinessGatesNotReady"), READY[1]), False),
        (rank(1, *READY, TAINTED, meta=deleting(400)), False),
        (rank(1, *UNREADY, TAINTED, meta=deleting(400)), False),
        (rank(1, *SILENT, phase="Failed"), False),
    ],
    ids=["silent", "evicted", "never ran", "well", "probe", "gate", "saving", "saving unready", "collected"],
)
def test_only_a_node_that_does_not_answer_is_lost(seen, lost):
    state = state_of(*JOB, rank(0), seen)
    assert (is_lost(seen), state.reason == "NodeLost", state.lost_nodes) == (lost, lost, ("gpu-1",) * lost)


def test_a_node_stays_lost_and_the_run_clock_runs_on_while_the_other_ranks_go():
    waiter, stuck = Waiter(), rank(1, *SILENT, meta=deleting(130))
    waiter.sees(20, *JOB, rank(0), rank(1))
    for at, *pods in [
        (100, rank(0), rank(1, *SILENT)),
        (120, rank(0, *UNREADY, container=exited(1, 120, since=10)), rank(1, *SILENT)),
        (130, rank(0, meta=deleting(130)), stuck),
        (200, stuck),
    ]:
        assert isinstance(waiter.sees(at, *JOB, *pods), Wait)
        history = waiter.history
        assert (history.blocked_reason, history.blocked_since) == ("NodeLost", T0 + 100)
        assert (history.clock, history.since) == (Clock.RUN, T0 + 10)

    decision = waiter.sees(1000, *JOB, stuck)
    assert (type(decision), decision.reason) == (GiveUp, "NodeLost")
    assert "has lost node gpu-1 with pod sft-node-0-1 (rank 1)" in decision.message


def test_a_node_that_comes_back_is_forgotten():
    waiter = Waiter()
    waiter.sees(100, *JOB, rank(0), rank(1, *SILENT))
    assert waiter.sees(130, *JOB, rank(0), rank(1)) == Wait(None)
    assert (waiter.history.blocked_reason, waiter.history.since) == (None, T0 + 10)


@pytest.mark.parametrize(("conditions", "reason"), [(SILENT, "NodeLost"), (READY, "Stopping")])
def test_a_pod_of_an_earlier_round_holds_up_the_start(conditions, reason):
    old = rank(1, *conditions, meta=deleting(130))
    restarted = state_of(JOB[0], jobset(restarts=1), JOB[3], old)
    readmitted = state_of(*JOB[:3], admitted(at=140), old)
    assert (restarted.phase, restarted.reason, restarted.generation) == ("starting", reason, 1)
    assert (readmitted.phase, readmitted.reason) == ("starting", reason)


def test_a_slow_save_is_no_start_up_and_no_lost_node():
    waiter, saving = Waiter(startup_timeout=60), rank(1, meta=deleting(100, grace=3000))
    waiter.sees(20, *JOB, rank(0), rank(1))
    state = state_of(*JOB, rank(0), saving)

    assert (state.phase, state.reason, state.blocked) == ("running", "Stopping", False)
    assert "waits for pod sft-node-0-1 (rank 1) to stop on node gpu-1" in state.message
    assert all(isinstance(waiter.sees(at, *JOB, rank(0), saving), Wait) for at in (100, 3100))
    assert (waiter.history.clock, waiter.history.since) == (Clock.RUN, T0 + 10)
    assert isinstance(waiter.sees(4000, *JOB, rank(0), saving), GiveUp)


def test_a_job_runs_on_where_another_pod_has_taken_the_lost_ones_place():
    state = state_of(*JOB, rank(0), rank(1, *SILENT, meta=deleting(400)), rank(1, name="new", at=401))
    assert (state.phase, state.reason, state.lost_nodes) == ("running", None, ("gpu-1",))
    assert state.accelerators == 16


@pytest.mark.parametrize(("silent", "reason"), [("worker", None), ("head", "NodeLost")])
def test_ray_can_do_without_a_worker_and_not_without_its_head(silent, reason):
    job = make("RayJob", jobDeploymentStatus="Running", jobStatus="RUNNING", rayClusterName="ray")
    pods = [
        rank(
            n,
            *(SILENT if role == silent else READY),
            labels={"ray.io/cluster": "ray", "ray.io/node-type": role},
        )
        for n, role in enumerate(("head", "worker"))
    ]
    assert state_of(job, *pods).reason == reason


def test_a_roster_keeps_only_the_pods_that_did_not_change():
    roster, first = Roster(), rank(0)
    before = ranked(gather(JOB[0], [*JOB[1:], first, rank(1)], roster=roster))
    snapshot = gather(JOB[0], [*JOB[1:], first, rank(1, *SILENT)], roster=roster)

    assert [new is old for new, old in zip(ranked(snapshot), before, strict=True)] == [True, False]
    assert assess(snapshot).reason == "NodeLost"


@pytest.mark.parametrize("name", ["drained-then-restarted", "initializers", "preempted-then-readmitted"])
def test_a_roster_changes_no_state_of_a_recorded_job(name):
    roster = Roster()
    for _, objects in moments_of(name):
        everything = list(objects.values())
        for job in (obj for obj in everything if obj["kind"] == "TrainJob"):
            assert assess(gather(job, everything, roster=roster)) == assess(gather(job, everything))
