"""The cluster is changed under a job, or is not as its manifest assumes. The controllers are real."""

import asyncio
import time

import pytest

from airflow_trainer_provider._cluster import waiting
from airflow_trainer_provider._cluster.api import UnauthorizedError
from airflow_trainer_provider._cluster.client import KubernetesApi
from airflow_trainer_provider._cluster.credentials import from_kubeconfig
from airflow_trainer_provider._cluster.garbage import find_garbage
from airflow_trainer_provider._cluster.observer import Observer
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._objects import QUEUE_LABEL, dig, name_of
from airflow_trainer_provider._sandbox.objects import make
from tests.support.cli import Cli
from tests.support.jobs import gated

pytestmark = pytest.mark.cluster


def pod_of(script, **spec):
    container = {"name": "main", "image": "shell", "command": ["sh", "-c", script]}
    return {"template": {"spec": {"restartPolicy": "Never", "containers": [container], **spec}}}


async def test_deleting_any_rank_spoils_a_job_that_exits_with_zero(client):
    script = "trap 'touch /gates/lost; exit 0' TERM; echo up; until [ -e /gates/lost ]; do sleep 0.05; done"
    job = await client.submit(**gated("job") | {"command": ["sh", "-c", script]}, num_nodes=2)
    waiter = client.wait(job, log_ranks="all")
    await client.logs("] up", 2)
    (second,) = client.namespace.list("Pod", "batch.kubernetes.io/job-completion-index=1")
    client.namespace.delete("Pod", name_of(second))
    outcome = await waiter

    assert (outcome.phase, outcome.reason) == ("failed", "PodEvicted")
    assert f"pod {name_of(second)} was deleted" in outcome.error


async def running_on_an_edited_runtime(client, **limits):
    namespace = client.namespace
    waiter = client.wait(await client.submit(**gated("job"), queue_name=namespace.queue()), **limits)
    await client.logs("line 1 of")
    # Readiness travels from the Job through the JobSet to the TrainJob. It is the last news of a start.
    await client.until(lambda: namespace.list("TrainJob")[0]["status"]["jobsStatus"][0]["ready"], "readiness")
    (runtime,) = namespace.list("TrainingRuntime")
    (group,) = groups = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    group["template"]["spec"]["template"]["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "10m"}}
    changes = {"spec": {"template": {"spec": {"replicatedJobs": groups}}}}
    namespace.patch("TrainingRuntime", name_of(runtime), changes)
    namespace.patch("TrainJob", client.jobs()[0], {"metadata": {"annotations": {"wakes": "kueue"}}})
    await client.until(lambda: "quota of" in str(client.log) or "not in queue" in str(client.log), "a report")
    assert "is not in queue" not in str(client.log)
    return waiter


async def test_a_job_whose_runtime_is_edited_trains_on(client):
    waiter = await running_on_an_edited_runtime(client)
    client.gates.open("job")
    outcome = await asyncio.wait_for(waiter, 180)

    assert (outcome.error, outcome.outputs) == (None, {"answer": 42})
    assert len(client.gates.starts("job")) == 1


async def test_such_a_job_fails_with_the_cause_if_kueue_stops_it(client):
    """Kueue suspends a JobSet that has no admitted Workload at its next change, and Trainer cannot resume it."""
    namespace = client.namespace
    waiter = await running_on_an_edited_runtime(client, blocked_grace=5)
    await client.until(lambda: not namespace.list("Workload"), "the Workload's end")
    namespace.patch("JobSet", client.jobs()[0], {"metadata": {"annotations": {"wakes": "kueue"}}})
    outcome = await asyncio.wait_for(waiter, 180)

    assert outcome.reason == "NotResumed"
    assert "its runtime was probably edited" in outcome.error


@pytest.mark.parametrize("ahead", [200_000, -200_000])
async def test_our_own_clock_plays_no_part(client, monkeypatch, tmp_path, ahead):
    kubeconfig = client.namespace.kubeconfig(tmp_path / "direct")  # The proxy would share our clock.
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + ahead)
    await client.observer.close()
    await client.api.close()
    client.api = KubernetesApi(lambda: from_kubeconfig(str(kubeconfig)))
    client.observer = Observer(client.api)

    job = await client.submit(client.claim(deadline=time.time() + 900), **gated("job"), queue_name="late")
    deadline = Claim.of(job).deadline
    waiter = client.wait(job, deadline=deadline, queue_timeout=900, run_timeout=900)
    await client.logs('"late"')
    described = await asyncio.to_thread(Cli(client.namespace, tmp_path).json, "describe", name_of(job))
    client.gates.open("job")
    await asyncio.to_thread(client.namespace.queue, "late")
    outcome = await waiter

    assert outcome.error is None
    assert 0 <= outcome.queued_seconds + outcome.run_seconds < 900
    assert described["queued_seconds"] < 900
    assert abs(deadline - true_time()) < 1000
    assert await find_garbage(client.api, client.namespace.name, older_than=3600) == []


