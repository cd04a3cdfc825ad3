"""Keeps a job's view in XCom, where the Training tab reads it. No fault in here ends a wait."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import yaml

from airflow_trainer_provider._airflow.compat import redact
from airflow_trainer_provider._airflow.secrets import secrets_in
from airflow_trainer_provider._airflow.supervisor import ask
from airflow_trainer_provider._airflow.tasks import is_supervised
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.wait_types import Outcome
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.job_view import (
    FORMAT,
    MANIFEST_XCOM,
    VIEW_XCOM,
    JobView,
    clipped,
    status_of,
)
from airflow_trainer_provider._lifecycle.pods import current
from airflow_trainer_provider._lifecycle.progress_parsing import Reading, read_line, read_status
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import JobState
from airflow_trainer_provider._manifests.quantities import accelerators
from airflow_trainer_provider._objects import Object, dig

_WRITE_SECONDS = 15.0
_CLOSE_SECONDS = 20.0
_CANCEL_SECONDS = 2.0
_MAX_MANIFEST = 32_000
_MAX_BACKLOG = 20_000

_closing: set[asyncio.Task[None]] = set()

log = logging.getLogger(__name__)


class TaskXCom:
    """A task's XCom in Airflow's own database, since a custom backend may keep a file for each write. Blocks."""

    def __init__(self, dag_id: str, run_id: str, task_id: str, map_index: int) -> None:
        self._task: Object = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}

    def get(self, key: str) -> Any:
        from airflow.sdk.bases.xcom import BaseXCom

        return BaseXCom.get_one(key=key, **self._task)

    def put(self, key: str, value: Object) -> None:
        from airflow.sdk.bases.xcom import BaseXCom

        BaseXCom.set(key, value, **self._task)


class TabWriter:
    """While nothing changes it holds no task, timer or thread."""

    def __init__(self, claim: Claim) -> None:
        self._attempt = claim.attempt
        self._xcom = TaskXCom(claim.dag_id, claim.run_id, claim.task_id, claim.map_index)
        # `dag.test()` takes its supervisor away during each call, so ours would fail the task's own.
        self._active = is_supervised()
        self._view: JobView | None = None
        # Until the view is read.
        self._backlog: deque[Callable[[JobView], None]] = deque(maxlen=_MAX_BACKLOG)
        self._status: Object | None = None
        self._trainer_status: Reading | None = None
        self._accelerators = 0
        self._stored: Object | None = None
        self._changed = False
        self._next_write = 0.0
        self._writer: asyncio.Task[None] | None = None
        self._complained = False

    def submitted(self, job: Object) -> None:
        if not self._active:
            return
        with self._harmless():
            named = {"kind": job["kind"], **{key: job["metadata"][key] for key in ("namespace", "name")}}
            self._xcom.put(MANIFEST_XCOM, {"format": FORMAT, "job": named, "yaml": _manifest_text(job)})

    def saw(
        self, state: JobState, history: JobHistory, snapshot: Snapshot | None, position: int | None
    ) -> None:
        if not self._active:
            return
        with self._harmless():
            now, status = time.time(), status_of(state, history, snapshot, position)
            self._accelerators = max(self._accelerators, _accelerators(snapshot) if snapshot else 0)
            if self._accelerators:
                status["accelerators"] = self._accelerators
            if status != self._status:
                self._status = status
                self._note(lambda view: view.see(state, status, now))
            if snapshot and (reading := read_status(snapshot.job)) and reading != self._trainer_status:
                self._trainer_status = reading
                self._note(lambda view: view.training.add(reading, "", now))

    def heard(self, reading: Reading | str, speaker: str = "") -> None:
        if isinstance(reading, str):
            speaker, _, text = reading[1:].partition("] ")
            return self.heard(found, speaker) if (found := read_line(text)) else None
        if self._active and speaker.startswith("rank "):
            now = time.time()
            with self._harmless():
                self._note(lambda view: view.training.add(reading, speaker, now))
        return None

    async def close(self, outcome: Outcome | None) -> None:
        if not self._active:
            return
        self._active = False
        if self._writer:
            self._writer.cancel()
        if outcome and not outcome.replaceable:
            now = time.time()
            with self._harmless():
                self._note(lambda view: view.end(_ending(outcome), now))
        if self._changed:
            # A triggerer's first XCom takes it many seconds. The write then goes on, and the task does too.
            _closing.add(last := asyncio.create_task(self._try_writing(is_last=True)))
            last.add_done_callback(_closing.discard)
            await asyncio.wait([last], timeout=_CLOSE_SECONDS if outcome else _CANCEL_SECONDS)

    def ended(self, outcome: Outcome) -> Object:
        """The job's last status. If the waiter could not write that, it is written now. Blocks."""
        with self._harmless():
            view = JobView.resume(self._xcom.get(VIEW_XCOM), self._attempt)
            if "error" not in view.status:
                job = {key: getattr(outcome.job, key) for key in ("kind", "namespace", "name")}
                view.end(_masked({"job": job, "message": "", **_ending(outcome)}), time.time())
                self._xcom.put(VIEW_XCOM, view.to_dict())
            return view.status
        return {}

    def _note(self, change: Callable[[JobView], None]) -> None:
        if self._view:
            change(self._view)
        else:
            self._backlog.append(change)
        self._changed = True
        if self._active and not self._writer:
            self._writer = asyncio.create_task(self._keep_writing())

    async def _keep_writing(self) -> None:
        while self._changed:
            await asyncio.sleep(self._next_write - time.monotonic())
            async with _turn(asyncio.get_running_loop()):
                await self._try_writing(is_last=False)
            self._next_write = time.monotonic() + _WRITE_SECONDS
        self._writer = None

    async def _try_writing(self, *, is_last: bool) -> None:
        with self._harmless():
            await self._write(is_last)

    async def _write(self, is_last: bool) -> None:
        if not self._view:
            self._stored = await ask(self._xcom.get, VIEW_XCOM)
            self._view = JobView.resume(self._stored, self._attempt)
        while self._backlog:
            self._backlog.popleft()(self._view)
        shown = self._view.to_dict()
        await ask(self._store, shown, is_last)
        self._changed = shown != self._view.to_dict()

    def _store(self, shown: Object, is_last: bool) -> None:
        if shown == self._stored or not (is_last or self._active):
            return
        # A task that was cleared is on its next try before this one's waiter is cancelled.
        if is_last and dig(self._xcom.get(VIEW_XCOM), "attempt", default="") > self._attempt:
            return
        self._xcom.put(VIEW_XCOM, shown | {"status": _masked(shown["status"])})
        self._stored = shown

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if not self._complained:
                log.warning("The Training tab may be out of date. The job is not affected.", exc_info=True)
            self._complained = True


