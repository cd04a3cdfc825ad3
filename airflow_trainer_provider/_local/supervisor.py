"""Runs one TrainJob to its end, as Trainer and JobSet would. It tries nothing twice: Airflow does that."""

import asyncio
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from airflow_trainer_provider._cluster.resources import EVENTS, PODS, Resource
from airflow_trainer_provider._local.job_pods import Group, plan
from airflow_trainer_provider._local.pod_status import is_finished
from airflow_trainer_provider._local.runner import PodRunner
from airflow_trainer_provider._local.store import StateStore
from airflow_trainer_provider._local.supervision import has_ended, settle, terminating, with_condition
from airflow_trainer_provider._objects import Object, dig, labels_of, name_of

_POLL_SECONDS = 0.2

Verdict = tuple[str, str, str]  # A condition's type, reason and message.


@dataclass
class _Run:
    pod: Object  # As last read.
    runner: PodRunner
    task: asyncio.Task[Object]

    @property
    def was_stopped(self) -> bool:
        return "deletionTimestamp" in self.pod["metadata"]

    def has_reached(self, goal: str) -> bool:
        phase = self.pod["status"]["phase"]
        return not self.was_stopped and (phase == "Succeeded" or (phase == "Running" and goal == "Ready"))

    @property
    def has_failed(self) -> bool:
        # One that is deleted before its work is done has failed, whatever it exits with.
        return self.was_stopped or self.pod["status"]["phase"] == "Failed"


class Supervisor:
    def __init__(self, store: StateStore, job: Object, runtime: Object) -> None:
        self._store, self._job, self._runtime = store, job, runtime
        self._namespace = job["metadata"]["namespace"]

    async def run(self) -> None:
        suspended = False
        while job := self._unfinished():
            if suspended != _is_suspended(job):
                suspended = not suspended
                reason = "Suspended" if suspended else "Resumed"
                self._announce("Suspended", reason, f"TrainJob is {reason.lower()}", holds=suspended)
            if suspended:
                await asyncio.sleep(_POLL_SECONDS)
            elif verdict := await self._attempt():
                self._announce(*verdict)
                break
        with self._store.changing():
            settle(self._store, self._job)

    async def get(self, resource: Resource, namespace: str, name: str) -> Object | None:
        return self._store.get(resource, namespace, name)

    def volume_path(self, namespace: str, claim: str) -> Path:
        return self._store.volume_path(namespace, claim)

    async def report(self, pod: Object, status: Object) -> None:
        self._change(pod, lambda latest: latest | {"status": status})

    async def record(self, event: Object) -> None:
        with self._store.changing():
            earlier = self._store.get(EVENTS, self._namespace, name_of(event))
            if earlier:
                self._store.put(event | {"metadata": earlier["metadata"]})
            else:
                self._store.put(self._store.new(EVENTS, self._namespace, event))

    async def _attempt(self) -> Verdict | None:
        """Run until there is a verdict, or the job is suspended, stopped or deleted. No pod runs afterwards."""
        started: dict[str, list[_Run]] = {}
        async with asyncio.TaskGroup() as tasks:
            verdict = await self._drive(started, tasks)
            runs = [run for group in started.values() for run in group]
            for run in runs:
                self._change(run.pod, lambda pod: pod if is_finished(pod) else terminating(pod))
            await self._stop(runs)
        if verdict is None and not has_ended(
            self._store.latest(self._job) or {}
        ):  # Else their logs are wanted.
            with self._store.changing():
                for run in runs:
                    self._store.remove(run.pod)
                    self._store.remove_dependents(run.pod)
        return verdict

    async def _stop(self, runs: list[_Run]) -> None:
        """An eviction may shorten a pod's grace period while it is stopping."""
        told: dict[str, float | None] = {}
        while runs := [run for run in runs if not run.task.done()]:
            for run in runs:
                grace = dig(self._store.latest(run.pod), "metadata", "deletionGracePeriodSeconds")
                if told.get(name := name_of(run.pod), -1) != grace:
                    run.runner.stop(grace)
                    told[name] = grace
            await asyncio.wait([run.task for run in runs], timeout=_POLL_SECONDS)

    async def _drive(self, started: dict[str, list[_Run]], tasks: asyncio.TaskGroup) -> Verdict | None:
        groups = plan(self._job, self._runtime)
        deadline = time.monotonic() + (dig(self._job, "spec", "activeDeadlineSeconds") or float("inf"))

        def has_reached(name: str, goal: str) -> bool:
            return name in started and all(run.has_reached(goal) for run in started[name])

        while (job := self._unfinished()) and not _is_suspended(job):
            runs = [run for group in started.values() for run in group]
            for run in runs:
                run.pod = self._store.latest(run.pod) or run.pod
            if failed := next((run for run in runs if run.has_failed), None):
                culprit = labels_of(failed.pod)["batch.kubernetes.io/job-name"]
                message = f"jobset failed due to one or more job failures (first failed job: {culprit})"
                return "Failed", "FailedJobs", message
            if all(has_reached(group.name, "Complete") for group in groups):
                return "Complete", "AllJobsCompleted", "jobset completed successfully"
            if time.monotonic() > deadline:
                return "Failed", "DeadlineExceeded", "TrainJob exceeded its active deadline"
            for group in groups:
                if group.name not in started and all(has_reached(*need) for need in group.depends_on.items()):
                    started[group.name] = self._start(group, tasks)
            await asyncio.sleep(_POLL_SECONDS)
        return None

    def _start(self, group: Group, tasks: asyncio.TaskGroup) -> list[_Run]:
        with self._store.changing():
            pods = [self._store.put(self._store.new(PODS, self._namespace, pod)) for pod in group.pods]
        runners = [(pod, PodRunner(self, pod, self._store.pod_folder(pod))) for pod in pods]
        return [_Run(pod, runner, tasks.create_task(runner.run())) for pod, runner in runners]

    def _unfinished(self) -> Object | None:
        job = self._store.latest(self._job)
        return job if job and not has_ended(job) else None

    def _announce(self, kind: str, reason: str, message: str, *, holds: bool = True) -> None:
        def announced(job: Object) -> Object:
            return job if has_ended(job) else with_condition(job, kind, reason, message, holds=holds)

        self._change(self._job, announced)

    def _change(self, obj: Object, change: Callable[[Object], Object]) -> None:
        with self._store.changing():
            if (latest := self._store.latest(obj)) and (changed := change(latest)) != latest:
                self._store.put(changed)


def _is_suspended(job: Object) -> bool:
    return bool(dig(job, "spec", "suspend"))


def _main(home: str, charter: str) -> None:
    try:
        asyncio.run(Supervisor(StateStore(Path(home)), **json.loads(Path(charter).read_text())).run())
    except Exception:
        traceback.print_exc()
    finally:
        if os.getpgrp() == os.getsid(0) != os.getpid():  # The session that `start` made for us.
            os.killpg(0, signal.SIGKILL)  # An install may still be going on in it.


if __name__ == "__main__":
    _main(*sys.argv[1:])