async def test_losing_the_service_account_ends_the_wait_and_spares_the_job(client, monkeypatch):
    monkeypatch.setattr(waiting, "_DENIED_SECONDS", 20, raising=False)
    waiter = client.wait(await client.submit(**gated("job")))
    await client.logs("line 1 of")
    for account in client.namespace.list("ServiceAccount"):
        if name_of(account) != "default":
            client.namespace.delete("ServiceAccount", name_of(account))
    with pytest.raises(UnauthorizedError, match=r"may still be running.*service account and its namespace"):
        await asyncio.wait_for(waiter, 120)

    assert len(client.jobs()) == 1
    watches = [
        path for at, _, path in client.proxy.requests if at > time.monotonic() - 10 and "limit=" in path
    ]
    assert watches == []
    client.gates.open("job")


@pytest.mark.parametrize("queued", [True, False])
async def test_a_missing_priority_class_is_named(connect, queued):
    client = connect(also=["airflow-trainer-workloads"])
    job = make("batch/v1", "Job", "sft", spec=pod_of("true", priorityClassName="gpuctl-medium"))
    job["metadata"]["labels"] = {QUEUE_LABEL: client.namespace.queue()} if queued else {}
    waiter = client.wait(client.namespace.apply(job))
    await client.logs("If this lasts" if queued else "refused")
    waiter.cancel()

    said = client.log.lines[-1]
    assert all(words in said for words in ("PriorityClass", "gpuctl-medium", "priorityClassName"))


async def test_each_step_of_a_jobset_has_its_log_shown(client):
    after_fetch = [{"name": "fetch", "status": "Complete"}]
    two = {"parallelism": 2, "completions": 2}
    steps = [
        {"name": "fetch", "template": {"spec": pod_of("echo FETCH")}},
        {"name": "train", "dependsOn": after_fetch, "template": {"spec": two | pod_of("echo TRAINING")}},
    ]
    job = make("jobset.x-k8s.io/v1alpha2", "JobSet", "steps", spec={"replicatedJobs": steps})
    outcome = await client.wait(client.namespace.apply(job))

    assert outcome.error is None
    assert [line for line in client.log.lines if line.startswith("[")] == [
        "[rank 0] FETCH",
        "[rank 0] TRAINING",
    ]


async def test_a_job_that_fills_each_node_is_given_up_on_the_second_time(client):
    """No node can be filled here, so the test binds the pods to one that it speaks for."""
    namespace = client.namespace
    low = "The node was low on resource: ephemeral-storage. Threshold quantity: 10Gi, available: 9Gi. "
    why = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet", "message": low}
    status = {"phase": "Failed", "reason": "Evicted", "message": low, "conditions": [why]}
    waiter = client.wait(await client.submit(runtime=client.runtime(nodeName="full"), command=["true"]))
    await client.logs("is starting")

    def evict_next():
        for pod in namespace.list("Pod"):
            if dig(pod, "status", "phase") == "Pending":
                path = namespace.admin.path("Pod", namespace.name, f"{name_of(pod)}/status")
                return namespace.admin.request("PATCH", path, {"status": status}, "merge-patch+json")
        return None

    for _ in range(2):
        await client.until(evict_next, "a pod")
    outcome = await asyncio.wait_for(waiter, 120)

    assert (outcome.reason, outcome.replaceable) == ("NodePressure", False)
    assert "node full ran low on ephemeral-storage" in outcome.error
    await client.until(lambda: not client.jobs(), "the job to go")
