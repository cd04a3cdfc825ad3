"""Every wait is explained and bounded, on the real controllers."""

import asyncio
import sys

import pytest

from airflow_trainer_provider._objects import RECORD_ANNOTATION
from tests.support.jobs import assert_whole_log, counted, gated

pytestmark = pytest.mark.cluster

GPU = {"nvidia.com/gpu": 1}
IDLE = {"image": "shell", "command": ["sleep", "600"]}


def python(code):
    return {"image": "python", "command": [sys.executable, "-c", code]}


async def test_a_job_waits_behind_another_for_quota_and_then_runs(client):
    queue = client.namespace.queue(quota=GPU)
    await client.submit(**gated("first"), queue_name=queue, resources_per_node=GPU)
    await asyncio.to_thread(client.gates.started, "first")
    second = client.wait(await client.submit(**gated("second"), queue_name=queue, resources_per_node=GPU))
    await client.logs("Position in the queue: 1.")
    assert client.gates.starts("second") == []

    client.gates.open("first")
    await client.logs("line 2 of")
    client.gates.open("second")
    outcome = await second

    assert (outcome.error, outcome.phase, outcome.outputs) == (None, "succeeded", {"answer": 42})
    assert outcome.queued_seconds + outcome.run_seconds > 0
    assert_whole_log(str(client.log), client.gates.started("second"))


async def test_a_worker_sees_a_short_job_through_and_hands_on_a_long_or_a_queued_one(client):
    queue = client.namespace.queue(quota=GPU)
    short = await client.submit(image="shell", command=["true"])
    assert (await client.waiter(short).wait_for(600)).phase == "succeeded"

    long = await client.submit(**gated("long"), queue_name=queue, resources_per_node=GPU)
    pod = await asyncio.to_thread(client.gates.started, "long")
    assert await client.waiter(long).wait_for(2) is None
    queued = await client.submit(**IDLE, queue_name=queue, resources_per_node=GPU)
    assert await asyncio.wait_for(client.waiter(queued).wait_for(600), 120) is None

    client.gates.open("long")
    await client.wait(client.namespace.get("TrainJob", long["metadata"]["name"]))
    assert_whole_log(str(client.log), pod)


async def test_hopeless_jobs_end_with_the_cause_and_free_their_quota(client):
    namespace = client.namespace
    queue = namespace.queue(quota=GPU)
    config = {"secret_env": {"TOKEN": "absent/key"}}
    volume = {"name": "settings", "configMap": {"name": "absent"}}
    cases = {
        "QueueNotFound": ({"queue_name": "nope"}, "nope", False),
        "ExceedsQuota": (
            {"queue_name": queue, "num_nodes": 2, "resources_per_node": GPU},
            "nvidia.com/gpu",
            False,
        ),
        "ResourceNotCovered": (
            {"queue_name": queue, "resources_per_node": {"a.io/tpu": 1}},
            "a.io/tpu",
            False,
        ),
        "NoWorkload": ({"queue_name": queue, "priority_class": "nope"}, "nope", True),
        "ImagePull": ({"queue_name": queue, "image": "registry.invalid/x"}, "registry.invalid/x", True),
        "ContainerConfig": ({"queue_name": queue, **config}, "absent", True),
        "Volume": ({"runtime": client.runtime(volume=volume)}, "absent", True),
        "CrashLoop": (
            {"runtime": client.runtime(restartPolicy="OnFailure"), "command": ["false"]},
            "node",
            True,
        ),
    }
    jobs = [await client.submit(**IDLE | options) for options, _, _ in cases.values()]
    outcomes = await asyncio.gather(*(client.wait(job, blocked_grace=15) for job in jobs))

    assert [outcome.reason for outcome in outcomes] == list(cases)
    for outcome, (_, cause, retryable) in zip(outcomes, cases.values(), strict=True):
        assert cause in outcome.error.partition("\n")[0]
        assert outcome.retryable is retryable
    await client.is_left_empty()


async def test_each_timeout_has_its_own_clock_and_stops_the_job(client):
    queue = client.namespace.queue(quota=GPU)
    holder = await client.submit(**gated("holder"), queue_name=queue, resources_per_node=GPU)
    await asyncio.to_thread(client.gates.started, "holder")
    queued = await client.submit(**IDLE, queue_name=queue, resources_per_node=GPU)
    unschedulable = await client.submit(**IDLE, node_selector={"zone": "nowhere"})

    outcomes = await asyncio.gather(
        client.wait(queued, queue_timeout=8, run_timeout=0),
        client.wait(unschedulable, startup_timeout=8, run_timeout=0),
    )
    outcomes.append(await client.wait(holder, run_timeout=5, queue_timeout=0, startup_timeout=0))

    assert [outcome.reason for outcome in outcomes] == ["QueueTimeout", "StartupTimeout", "RunTimeout"]
    await client.is_left_empty()


async def test_a_failure_names_the_first_rank_to_fail_and_its_cause(client):
    code = """
import os, time
if os.environ["JOB_COMPLETION_INDEX"] == "0":
    time.sleep(600)
print("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
raise SystemExit(3)
"""
    job = await client.submit(**python(code), num_nodes=2)
    outcome = await client.wait(job)

    headline, *rest = outcome.error.splitlines()
    assert (outcome.reason, outcome.retryable) == ("ExitCode", True)
    assert "-node-0-1-" in headline
    assert all(words in headline for words in ("rank 1", "code 3", "batch size"))
    assert rest[-1].endswith("Tried to allocate 2.00 GiB")
    assert client.jobs() == [job["metadata"]["name"]]
    await client.until(
        lambda: all(pod["status"]["phase"] == "Failed" for pod in client.namespace.list("Pod")),
        "no pod to run",
    )


