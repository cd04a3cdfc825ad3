"""Reattachment, diagnosis and cleanup for each kind, on the real controllers."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from airflow_trainer_provider._cluster.client import KubernetesApi
from airflow_trainer_provider._cluster.credentials import from_kubeconfig
from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider._cluster.observer import Observer
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.submission import submit
from airflow_trainer_provider._cluster.wait_types import Assignment
from airflow_trainer_provider._cluster.waiting import Waiter
from airflow_trainer_provider._cluster.workloads import job_documents, plan_job
from airflow_trainer_provider._lifecycle.pods import holds_resources
from airflow_trainer_provider._lifecycle.policy import Limits
from airflow_trainer_provider._manifests.gpuctl import parse_mapping
from airflow_trainer_provider._manifests.loading import clean
from airflow_trainer_provider._manifests.options import parse_options
from airflow_trainer_provider._manifests.structure import pod_templates
from airflow_trainer_provider._objects import name_of
from airflow_trainer_provider._sandbox.objects import make
from tests.support.cli import batch_job, pod_template
from tests.support.rbac import least_privileged
from tests.support.sandbox import wait_until

pytestmark = pytest.mark.cluster
EXAMPLES = Path(__file__).parents[2] / "dags" / "examples" / "manifests"
FIRST = Claim("test", "dag", "run", "task", -1, try_number=1, max_tries=1, attempt="a")
RETRY = replace(FIRST, try_number=2, attempt="b")
CLEARED = replace(RETRY, max_tries=2)


class Task:
    def __init__(self, namespace, kubeconfig):
        self.namespace, self.queue = namespace, namespace.queue()
        self.api = KubernetesApi(lambda: from_kubeconfig(str(kubeconfig)))
        self.observer = Observer(self.api)

    async def submit(self, manifest, claim=FIRST):
        documents = job_documents([clean(manifest)], parse_mapping({"priorities": {"medium": None}}))
        where, options = self.namespace.name, parse_options({"queue_name": self.queue})
        kind = documents[-1]["kind"]
        return await submit(
            self.api, kind, where, claim, lambda: plan_job(self.api, where, options, documents)
        )

    async def wait(self, job, **limits):
        assignment = Assignment(JobRef.to(job), Limits(**limits), claim=Claim.of(job))
        return await Waiter(self.observer, assignment, logging.getLogger(__name__)).wait()

    def pods_at_work(self):
        return list(filter(holds_resources, self.namespace.list("Pod")))

    async def until(self, check, what):
        return await asyncio.to_thread(wait_until, check, what)


@pytest.fixture
async def task(namespace, tmp_path):
    account = least_privileged(namespace, also=["airflow-trainer-workloads"])
    made = Task(namespace, namespace.kubeconfig(tmp_path / "config", account))
    yield made
    await made.observer.close()
    await made.api.close()


def example(name):
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())


def pytorchjob(script, roles, **spec):
    replicas = {
        role: {"replicas": count, "restartPolicy": "Never", "template": pod_template(script, "pytorch")}
        for role, count in roles.items()
    }
    return make("kubeflow.org/v1", "PyTorchJob", "train", spec={"pytorchReplicaSpecs": replicas, **spec})


def jobset(script):
    job = batch_job("", script)["spec"] | {"completions": 2, "parallelism": 2}
    spec = {"replicatedJobs": [{"name": "worker", "template": {"spec": job}}]}
    return make("jobset.x-k8s.io/v1alpha2", "JobSet", "train", spec=spec)


def gpuctl(script):
    environment = {"image": "shell", "command": ["sh", "-c", script]}
    return {
        "kind": "training",
        "job": {"name": "train"},
        "environment": environment,
        "resources": {"nodes": 2},
    }


def rank_one_fails(rank):
    return f'[ "${rank}" = 1 ] || exec sleep 3600; echo CUDA out of memory; exit 7'


@pytest.mark.parametrize(
    "manifest",
    [
        jobset(rank_one_fails("JOB_COMPLETION_INDEX")),
        pytorchjob(rank_one_fails("RANK"), {"Master": 1, "Worker": 1}),
        gpuctl(rank_one_fails("RANK")),
    ],
    ids=lambda manifest: manifest["kind"],
)
async def test_the_rank_that_failed_is_named_and_the_others_are_stopped(task, manifest, monkeypatch):
    monkeypatch.setattr("airflow_trainer_provider._cluster.teardown._STRAGGLER_SECONDS", 1)

    outcome = await task.wait(await task.submit(manifest))

    assert outcome.reason == "ExitCode"
    assert "(rank 1)" in outcome.error
    assert "code 7" in outcome.error
    assert outcome.error.endswith("CUDA out of memory")
    await task.until(lambda: not task.pods_at_work(), "the other rank to stop")


async def test_an_elastic_pytorchjob_is_adopted_by_a_retry(task, tmp_path):
    gate = tmp_path / "gate"
    script = f'until [ -e {gate} ]; do sleep 0.25; done; [ "$PET_RDZV_BACKEND $PET_NNODES" = "c10d 1:2" ]'
    policy = {"rdzvBackend": "c10d", "minReplicas": 1, "maxReplicas": 2}
    manifest = pytorchjob(script, {"Worker": 2}, elasticPolicy=policy, runPolicy={"cleanPodPolicy": "None"})
    first = await task.submit(manifest)
    await task.until(lambda: len(task.pods_at_work()) == 2, "both workers")

    adopted = await task.submit(manifest, RETRY)
    gate.touch()

    assert JobRef.to(adopted) == JobRef.to(first)
    outcome = await task.wait(adopted)
    assert (outcome.phase, outcome.error) == ("succeeded", None)


async def test_a_rayjob_is_adopted_and_its_failure_is_reported(task, ray):
    manifest = ray.put_into(example("rayjob"))
    first = await task.submit(manifest)
    adopted = await task.submit(manifest, RETRY)
    assert JobRef.to(adopted) == JobRef.to(first)

    await asyncio.to_thread(ray.end, task.namespace, adopted, "FAILED")

    assert "the entrypoint failed" in (await task.wait(adopted)).error
    await task.until(lambda: not task.pods_at_work(), "its cluster to stop")


async def test_a_cleared_rayjob_is_replaced_only_once_its_cluster_has_stopped(task, ray):
    manifest = ray.put_into(example("rayjob"))
    slow_to_stop = {"name": "slow", "image": "shell", "command": ["sh", "-c", "trap '' TERM; sleep 3600"]}
    for _, template in pod_templates(manifest):
        template["spec"]["terminationGracePeriodSeconds"] = 4
        template["spec"]["containers"][1:] = [slow_to_stop]
    first = await task.submit(manifest)
    await task.until(lambda: task.namespace.list("Job"), "the cluster to be ready")
    old = set(map(name_of, task.namespace.list("Pod", "ray.io/cluster")))

    second = await task.submit(manifest, CLEARED)

    assert len(old) == 2
    assert name_of(second) != name_of(first)
    assert not old & set(map(name_of, task.pods_at_work()))


async def test_a_raycluster_that_cannot_start_is_given_up_and_removed(task):
    manifest = example("raycluster")
    for _, template in pod_templates(manifest):
        template["spec"]["containers"][0]["image"] = "registry.invalid/ray"

    outcome = await task.wait(await task.submit(manifest), blocked_grace=0)

    assert outcome.reason == "ImagePull"
    assert "registry.invalid/ray" in outcome.error
    await task.until(lambda: not task.namespace.list("RayCluster") and not task.pods_at_work(), "it to go")
