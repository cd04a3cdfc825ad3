"""However a task ends, its job stops. Numbers are those of reports in apache/airflow."""

import pytest

from airflow_trainer_provider._manifests.options import parse_options
from airflow_trainer_provider._manifests.trainjob import build_trainjob, wanted_runtime
from tests.support.quota import allow_jobs
from tests.support.sandbox import wait_until

pytestmark = pytest.mark.cluster


def test_marking_a_task_stops_its_job(world):
    """62398: a killed task left its pod."""
    runs = world.start("deferred", "worker", "deferred", "worker")
    for run, state in zip(runs, ["failed", "failed", "success", "success"], strict=True):
        run.mark(state)
    for run in runs:
        world.has_no_job(run)


def test_clearing_a_task_stops_its_job_and_runs_a_new_one(world):
    runs = world.start("deferred", "worker")
    for run in runs:
        run.clear()
    for run in runs:
        assert "-2-node-" in world.gates.started(run.id, 2)
        assert len(world.jobs(run)) == 1
        world.gates.open(run.id)
    for run in runs:
        assert run.ends() == "success"
        assert len(world.gates.starts(run.id)) == 2


def test_timeouts_stop_the_job(world):
    """67227: a timeout was ignored while deferred."""
    runs = [
        world.airflow.trigger(f"{mode}_{clock}_timeout")
        for mode in ("deferred", "worker")
        for clock in ("execution", "dagrun")
    ]
    for run in runs:
        assert run.ends() == "failed"
        assert "Created TrainJob" in run.log()
        world.has_no_job(run)
    runs[0].logs("did not finish within the task's execution_timeout")


def test_a_retry_starts_a_new_job_beside_the_failed_one(world):
    """57416: a retry met its finished job. 35395: the names collided."""
    (run,) = world.start("deferred")
    first_pod = world.gates.started(run.id)
    world.gates.open(first_pod, exit_code=7)
    world.gates.started(run.id, 2)
    world.gates.open(run.id)

    assert run.ends() == "success"
    assert first_pod in next(line for line in run.log().splitlines() if line.startswith("JobFailedError"))
    kept = wait_until(lambda: len(jobs := world.jobs(run)) == 1 and jobs[0], "only the failed job to be left")
    assert first_pod.startswith(kept["metadata"]["name"])


def test_what_cannot_work_spends_no_retries(world):
    blocked, invalid = world.airflow.trigger("impatient", queue="nope"), world.airflow.trigger("invalid")
    errors = (blocked, "FinalJobFailedError", '"nope"'), (invalid, "AirflowFailException", "at most")
    for run, error, cause in errors:
        assert run.ends() == "failed"
        assert run.task()["try_number"] == 1
        assert cause in next(line for line in run.log().splitlines() if line.startswith(error))
        assert world.jobs(run) == []


def test_cleanup_always_removes_a_failed_job_too(world):
    (run,) = world.start("tidy")
    world.gates.open(run.id, exit_code=1)
    assert run.ends() == "failed"
    world.has_no_job(run)


def test_a_marked_task_stops_its_job_before_airflow_kills_it(world):
    """That is 5 seconds after SIGTERM, and here loading credentials takes longer."""
    (run,) = world.start("slow_login")
    run.mark("failed")
    run.logs("Task killed!")
    assert world.jobs(run) == []


def test_after_a_worker_has_died_a_clear_runs_the_edited_dag_and_a_retry_does_not(world):
    cleared, retried = world.start("edited", "edited")
    for run in (cleared, retried):
        run.lose_worker()
    (world.airflow.home / "edition").write_text("second")
    cleared.clear()
    for run in (cleared, retried):
        run.miss_heartbeats()

    retried.logs("Adopted TrainJob")
    wait_until(lambda: "Adopted" in (log := cleared.log()) or "edition second" in log, "the next try")
    assert "Adopted" not in cleared.log()
    world.gates.open(cleared.id)
    assert cleared.ends() == "success"
    world.finishes_once(retried)


def test_a_task_waits_off_the_worker_for_room_in_a_count_quota(world, namespace):
    allow_jobs(namespace, 1)
    options = parse_options({"name": "holder", "image": "shell", "command": ["true"]})
    namespace.apply(build_trainjob(options, [], namespace.apply(wanted_runtime(options, []))))
    run = world.airflow.trigger("rationed", namespace=namespace.name)
    run.reaches("up_for_reschedule")
    assert "Waiting for room in the namespace's quota" in run.log()

    namespace.delete("TrainJob", "holder")
    assert run.ends() == "success", run.log()
    assert run.task()["try_number"] == 1
