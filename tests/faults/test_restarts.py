"""`max_restarts`, `fail_on_nan`, a list of queues and an error's fields, as a DAG's author meets them."""

import json

import pytest

from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._manifests.options import parse_options
from airflow_trainer_provider._manifests.trainjob import build_trainjob, wanted_runtime
from airflow_trainer_provider._objects import JOB_UID_LABEL, QUEUE_LABEL, dig, labels_of, name_of
from airflow_trainer_provider._sandbox.objects import NODE
from tests.support.sandbox import condition, wait_until

pytestmark = pytest.mark.cluster

GPUS = {"nvidia.com/gpu": 2}


@pytest.fixture(scope="module")
def run(world):
    """One run of all the tasks, while another job holds the whole of the queue `full`."""
    namespace = world.namespace
    holder = {"name": "hog", "image": "shell", "command": ["sleep", "3600"], "resources_per_node": GPUS}
    options = parse_options(holder | {"queue_name": namespace.queue("full", GPUS)})
    namespace.apply(runtime := wanted_runtime(options, []))
    namespace.apply(build_trainjob(options, [], runtime))
    wait_until(lambda: namespace.list("Pod", "jobset.sigs.k8s.io/jobset-name=hog"), "the queue to fill")
    run = world.airflow.trigger("restarts")
    for task in ("network", "turns"):
        run.logs("is running", task)
        (world.gates.folder / f"{task}.heard").touch()
    run.ends()
    namespace.delete("TrainJob", "hog", propagationPolicy="Background")
    return run


def starts(world, run, task):
    return len(world.gates.starts(f"{run.id}.{task}"))


def job_of(world, run, task):
    [job] = [job for job in world.jobs(run) if Claim.of(job).task_id == task]
    return job


def error_of(world, run, task):
    file = world.airflow.home / f"{run.id}.{task}"
    return json.loads(wait_until(lambda: file.exists() and file.read_text(), f"the callback of {task}"))


def test_a_network_fault_restarts_the_job_on_its_admission(world, run):
    assert run.reaches("success", "network")["try_number"] == 1
    result, job = run.result("network"), job_of(world, run, "network")
    assert (starts(world, run, "network"), result["restarts"], result["evictions"]) == (2, 1, 0)
    assert 0 < result["lost_accelerator_seconds"] < result["accelerator_seconds"]

    [workload] = world.namespace.list("Workload", f"{JOB_UID_LABEL}={job['metadata']['uid']}")
    assert not condition(workload, "Evicted")
    assert not dig(workload, "status", "schedulingStats")
    assert world.namespace.get("JobSet", name_of(job))["status"]["restarts"] == 1
    assert "Connection reset by peer" in run.log("network")


@pytest.mark.parametrize("task", ["local", "local_stall"])
def test_the_local_backend_restarts_with_another_job(run, task):
    assert run.reaches("success", task)["try_number"] == 1
    assert (run.result(task)["restarts"], run.result(task)["evictions"]) == (1, 0)


def test_a_trial_that_restarted_is_scored(run):
    run.reaches("success", "sweep.leaderboard")
    assert run.result("sweep.leaderboard")["score"] == 1
    assert run.result("sweep.trials_1", map_index=0)["restarts"] == 1


def test_a_steps_result_counts_its_earlier_jobs(run):
    assert run.reaches("success", "turns")["try_number"] == 1
    result = run.result("turns")
    assert (result["outputs"], result["restarts"], result["evictions"]) == ({"starts": 3}, 1, 0)
    assert result["accelerator_seconds"] > 0  # Its last job held none.


@pytest.mark.parametrize("task", ["program", "sensor"])
def test_a_fault_in_the_program_fails_at_once_with_fields_for_an_alert(world, run, task):
    error = error_of(world, run, task)
    assert "ZeroDivisionError" in error.pop("text")
    assert error.pop("reason")
    name = name_of(job_of(world, run, "program"))
    assert error == {
        "cause": "Program",
        "job": name,
        "node": NODE,
        "rank": 0,
        "exit_code": 1,
        "try_number": 1,
    }
    assert starts(world, run, "program") == 1


def test_a_failure_that_spends_no_retry_has_them_too(world, run):
    error = error_of(world, run, "refused")
    assert (error["try_number"], error["exit_code"], error["node"]) == (1, 2, NODE)
    assert starts(world, run, "refused") == 1


def test_nan_fails_a_job_that_asks_for_it_and_warns_of_another(world, run):
    assert (error_of(world, run, "nan_fails")["reason"], starts(world, run, "nan_fails")) == ("Diverged", 1)
    run.reaches("success", "nan_warns")
    assert "fail_on_nan" in run.log("nan_warns")


def test_a_job_moves_on_from_a_full_queue_and_runs_once(world, run):
    run.reaches("success", "queues")
    assert labels_of(job_of(world, run, "queues"))[QUEUE_LABEL] == "queue"
    assert run.result("queues")["queued_seconds"] >= 30
    assert starts(world, run, "queues") == 1
