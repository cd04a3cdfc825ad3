"""The local backend: the verbs of a cluster, over a folder on this machine."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from airflow_trainer_provider._cluster.api import NotFoundError, NotServedError, RejectedError
from airflow_trainer_provider._cluster.resources import (
    CLUSTER_RUNTIMES,
    PODS,
    RUNTIMES,
    TRAINJOBS,
    VOLUME_CLAIMS,
    Resource,
)
from airflow_trainer_provider._lifecycle.state import Reason
from airflow_trainer_provider._local import supervision
from airflow_trainer_provider._local.job_pods import plan
from airflow_trainer_provider._local.logs import find_log, read_log
from airflow_trainer_provider._local.matching import matcher
from airflow_trainer_provider._local.pod_status import is_finished
from airflow_trainer_provider._local.store import StateStore, merge_patch
from airflow_trainer_provider._objects import Object, dig, name_of
from airflow_trainer_provider.exceptions import TrainerError

_T = TypeVar("_T")


class LocalApi:
    def __init__(self, home: Path) -> None:
        self._store = StateStore(home)

    def volume_path(self, namespace: str, claim: str) -> Path:
        """The folder that pods see when they mount this claim."""
        return self._store.volume_path(namespace, claim)

    def now(self) -> float:
        return time.time()

    async def default_namespace(self) -> str:
        return "default"

    async def read(self, path: str) -> Object:
        raise NotServedError(f"The local backend does not serve {path}.")

    async def get(self, resource: Resource, namespace: str, name: str) -> Object | None:
        def first_use() -> Object:
            self.volume_path(namespace, name).mkdir(parents=True, exist_ok=True)
            claim = {
                "metadata": {"name": name},
                "spec": {"accessModes": ["ReadWriteMany"]},
                "status": {"accessModes": ["ReadWriteMany"], "phase": "Bound"},
            }
            store = self._store
            return store.get(resource, namespace, name) or store.put(store.new(resource, namespace, claim))

        if resource == VOLUME_CLAIMS:
            return await self._change(first_use)
        return await self._call(lambda: self._store.get(resource, namespace, name))

    async def pages(
        self, resource: Resource, namespace: str, *, labels: str = "", fields: str = ""
    ) -> AsyncGenerator[tuple[list[Object], str], None]:
        matches = matcher(labels, fields)
        found = await self._call(lambda: list(filter(matches, self._store.all(resource, namespace))))
        yield found, str(max((int(obj["metadata"]["resourceVersion"]) for obj in found), default=0))

    async def watch(
        self, resource: Resource, namespace: str, *, since: str, labels: str = ""
    ) -> AsyncGenerator[tuple[str, Object], None]:
        raise NotServedError("The local backend cannot be watched. List it instead.")
        yield  # Makes this a generator, so that it fails where a cluster's would.

    async def create(
        self, resource: Resource, namespace: str, obj: Object, *, dry_run: bool = False
    ) -> Object:
        if resource == PODS:
            raise NotServedError("The local backend runs only TrainJobs.")

        def create() -> Object:
            new = self._store.new(resource, namespace, {key: obj[key] for key in obj if key != "status"})
            if resource != TRAINJOBS:
                return new if dry_run else self._store.put(new)
            runtime = self._runtime_of(new)
            plan(new, runtime)
            return new if dry_run else supervision.start(self._store, new, runtime)

        return await self._change(create)

    async def patch(self, resource: Resource, namespace: str, name: str, changes: Object) -> Object:
        def patch() -> Object:
            before = self._store.require(resource, namespace, name, changes.get("metadata") or {})
            after = merge_patch(before, {key: changes[key] for key in changes if key != "status"})
            if _fixed_part(after) != _fixed_part(before):
                raise RejectedError(f'That part of {resource} "{name}" cannot be changed. Create another.')
            return before if after == before else self._store.put(after)

        return await self._change(patch)

    async def delete(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        *,
        preconditions: Mapping[str, str] | None = None,
        force: bool = False,
    ) -> None:
        """`force` changes nothing, as this machine cannot be lost to itself."""

        def delete() -> None:
            obj = self._store.require(resource, namespace, name, preconditions or {})
            if resource == PODS and not is_finished(obj):
                self._store.put(supervision.terminating(obj))
                return
            self._store.remove(obj)
            # A supervisor removes its job's pods itself, once they have stopped.
            if not supervision.charter_of(self._store, obj).exists():
                self._store.remove_dependents(obj)

        with suppress(NotFoundError):
            await self._change(delete)

    async def stop(self, namespace: str, name: str, why: str) -> None:
        """Fail a job now, and keep it for whoever waits. `why` goes on from its title: "was stopped ..."."""

        def stop() -> None:
            job = self._store.get(TRAINJOBS, namespace, name)
            if job and not supervision.has_ended(job):
                self._store.put(supervision.with_condition(job, "Failed", Reason.STOPPED, why))

        await self._change(stop)

    async def evict(self, namespace: str, pod: str, *, uid: str, grace_seconds: int) -> None:
        """Its job fails, as nothing restarts in place here. A pod that hangs need not sit out its grace period."""

        def evict() -> None:
            if not is_finished(obj := self._store.require(PODS, namespace, pod, {"uid": uid})):
                self._store.put(supervision.terminating(obj, within=grace_seconds))

        await self._change(evict)

    async def log(
        self,
        namespace: str,
        pod: str,
        container: str,
        *,
        follow: bool = False,
        since: str | None = None,
        tail: int | None = None,
    ) -> AsyncGenerator[bytes, None]:
        obj = await self._call(lambda: self._store.require(PODS, namespace, pod, {}))
        path = find_log(self._store.pod_folder(obj), obj, container)
        chunks = read_log(
            path, follow=follow, since=datetime.fromisoformat(since) if since else None, tail=tail
        )
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
        except FileNotFoundError as error:
            raise NotFoundError(f'pods "{pod}" not found') from error

    async def close(self) -> None:
        """Jobs carry on."""

    def _runtime_of(self, job: Object) -> Object:
        ref = dig(job, "spec", "runtimeRef", default={})
        resource = RUNTIMES if ref.get("kind") == RUNTIMES.kind else CLUSTER_RUNTIMES
        runtime = self._store.get(resource, job["metadata"]["namespace"], ref.get("name", ""))
        if runtime is None:
            raise RejectedError(
                f'TrainJob {name_of(job)} names the {resource.kind} "{ref.get("name")}", which the local '
                "backend does not have. Create it first."
            )
        return runtime

    async def _change(self, work: Callable[[], _T]) -> _T:
        def alone() -> _T:
            with self._store.changing():
                return work()

        return await self._call(alone)

    async def _call(self, work: Callable[[], _T]) -> _T:
        def truthfully() -> _T:
            supervision.settle_abandoned(self._store)
            return work()

        try:
            return await asyncio.to_thread(truthfully)
        except OSError as error:
            raise TrainerError(
                f"The local backend cannot use {self._store.home}: {error}. Fix that, or choose another folder."
            ) from error


def _fixed_part(obj: Object) -> list[object]:
    identity = [obj.get("kind"), *(dig(obj, "metadata", key) for key in ("name", "namespace", "uid"))]
    if obj.get("kind") in ("TrainJob", "Pod"):
        return [*identity, dig(obj, "spec", default={}) | {"suspend": None}]
    if obj.get("immutable"):
        return [*identity, *(obj.get(key) for key in ("data", "binaryData", "stringData"))]
    return identity
