"""Keeps a job's view in XCom, where the Training tab reads it. No fault in here ends a wait."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from weakref import WeakSet

import yaml

from airflow_trainer_provider._airflow.secrets import masked, secrets_in
from airflow_trainer_provider._airflow.supervisor import ask
from airflow_trainer_provider._airflow.task_xcom import TaskXCom
from airflow_trainer_provider._airflow.tasks import is_supervised
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.wait_types import Outcome
from airflow_trainer_provider._lifecycle.demand import accelerators_asked
from airflow_trainer_provider._lifecycle.fields import uid_of
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.job_view import (
    FORMAT,
    MANIFEST_XCOM,
    VIEW_XCOM,
    JobView,
    clipped,
    pods_of,
    status_of,
)
from airflow_trainer_provider._lifecycle.progress_parsing import Reading, read_status
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import JobState
from airflow_trainer_provider._objects import Object, dig

_WRITE_SECONDS = 15.0
_PROGRESS_WRITES_A_SECOND = 2.0  # For all jobs together.
_MOST_PROGRESS_SECONDS = 120.0  # The page takes 5 minutes without progress for a quiet job.
_WARM_UP_SECONDS = 60.0
_CLOSE_SECONDS = 20.0
_CANCEL_SECONDS = 2.0
_MAX_MANIFEST = 32_000
_MAX_BACKLOG = 20_000

_closing: set[asyncio.Task[None]] = set()
_first_request: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}
_training: WeakSet["TabWriter"] = WeakSet()

log = logging.getLogger(__name__)


class TabWriter:
    """While nothing changes it holds no task, timer or thread."""

    def __init__(self, claim: Claim) -> None:
        self._attempt = claim.attempt
        self._xcom = TaskXCom.of(claim)
        # `dag.test()` takes its supervisor away during each call, so ours would fail the task's own.
        self._active = is_supervised()
        self._view: JobView | None = None
        # Until the view is read.
        self._backlog: deque[Callable[[JobView], None]] = deque(maxlen=_MAX_BACKLOG)
        self._status: Object | None = None
        self._trainer_status: Reading | None = None
        self._stalled_since: float | None = math.nan  # Unknown, as the stored view may show a stall.
        self._stored: Object | None = None
        self._pods: Callable[[], Object] | None = None
        self._shown_pods: Object | None = None
        self._changed = False
        self._is_news = False  # More has changed than the progress.
        self._next_look = self._written_at = 0.0
        self._writer: asyncio.Task[None] | None = None
        self._complained = False

    def submitted(self, job: Object, *, is_own_code: bool = True) -> None:
        if not self._active:
            return
        with self._harmless():
            named = {"kind": job["kind"], **{key: job["metadata"][key] for key in ("namespace", "name")}}
            manifest = {"format": FORMAT, "job": named, "yaml": _manifest_text(job)}
            self._xcom.put(MANIFEST_XCOM, manifest | ({} if is_own_code else {"is_own_code": False}))

    async def warm_up(self) -> None:
        """A triggerer's supervisor takes seconds over its first request, and reads no log line meanwhile.

        Logging would then block the event loop, so one writer makes that request and all wait for it.
        """
        if self._active:
            loop = asyncio.get_running_loop()
            if loop not in _first_request:
                _first_request[loop] = asyncio.create_task(self._try_reading())
            await asyncio.wait([_first_request[loop]], timeout=_WARM_UP_SECONDS)

    def saw(
        self, state: JobState, history: JobHistory, snapshot: Snapshot | None, position: int | None
    ) -> None:
        if not self._active:
            return
        with self._harmless():
            now, status = time.time(), status_of(state, history, position)
            if snapshot:
                status["uid"] = uid_of(snapshot.job)
            if snapshot and (asked := accelerators_asked(state, snapshot)):
                status["asked"] = asked
            if status != self._status:
                self._status = status
                self._note(lambda view: view.see(state, status, now))
            if snapshot:
                self._pods = partial(pods_of, state, snapshot)
                self._start_writing()
            if snapshot and (reading := read_status(snapshot.job)) and reading != self._trainer_status:
                self._trainer_status = reading
                self._progress(reading, "")

    def heard(self, reading: Reading, speaker: str) -> None:
        if self._active and speaker.startswith("rank "):
            with self._harmless():
                self._progress(reading, speaker)

    def stalled(self, since: float | None) -> None:
        if self._active and since != self._stalled_since:
            self._stalled_since, now = since, time.time()
            with self._harmless():
                self._note(lambda view: view.stall(since, now))

    def restarted(self, number: int, why: str) -> None:
        if self._active:
            now = time.time()
            with self._harmless():
                self._note(lambda view: view.restart(number, why, now))

    def missed(self, speakers: Collection[str]) -> None:
        if self._active and speakers:
            with self._harmless():
                self._note(lambda view: view.miss(speakers))

    async def close(self, outcome: Outcome | None) -> None:
        if not self._active:
            return
        self._active = False
        if self._writer:
            self._writer.cancel()
        _training.discard(self)
        self._look_at_pods()
        if outcome and not outcome.replaceable:
            now = time.time()
            with self._harmless():
                self._note(lambda view: view.end(_ending(outcome), now))
        if self._changed or self._writer:
            # A triggerer's first XCom takes it many seconds. The write then goes on, and the task does too.
            _closing.add(last := asyncio.create_task(self._try_writing(is_last=True)))
            last.add_done_callback(_closing.discard)
            await asyncio.wait([last], timeout=_CLOSE_SECONDS if outcome else _CANCEL_SECONDS)

    def ended(self, outcome: Outcome) -> Object | None:
        """The job's last view. If the waiter could not write that, it is written now. Blocks."""
        with self._harmless():
            view = JobView.resume(self._xcom.get(VIEW_XCOM), self._attempt)
            if "error" not in view.status:
                job = {key: getattr(outcome.job, key) for key in ("kind", "namespace", "name")}
                ending = {"job": job, "message": "", "queue": outcome.queue, **_ending(outcome)}
                view.end(masked(ending), time.time())
                if view.training.heard_at is not None:
                    view.status["is_cut_short"] = True
                self._xcom.put(VIEW_XCOM, view.to_dict())
            return view.to_dict()
        return None

    def _progress(self, reading: Reading, speaker: str) -> None:
        now, is_first = time.time(), self not in _training
        _training.add(self)
        self._note(lambda view: view.training.add(reading, speaker, now), is_news=is_first)

    def _note(self, change: Callable[[JobView], None], *, is_news: bool = True) -> None:
        if self._view:
            change(self._view)
        else:
            self._backlog.append(change)
        self._changed = True
        self._is_news |= is_news
        self._start_writing()

    def _start_writing(self) -> None:
        if self._active and not self._writer:
            self._writer = asyncio.create_task(self._keep_writing())

    async def _keep_writing(self) -> None:
        while self._changed or self._pods:
            await asyncio.sleep(self._next_look - time.monotonic())
            async with _turn(asyncio.get_running_loop()):
                self._look_at_pods()
                is_due = time.monotonic() - self._written_at >= _progress_seconds()
                if self._is_news or (self._changed and is_due):
                    await self._try_writing(is_last=False)
            # On a whole second, when the jobs' lines wake the supervisor anyway.
            self._next_look = math.floor(time.monotonic() + _WRITE_SECONDS)
        self._writer = None

    def _look_at_pods(self) -> None:
        """Only before a write, as a job of many pods has many events and its table takes long to make."""
        make, self._pods = self._pods, None
        with self._harmless():
            if make and (pods := make()) != self._shown_pods:
                self._shown_pods = pods
                self._note(lambda view: view.status.update(pods))

    async def _try_reading(self) -> None:
        with self._harmless():
            await ask(self._xcom.get, MANIFEST_XCOM)

    async def _try_writing(self, *, is_last: bool) -> None:
        with self._harmless():
            try:
                await self._write(is_last)
            except Exception:
                self._changed = self._is_news = True
                raise

    async def _write(self, is_last: bool) -> None:
        if not self._view:
            self._stored = await ask(self._xcom.get, VIEW_XCOM)
            self._view = JobView.resume(self._stored, self._attempt)
        while self._backlog:
            self._backlog.popleft()(self._view)
        self._changed = self._is_news = False
        self._written_at = time.monotonic()
        await ask(self._store, self._view.to_dict(), is_last)

    def _store(self, shown: Object, is_last: bool) -> None:
        if shown == self._stored or not (is_last or self._active):
            return
        # A task that was cleared is on its next try before this one's waiter is cancelled.
        if is_last and dig(self._xcom.get(VIEW_XCOM), "attempt", default="") > self._attempt:
            return
        self._xcom.put(VIEW_XCOM, shown | {"status": masked(shown["status"])})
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


def _progress_seconds() -> float:
    """How long mere progress waits. A write costs the triggerer as much as dozens of log lines."""
    return min(len(_training) / _PROGRESS_WRITES_A_SECOND, _MOST_PROGRESS_SECONDS)


def _ending(outcome: Outcome) -> Object:
    return {
        "phase": "failed" if outcome.error else outcome.phase,
        "reason": outcome.reason,
        "blocked": False,
        "error": outcome.error and clipped(outcome.error),
        "queued_seconds": outcome.queued_seconds,
        "run_seconds": outcome.run_seconds,
        "evictions": outcome.evictions,
        "restarts": outcome.restarts,
        "accelerator_seconds": outcome.accelerator_seconds,
        "lost_accelerator_seconds": outcome.lost_accelerator_seconds,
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
        yaml.safe_dump(masked(shown), sort_keys=False, allow_unicode=True, width=120), _MAX_MANIFEST
    )