@lru_cache(maxsize=1)
def _turn(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    """Routine writes take turns, so that a job's last word or its stop does not queue behind 1,000 of them."""
    return asyncio.Lock()


def _accelerators(snapshot: Snapshot) -> int:
    per_rank = {pod.rank: pod.obj for pod in current(snapshot) if pod.rank is not None}
    containers = (each for pod in per_rank.values() for each in dig(pod, "spec", "containers", default=()))
    return sum(accelerators(container.get("resources") or {}) for container in containers)


def _ending(outcome: Outcome) -> Object:
    return {
        "phase": "failed" if outcome.error else outcome.phase,
        "reason": outcome.reason,
        "blocked": False,
        "error": outcome.error and clipped(outcome.error),
        "queued_seconds": outcome.queued_seconds,
        "run_seconds": outcome.run_seconds,
        "evictions": outcome.evictions,
        "restarts": getattr(outcome, "restarts", 0),
    }


def _manifest_text(job: Object) -> str:
    metadata = {key: job["metadata"].get(key) for key in ("name", "namespace", "labels")}
    shown = {
        "apiVersion": job["apiVersion"],
        "kind": job["kind"],
        "metadata": metadata,
        "spec": job.get("spec"),
    }
    shown = Mask(secrets_in(shown)).value(shown)
    return clipped(
        yaml.safe_dump(_masked(shown), sort_keys=False, allow_unicode=True, width=120), _MAX_MANIFEST
    )


def _masked(value: Any, name: str | None = None) -> Any:
    """Hide what Airflow hides in a log, at any depth, and variables with names like a secret's."""
    if isinstance(value, dict):
        return {
            key: _masked(each, value.get("name") if key == "value" else None) for key, each in value.items()
        }
    if isinstance(value, list):
        return [_masked(each) for each in value]
    return redact(value, name) if isinstance(value, str) else value
