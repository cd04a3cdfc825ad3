"""The jobs that the waiters wait for, on a sandbox."""

import asyncio
import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from airflow_trainer_provider._airflow.backend import Backend
from airflow_trainer_provider._cluster.client import KubernetesApi
from airflow_trainer_provider._cluster.credentials import from_kubeconfig
from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.resources import BY_KIND
from airflow_trainer_provider._cluster.wait_types import Assignment
from airflow_trainer_provider._lifecycle.policy import Limits
from airflow_trainer_provider._manifests.dialects import Dialect, translate
from airflow_trainer_provider._manifests.options import parse_options
from airflow_trainer_provider._manifests.trainjob import build_trainjob, wanted_runtime
from airflow_trainer_provider._objects import QUEUE_LABEL, RECORD_ANNOTATION, Object, name_of
from airflow_trainer_provider.triggers import _JobTrigger
from benchmarks.subjects import is_complete
from tests.support.sandbox import Namespace, wait_until

GPU = {"nvidia.com/gpu": 1}
PRINT_SECONDS = 5
_PROGRESS = '{"airflow_trainer": 1, "step": %d, "total": 9999, "loss": 1.%d, "learning_rate": 0.0002}\\n'
_WAITING = "echo hello; until [ -e /gates/$0 ]; do sleep 1; done"
_PRINTING = f"n=0; while n=$((n + 1)); do printf '{_PROGRESS}' $n $((9999 - n)); sleep {PRINT_SECONDS}; done"


class Stage:
    """A queue with one GPU, held by a job that never ends, and as many jobs behind it as are asked for."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self._gates: Path = namespace.pvc("gates")
        self._numbers = itertools.count()
        self._queued: dict[str, list[Object]] = {"TrainJob": [], "Job": []}
        namespace.queue("full", GPU)
        namespace.queue("open")
        self._runtime = namespace.apply(wanted_runtime(parse_options({"image": "shell"}), []))
        self._running("Job", 1, "full")

    def queued(self, kind: str, count: int) -> list[Object]:
        jobs = self._queued[kind]
        jobs += self._create(kind, count - len(jobs), "full")
        wanted = sum(map(len, self._queued.values()))

        wait_until(lambda: self._pending() >= wanted, "Kueue to queue the jobs", 1800)
        self._settle()
        return jobs[:count]

    def forget(self, jobs: list[Object]) -> None:
        """Make jobs new to our trigger again."""
        for job in jobs:
            self.namespace.patch(
                job["kind"], name_of(job), {"metadata": {"annotations": {RECORD_ANNOTATION: None}}}
            )

    def running(self, kind: str, count: int) -> list[Object]:
        return self._running(kind, count, "open")

    def printing(self, count: int) -> list[Object]:
        return self._running("TrainJob", count, "open", _PRINTING)

    def printed(self, jobs: list[Object], seconds_ago: float) -> float:
        """About how many lines these jobs had printed by then."""
        starts = [(self._gates / f"{name_of(job)}.up").stat().st_mtime for job in jobs]
        return sum(time.time() - seconds_ago - start for start in starts) / PRINT_SECONDS

    def close(self) -> None:
        for kind in self._queued:
            for job in self.namespace.list(kind):
                self.namespace.delete(kind, name_of(job))
        self.namespace.close()

    def end(self, job: Object) -> float:
        """Let a running job exit, and return when a watch first shows it Complete."""

        async def watch() -> float:
            api = KubernetesApi(lambda: from_kubeconfig(str(self.namespace.sandbox.kubeconfig)))
            now = await api.get(BY_KIND[job["kind"]], self.namespace.name, name_of(job))
            assert now
            (self._gates / name_of(job)).touch()
            since = now["metadata"]["resourceVersion"]
            try:
                async for _, seen in api.watch(BY_KIND[job["kind"]], self.namespace.name, since=since):
                    if name_of(seen) == name_of(job) and is_complete(seen):
                        return time.time()
            finally:
                await api.close()
            raise TimeoutError(f"{name_of(job)} did not complete.")

        return asyncio.run(watch())

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Five unrelated pods and five events a second."""
        stop = threading.Event()

        def churn() -> None:
            while not stop.wait(0.2):
                named = {"apiVersion": "v1", "metadata": {"name": f"noise-{next(self._numbers)}"}}
                spec = {
                    "containers": [{"name": "main", "image": "shell"}],
                    "schedulingGates": [{"name": "never"}],
                }
                pod = self.namespace.apply(named | {"kind": "Pod", "spec": spec})
                about = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "namespace", "uid")}}
                self.namespace.apply(named | {"kind": "Event", "involvedObject": about, "reason": "Noise"})

        with ThreadPoolExecutor(1) as thread:
            churning = thread.submit(churn)
            try:
                yield
            finally:
                stop.set()
                churning.result()

    def _pending(self) -> int:
        return int(self.namespace.get("LocalQueue", "full")["status"]["pendingWorkloads"])

    def _settle(self) -> None:
        """Wait until the controllers have stopped working on the new jobs, which takes them minutes."""
        server = self.namespace.sandbox.daemon("kube-apiserver").process()
        wait_until(lambda: server.cpu_percent(interval=5) < 15, "the controllers to settle", 1800)

    def _running(self, kind: str, count: int, queue: str, script: str = _WAITING) -> list[Object]:
        jobs = self._create(kind, count, queue, script)
        wait_until(
            lambda: all((self._gates / f"{name_of(job)}.up").exists() for job in jobs), "jobs to run", 600
        )
        return jobs

    def _create(self, kind: str, count: int, queue: str, script: str = _WAITING) -> list[Object]:
        manifests = [self._manifest(kind, f"job-{next(self._numbers)}", queue, script) for _ in range(count)]
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(self.namespace.apply, manifests))

    def _manifest(self, kind: str, name: str, queue: str, script: str) -> Object:
        command = ["sh", "-c", f"touch /gates/$0.up; {script}", name]
        claim = Claim("bench", "bench", "bench", name, -1, 1, 0, attempt=name)
        metadata = {
            "name": name,
            "labels": claim.labels() | {QUEUE_LABEL: queue},
            "annotations": claim.annotations(),
        }
        if kind == "TrainJob":
            options = parse_options(
                {"command": command, "resources_per_node": GPU, "pvcs": {"/gates": "gates"}}
            )
            return translate(build_trainjob(options, [], self._runtime), Dialect("2.2")) | {
                "metadata": metadata
            }
        container = {"name": "main", "image": "shell", "command": command, "resources": {"limits": GPU}}
        pod = {
            "restartPolicy": "Never",
            "containers": [container | {"volumeMounts": [{"name": "gates", "mountPath": "/gates"}]}],
            "volumes": [{"name": "gates", "persistentVolumeClaim": {"claimName": "gates"}}],
        }
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata,
            "spec": {"template": {"spec": pod}},
        }


def described(job: Object) -> Object:
    """What a subject is told about a job. Our trigger gets the arguments that the operator would give it."""
    assignment = Assignment(JobRef.to(job), Limits(), claim=Claim.of(job), log_ranks=[0])
    _, arguments = _JobTrigger.of(Backend("bench"), assignment).serialize()
    return {"name": name_of(job), "namespace": job["metadata"]["namespace"], "trigger": arguments}
