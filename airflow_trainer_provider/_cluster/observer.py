"""Gives each waiter a live view of its job, out of watches that they all share."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Hashable, Sequence
from typing import Any, Self, TypeVar, cast

from airflow_trainer_provider._cluster.api import HIDDEN, Api
from airflow_trainer_provider._cluster.informers import Feed, Informer, Listener, QueuePositions
from airflow_trainer_provider._cluster.jobs import JobRef, Source, sources_of
from airflow_trainer_provider._lifecycle.pods import Roster
from airflow_trainer_provider._lifecycle.snapshot import Snapshot, gather
from airflow_trainer_provider._objects import Object

F = TypeVar("F", bound=Feed)

_SWEEP_SECONDS = 60.0


class Observer:
    """Starts each feed on first use, and stops it a while after its last."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self._feeds: dict[Hashable, tuple[Feed, asyncio.Task[None]]] = {}
        self._errands: set[asyncio.Task[Any]] = set()
        self._turnstile = asyncio.Lock()
        self._sweeper = _background(self._sweep)

    def informer(self, namespace: str, source: Source) -> Informer:
        key = (namespace, source.resource.kind, source.label)
        return self._feed(key, lambda: Informer(self.api, source.resource, namespace, source.label))

    def positions(self, namespace: str, queue: str) -> QueuePositions:
        return self._feed((namespace, queue), lambda: QueuePositions(self.api, namespace, queue))

    async def take_turn(self) -> None:
        """Let waiters through one at a time, or a change that wakes 1,000 of them would stall the event loop."""
        async with self._turnstile:
            await asyncio.sleep(0)

    def see_through(self, errand: Coroutine[Any, Any, object]) -> None:
        """Finish something short on behalf of a waiter that has gone."""
        self._errands.add(task := asyncio.create_task(errand))
        task.add_done_callback(self._errands.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._errands, return_exceptions=True)
        tasks = [self._sweeper, *(task for _, task in self._feeds.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _feed(self, key: Hashable, make: Callable[[], F]) -> F:
        if key not in self._feeds:
            feed = make()
            self._feeds[key] = feed, _background(feed.run)
        return cast("F", self._feeds[key][0])

    async def _sweep(self) -> None:
        idle: set[Hashable] = set()
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            was_idle, idle = idle, {key for key, (feed, _) in self._feeds.items() if not feed.listeners}
            for key in idle & was_idle:
                self._feeds.pop(key)[1].cancel()


def _background(work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
    # In an empty context, or its log lines would go to the task that happened to start it.
    return asyncio.create_task(work(), context=contextvars.Context())


class JobWatch:
    """One job as the shared watches last saw it. `changed` is set when that may be out of date."""

    def __init__(self, observer: Observer, ref: JobRef) -> None:
        self.changed = Listener()
        self._observer, self._ref = observer, ref
        self._jobs = observer.informer(ref.namespace, Source(ref.resource, "", ref.name))
        self._roster = Roster()
        self._parts: list[tuple[Source, Informer]] = []
        self._queue: tuple[QueuePositions, str] | None = None
        self._listening: set[tuple[Feed, str]] = set()

    def __enter__(self) -> Self:
        self._listen()
        return self

    def __exit__(self, *_: object) -> None:
        for feed, key in self._listening:
            feed.ignore(key, self.changed)

    def refresh(self) -> bool:
        """Take note of what changed, and say whether every watch has reported yet."""
        self.changed.clear()
        if job := self._job():
            self._parts = [(s, self._observer.informer(self._ref.namespace, s)) for s in sources_of(job)]
            self._listen()
        return self._jobs.listed and all(informer.listed or informer.error for _, informer in self._parts)

    def snapshot(self, events: Sequence[Object] = (), *, departed: bool = False) -> Snapshot | None:
        """With `departed`, a job that has been deleted is given as it last was."""
        if not (job := self._job(departed)):
            return None
        unseen = frozenset(source.resource.kind for source, informer in self._parts if _blind(informer))
        parts = [
            obj
            for source, informer in self._parts
            if not _blind(informer)
            for obj in informer.objects(source.value)
        ]
        return gather(job, [*parts, *events], unseen, self.changed.glimpses, self._roster)

    def forget(self, snapshot: Snapshot | None) -> None:
        """Drop the glimpses that have been judged."""
        glimpses, judged = self.changed.glimpses, set(map(id, snapshot.glimpses if snapshot else ()))
        rest = [pod for pod in glimpses if id(pod) not in judged]
        glimpses.clear()
        glimpses.extend(rest)

    def position(self, queue: str | None, workload: str | None) -> int | None:
        """The Workload's place in its queue, which is followed until this is called without one."""
        self._queue = (
            (self._observer.positions(self._ref.namespace, queue), workload) if queue and workload else None
        )
        self._listen()
        return self._queue[0].positions.get(self._queue[1]) if self._queue else None

    @property
    def error(self) -> Exception | None:
        """Why the job itself cannot be watched."""
        return self._jobs.error

    def lesser_errors(self) -> list[Exception]:
        """Why some of its parts cannot."""
        errors = [informer.error for _, informer in self._parts] + [
            self._queue[0].error if self._queue else None
        ]
        return [error for error in errors if error]

    def _job(self, departed: bool = False) -> Object | None:
        jobs = [
            *self._jobs.objects(self._ref.name),
            self._jobs.departed(self._ref.name) if departed else None,
        ]
        return next((job for job in jobs if job and self._ref.matches(job)), None)

    def _listen(self) -> None:
        wanted: set[tuple[Feed, str]] = {(self._jobs, self._ref.name)}
        wanted |= {(informer, source.value) for source, informer in self._parts}
        wanted |= {self._queue} if self._queue else set()
        for feed, key in wanted - self._listening:
            feed.listen(key, self.changed)
        for feed, key in self._listening - wanted:
            feed.ignore(key, self.changed)
        self._listening = wanted


def _blind(informer: Informer) -> bool:
    return not informer.listed or isinstance(informer.error, HIDDEN)
