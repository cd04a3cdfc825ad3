"""Faults are noticed and got over, on the real controllers."""

import asyncio
import logging

import pytest

from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.planning import plan_trainjob
from airflow_trainer_provider._cluster.submission import submit
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._manifests.options import parse_options
from airflow_trainer_provider._objects import dig

pytestmark = pytest.mark.cluster

GPU = {"nvidia.com/gpu": 1}
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
RESET = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection reset by peer"
HANG = "trap '' TERM; while :; do echo waiting; sleep 0.2; done"


def training(*faults, **more):
    """Its first start meets the first fault at step 5, its second the next at step 10, and so on."""
    cases = "".join(f"{start}) {fault};; " for start, fault in enumerate(faults, 1))
    script = f"""
    starts=/gates/starts.$JOB_COMPLETION_INDEX; echo >> $starts; start=`wc -l < $starts`
    for step in 1 2 3 4 5; do
      echo '{{"airflow_trainer": 1, "step": '`expr $start \\* ${{GAIN:-5}} + $step`', "loss": 1}}'; sleep 0.2
    done
    case $start in {cases} esac
    """
    pods = {"pvcs": {"/gates": "gates"}, "resources_per_node": GPU}
    return {"image": "shell", "command": ["sh", "-c", script], **pods, **more}


def starts(client, rank=0):
    file = client.gates.folder / f"starts.{rank}"
    return len(file.read_text().splitlines()) if file.exists() else 0


async def replacement(client, job, outcome, options, **more):
    """What an operator does with an outcome that is replaceable."""
    assert outcome.replaceable
    name = client.namespace.name

    async def plan():
        return await plan_trainjob(client.api, name, parse_options(options), [])

    return await submit(client.api, "TrainJob", name, Claim.of(job), plan, outcome, **more)


async def test_a_job_that_hangs_is_restarted_ahead_of_one_that_waits_for_its_quota(client):
    queue = client.namespace.queue(quota={"nvidia.com/gpu": 2})
    job = await client.submit(**training(HANG, num_nodes=2, queue_name=queue))
    waiting = client.wait(job, stall_timeout=3, max_restarts=1, max_evictions=0)
    await client.logs("waiting")
    await client.submit(image="shell", command=["sleep", "600"], queue_name=queue, resources_per_node=GPU)
    outcome = await waiting

    assert (outcome.error, outcome.restarts, outcome.evictions) == (None, 1, 0)
    assert (starts(client, 0), starts(client, 1)) == (2, 2)
    assert str(client.log).count("has stalled. It has made no progress") == 1
    assert "keeps its admission" in str(client.log)
    assert outcome.accelerator_seconds == pytest.approx(2 * outcome.run_seconds)
    assert 2 * 3 <= outcome.lost_accelerator_seconds <= outcome.accelerator_seconds


async def test_under_the_first_release_s_role_a_new_job_takes_over(connect):
    client = connect(without=[("create", "pods/eviction")])
    options = training("sleep 600")
    job = await client.submit(**options)
    stalled = await client.wait(job, stall_timeout=3, max_restarts=1)
    assert 'the Role "airflow-trainer-restarts"' in str(client.log)

    second = await replacement(client, job, stalled, options)
    outcome = await client.wait(second, stall_timeout=3, max_restarts=1)
    assert JobHistory.of(second).pace["readable"]
    assert second["metadata"]["name"] == job["metadata"]["name"] + "r1"
    assert (outcome.error, outcome.restarts, outcome.evictions) == (None, 1, 0)
    assert (
        outcome.accelerator_seconds
        >= outcome.lost_accelerator_seconds
        >= stalled.lost_accelerator_seconds
        > 0
    )


async def test_a_program_that_answers_its_eviction_with_success_has_not_succeeded(client):
    job = await client.submit(**training("trap 'exit 0' TERM; while :; do sleep 0.1; done"))
    outcome = await client.wait(job, stall_timeout=3, max_restarts=1)

    assert (outcome.replaceable, outcome.restarts, outcome.inheritance().evictions) == (True, 1, 0)


async def test_restarts_end_when_they_bring_no_progress(client):
    fault = f"echo '{RESET}'; exit 75"
    job = await client.submit(**training(*[fault] * 9, env={"GAIN": "0"}, max_restarts=9))
    outcome = await client.wait(job, max_restarts=9)

    assert "Its last 2 restarts made no progress" in outcome.error
    assert (outcome.cause, outcome.restarts, outcome.replaceable) == ("Network", 2, False)
    await client.is_left_empty()


async def test_a_gpu_error_keeps_the_next_job_off_its_node(client, caplog):
    caplog.set_level(logging.INFO)
    options = training(
        f"if [ $JOB_COMPLETION_INDEX = 1 ]; then echo '{ECC}'; exit 1; fi; {HANG}", num_nodes=2
    )
    job = await client.submit(**options)
    outcome = await client.wait(job, max_restarts=1)
    assert (outcome.cause, outcome.rank, outcome.restarts) == ("Hardware", 1, 1)
    assert ECC in outcome.error

    await replacement(client, job, outcome, options)
    assert f"have failed it: {outcome.node}." in caplog.text
    await client.until(
        lambda: "affinity" in str([pod["status"] for pod in client.namespace.list("Pod")]), "no node"
    )
    assert starts(client) == 1


async def test_a_fault_in_the_program_is_never_restarted(client):
    job = await client.submit(**training("echo 'ValueError: no such column'; exit 1", max_restarts=3))
    outcome = await client.wait(job, stall_timeout="auto", max_restarts=3)

    assert (outcome.cause, outcome.restarts, outcome.replaceable, starts(client)) == ("Program", 0, False, 1)
    assert client.jobs() == [job["metadata"]["name"]]


async def test_a_job_goes_from_queue_to_queue_and_runs_once(client):
    full, free = (client.namespace.queue(name, quota=GPU) for name in ("full", "free"))
    await client.submit(image="shell", command=["sleep", "600"], queue_name=full, resources_per_node=GPU)
    await client.until(lambda: client.namespace.list("Pod"), "the quota to be taken")
    job = await client.submit(**training(queue_name="absent"))
    outcome = await client.wait(job, queues=("absent", full, free), queue_timeout=6, blocked_grace=0)

    assert (outcome.error, outcome.queue, starts(client)) == (None, free, 1)
    assert outcome.queued_seconds >= 6


async def test_a_healthy_job_is_not_written_to_as_it_prints(client):
    job = await client.submit(**training("for n in `seq 600`; do echo line $n; sleep 0.1; done"))
    waiting = client.wait(job, stall_timeout="auto", max_restarts=1)
    await client.logs("line 20")
    before = client.watched_record(job)
    await client.logs("line 60")

    assert client.watched_record(job) == before
    waiting.cancel()
    await asyncio.gather(waiting, return_exceptions=True)
    assert "cursors" in str(dig(client.namespace.get("TrainJob", job["metadata"]["name"]), "metadata"))
