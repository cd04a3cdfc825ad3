import asyncio
import time
import uuid
from contextlib import closing
from dataclasses import replace

import pytest

from airflow_trainer_provider._cluster.client import KubernetesApi
from airflow_trainer_provider._cluster.credentials import from_kubeconfig
from airflow_trainer_provider._cluster.jobs import JobRef, Source
from airflow_trainer_provider._cluster.observer import Observer
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.planning import plan_trainjob
from airflow_trainer_provider._cluster.retries import retrying
from airflow_trainer_provider._cluster.submission import submit
from airflow_trainer_provider._cluster.wait_types import Assignment
from airflow_trainer_provider._cluster.waiting import Waiter
from airflow_trainer_provider._lifecycle.policy import Limits
from airflow_trainer_provider._manifests.options import parse_options
from airflow_trainer_provider._manifests.runtimes import build_runtime
from airflow_trainer_provider._objects import RECORD_ANNOTATION
from tests.support import jobs
from tests.support.proxy import FaultProxy
from tests.support.rbac import least_privileged
from tests.support.sandbox import wait_until


class Transcript:
    """Stands where a task's log would."""

    def __init__(self):
        self.lines = []

    def info(self, message, *args):
        self.lines.append(message % args)

    warning = info

    def __str__(self):
        return "\n".join(self.lines)


class Client:
    """The core as a task uses it: under the Role that we ship, and through a proxy that can misbehave."""

    def __init__(self, namespace, proxy, kubeconfig):
        self.namespace, self.proxy, self.log = namespace, proxy, Transcript()
        self.api = KubernetesApi(lambda: from_kubeconfig(str(kubeconfig)), watch_seconds=3)
        self.observer = Observer(self.api)
        self.gates = jobs.Gates(namespace.pvc(jobs.CLAIM))

    def claim(self, task="train", after=None, **changes):
        """A first try, or the one `after` another."""
        first = Claim("test", "dag", "run", task, -1, try_number=0, max_tries=3, attempt="")
        earlier = after or first
        return replace(earlier, **{"try_number": earlier.try_number + 1, "attempt": _attempt(), **changes})

    async def submit(self, claim=None, documents=(), max_restarts=0, **options):
        claim, name = claim or self.claim(uuid.uuid4().hex[:6]), self.namespace.name

        async def plan():
            return await plan_trainjob(
                self.api, name, parse_options(options), list(documents), max_restarts=max_restarts
            )

        return await retrying(lambda: submit(self.api, "TrainJob", name, claim, plan), 120)

    def wait(self, job, log_ranks=(0,), **limits):
        return asyncio.create_task(self.waiter(job, log_ranks, **limits).wait())

    def waiter(self, job, log_ranks=(0,), **limits):
        ranks = log_ranks if log_ranks == "all" else list(log_ranks)
        assignment = Assignment(JobRef.to(job), Limits(**limits), claim=Claim.of(job), log_ranks=ranks)
        return Waiter(self.observer, assignment, self.log)

    async def until(self, check, what):
        return await asyncio.to_thread(wait_until, check, what)

    async def logs(self, text, times=1):
        await self.until(lambda: str(self.log).count(text) >= times, f"{text!r} in the log")

    def runtime(self, volume=None, **pod_spec):
        if volume:
            mounts = [{"name": volume["name"], "mountPath": "/mounted"}]
            pod_spec |= {"volumes": [volume], "containers": [{"name": "node", "volumeMounts": mounts}]}
        runtime = build_runtime(image="shell", pod_spec=pod_spec)
        runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["backoffLimit"] = 100
        return runtime

    def watched_record(self, job):
        ref = JobRef.to(job)
        (seen,) = self.observer.informer(ref.namespace, Source(ref.resource, "", ref.name)).objects(ref.name)
        return seen["metadata"]["annotations"].get(RECORD_ANNOTATION)

    def jobs(self):
        return sorted(job["metadata"]["name"] for job in self.namespace.list("TrainJob"))

    async def is_left_empty(self):
        await self.until(
            lambda: not any(map(self.namespace.list, ("TrainJob", "Workload", "Pod"))), "no leftovers"
        )


def _attempt():
    return f"{time.time_ns():x}"


@pytest.fixture
async def connect(namespace, tmp_path):
    """Makes a Client. `user` gives the kubeconfig's user from the account's token."""
    clients = []

    def make(user=None, **rights):
        account = least_privileged(namespace, **rights)
        proxy = FaultProxy(namespace.kubeconfig(tmp_path / account, account))
        kubeconfig = proxy.kubeconfig(tmp_path / f"{account}-proxied", user and user(proxy.token))
        clients.append(Client(namespace, proxy, kubeconfig))
        return clients[-1]

    yield make
    for client in clients:
        print(*(line for line in client.log.lines if "] line " not in line), sep="\n")
        with closing(client.proxy):
            await client.observer.close()
            await client.api.close()


@pytest.fixture
async def client(connect):
    return connect()