async def test_running_out_of_memory_is_named(client):
    hog = python("import time; held = b'x' * 2**28; time.sleep(600)")
    outcome = await client.wait(await client.submit(**hog, resources_per_node={"memory": "64Mi"}))
    assert outcome.reason == "OOMKilled"


async def test_preemption_is_counted_and_the_log_goes_on(client):
    namespace = client.namespace
    shared = {"queue_name": namespace.queue(quota=GPU, preemption=True), "resources_per_node": GPU}
    waiter = client.wait(await client.submit(**gated("low"), **shared))
    await client.logs("line 2 of")
    client.gates.open("high")
    await client.submit(**gated("high"), **shared, priority_class=namespace.priority_class(100))
    second_pod = await asyncio.to_thread(client.gates.started, "low", 2)
    client.gates.open("low")
    outcome = await waiter

    assert (outcome.error, outcome.evictions) == (None, 1)
    assert "Eviction 1." in str(client.log)
    before = counted(str(client.log), client.gates.started("low"))
    assert before == list(range(1, len(before) + 1))
    assert_whole_log(str(client.log), second_pod)


async def test_a_drain_restarts_the_job_until_max_evictions(client):
    waiter = client.wait(await client.submit(**gated("job")), max_evictions=1)
    for start in (1, 2):
        pod = await asyncio.to_thread(client.gates.started, "job", start)
        await client.logs(f"line 1 of {pod}")
        client.namespace.evict(pod)
    outcome = await waiter

    assert (outcome.reason, outcome.evictions) == ("TooManyEvictions", 2)
    await client.is_left_empty()


async def test_a_pods_ready_eviction_is_waited_out(client):
    namespace = client.namespace
    job = await client.submit(**gated("job"), queue_name=namespace.queue(), secret_env={"KEY": "late/key"})
    waiter = client.wait(job)
    await client.logs("late")
    (workload,) = namespace.list("Workload")
    await asyncio.to_thread(namespace.expire_pods_ready, workload["metadata"]["name"])
    await client.logs("Eviction 1.")
    namespace.apply(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "late"}, "stringData": {"key": "k"}}
    )
    client.gates.open("job")
    outcome = await waiter

    assert (outcome.error, outcome.evictions) == (None, 1)
    assert len(client.jobs()) == 1


async def test_a_job_that_somebody_deletes_fails_as_deleted(client):
    job = await client.submit(**gated("job"))
    waiter = client.wait(job)
    await client.logs("line 1 of")
    client.namespace.delete("TrainJob", job["metadata"]["name"])
    assert (await waiter).reason == "Deleted"


async def test_a_new_waiter_takes_up_the_log_and_the_clocks(client):
    job = await client.submit(**gated("job"))
    for line in (3, 9, 15):
        waiter = client.wait(job, startup_timeout=300)
        await client.logs(f"line {line} of")
        waiter.cancel()
        await asyncio.gather(waiter, return_exceptions=True)
        name = job["metadata"]["name"]
        stored = client.namespace.get("TrainJob", name)["metadata"]["annotations"][RECORD_ANNOTATION]
        await client.until(
            lambda stored=stored: client.watched_record(job) == stored, "the watch to catch up"
        )
    client.gates.open("job")
    outcome = await client.wait(job, startup_timeout=0)

    assert outcome.error is None
    assert outcome.run_seconds >= 2
    assert_whole_log(str(client.log), client.gates.started("job"))


async def test_other_ranks_can_be_asked_for(client):
    speak = python("import os; print('I am', os.environ['PET_NODE_RANK'])")
    await client.wait(await client.submit(**speak, num_nodes=3), log_ranks=[0, 2])
    assert sorted(line for line in client.log.lines if "I am" in line) == [
        "[rank 0] I am 0",
        "[rank 2] I am 2",
    ]


async def test_hostile_output_reaches_the_log_clean_and_bounded(client):
    code = r"""
import sys
out = sys.stdout.buffer
out.write(b"bad \xff\xfe bytes\n" + b"".join(b"\r%d%%" % n for n in range(101)) + b"\n")
out.write(b"x" * 10_000_000 + b"\n" + b"flood\n" * 200_000 + b"no newline")
"""
    outcome = await client.wait(await client.submit(**python(code)))

    relayed = [line.removeprefix("[rank 0] ") for line in client.log.lines if line.startswith("[rank 0]")]
    skipped = sum(int(line.split()[1]) for line in client.log.lines if line.startswith("Skipped"))
    client.log.lines.clear()
    assert outcome.error is None
    assert relayed[:3] == ["bad \ufffd\ufffd bytes", "100%", "x" * 8192 + " [line cut]"]
    assert len(relayed) < 100_000
    assert len(relayed) + skipped == 200_004


async def test_many_waiters_share_one_watch_per_resource(client):
    queue = client.namespace.queue(quota={"nvidia.com/gpu": 0})
    jobs = [await client.submit(**IDLE, queue_name=queue, resources_per_node=GPU) for _ in range(10)]
    await client.until(lambda: len(client.namespace.list("Workload")) == 10, "the workloads")
    client.proxy.requests.clear()
    waiters = [client.wait(job) for job in jobs]
    await client.logs("can never be admitted", 10)
    for waiter in waiters:
        waiter.cancel()

    lists = [path for _, method, path in client.proxy.requests if method == "GET" and "limit=100" in path]
    assert len([path for path in lists if "/events" not in path]) == 5
