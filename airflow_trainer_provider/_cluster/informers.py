"""Background tasks that each keep one view of the cluster current for any number of waiters."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from contextlib import aclosing, suppress
from typing import NoReturn

from airflow_trainer_provider._cluster.api import (
    HIDDEN,
    Api,
    ExpiredError,
    ForbiddenError,
    NotFoundError,
    UnauthorizedError,
    UnavailableError,
    served_version,
)
from airflow_trainer_provider._cluster.resources import PENDING_WORKLOADS, PODS, Resource
from airflow_trainer_provider._cluster.retries import DENIED_PAUSE, pauses
from airflow_trainer_provider._lifecycle.pods import in_trouble
from airflow_trainer_provider._lifecycle.queueing import position_range
from airflow_trainer_provider._lifecycle.snapshot import slim
from airflow_trainer_provider._objects import Object, labels_of, name_of

_POLL_SECONDS = 10.0  # Where `watch` is forbidden.
_LOCAL_POLL_SECONDS = 0.25
_POSITION_SECONDS = 30.0
_POSITION_PAGE = 1000
_MOST_GLIMPSES = 256
# A large job's pods change together, and each look costs by their number. So one look serves many changes.
_CROWD = 16
_CROWD_SECONDS_EACH = 0.002
_LONGEST_CROWD_SECONDS = 1.0

DENIALS = (*HIDDEN, UnauthorizedError)


class Listener(asyncio.Event):
    """A pod may fail and be gone between two looks, so it also holds each one that was in trouble."""

    def __init__(self) -> None:
        super().__init__()
        self.glimpses: deque[Object] = deque(maxlen=_MOST_GLIMPSES)


class Feed(ABC):
    """Listeners name a key, and their event is set when anything under that key changes."""

    def __init__(self) -> None:
        self.listeners: dict[str, set[Listener]] = {}

    def listen(self, key: str, changed: Listener) -> None:
        self.listeners.setdefault(key, set()).add(changed)

    def ignore(self, key: str, changed: Listener) -> None:
        self.listeners[key].discard(changed)
        if not self.listeners[key]:
            del self.listeners[key]

    def _notify(self, keys: Iterable[str]) -> None:
        for key in keys:
            for changed in self.listeners.get(key, ()):
                changed.set()

    @abstractmethod
    async def run(self) -> NoReturn: ...


class Informer(Feed):
    """One resource in one namespace, listed then watched, keyed by a label's value or else by name."""

    def __init__(self, api: Api, resource: Resource, namespace: str, label: str) -> None:
        super().__init__()
        self._api, self._resource, self._namespace, self._label = api, resource, namespace, label
        self._objects: dict[str, dict[str, Object]] = {}
        self._departed: dict[str, Object] = {}
        self._gathering: set[str] = set()  # Keys with changes that are yet to be announced.
        self._version = ""
        self.listed = False
        self.error: Exception | None = None  # Why its copy is stale or empty.

    def objects(self, key: str) -> list[Object]:
        return list(self._objects.get(key, {}).values())

    def departed(self, key: str) -> Object | None:
        """The last state of what was deleted under `key` while somebody listened."""
        return self._departed.get(key)

    def ignore(self, key: str, changed: Listener) -> None:
        super().ignore(key, changed)
        if key not in self.listeners:
            self._departed.pop(key, None)

    async def run(self) -> NoReturn:
        backoff = pauses()
        while True:
            began = time.monotonic()
            try:
                await self._follow()
                pause = 0.0
            except ExpiredError:
                self._version, pause = "", 0.0
            except Exception as error:
                pause = self._setback(error, began)
            if time.monotonic() - began > 1:
                backoff = pauses()
            await asyncio.sleep(max(pause, next(backoff)) if self.error else max(pause, 0.1))

    def _setback(self, error: Exception, began: float) -> float:
        """Note a failure, and say how long to keep away."""
        if not isinstance(error, UnavailableError) or isinstance(error, DENIALS):
            # A restarting API server denies everything for a moment, so a first denial is soon checked again.
            pause = DENIED_PAUSE if isinstance(self.error, DENIALS) else 2.0
        elif self._version and time.monotonic() - began > 2:
            return 0.0  # Proxies cut long connections all the time: just resume.
        else:
            pause = error.retry_after
        self._version = ""
        self._report(error)
        return pause

    def _report(self, error: Exception | None) -> None:
        if type(error) is not type(self.error):
            self._notify(self.listeners)
        self.error = error

    async def _follow(self) -> None:
        if not self._version:
            await self._list()
        events = self._api.watch(self._resource, self._namespace, since=self._version, labels=self._label)
        try:
            async with aclosing(events):
                async for change, obj in events:
                    self._version = obj["metadata"]["resourceVersion"]
                    if change != "BOOKMARK":
                        self._apply(change, slim(obj))
                    await asyncio.sleep(0)  # A burst of events must not hold up the event loop.
        except HIDDEN as error:
            self._version = ""
            await asyncio.sleep(_POLL_SECONDS if isinstance(error, ForbiddenError) else _LOCAL_POLL_SECONDS)

    async def _list(self) -> None:
        fresh: dict[str, dict[str, Object]] = {}
        version = ""
        async for page, version in self._api.pages(self._resource, self._namespace, labels=self._label):  # noqa: B007
            for obj in page:
                fresh.setdefault(self._key(obj), {})[name_of(obj)] = slim(obj)
        self._notify(
            key for key in self.listeners if not self.listed or fresh.get(key) != self._objects.get(key)
        )
        self._objects, self._version, self.listed = fresh, version, True
        self._report(None)

    def _apply(self, change: str, obj: Object) -> None:
        key = self._key(obj)
        group = self._objects.setdefault(key, {})
        if change == "DELETED":
            group.pop(name_of(obj), None)
            if key in self.listeners:
                self._departed[key] = obj
        else:
            group[name_of(obj)] = obj
        if not group:
            del self._objects[key]
        if self._resource == PODS and key in self.listeners and in_trouble(obj):
            for listener in self.listeners[key]:
                listener.glimpses.append(obj)
        if len(group) < _CROWD:
            self._notify([key])
        elif key in self.listeners and key not in self._gathering:
            self._gathering.add(key)
            delay = min(len(group) * _CROWD_SECONDS_EACH, _LONGEST_CROWD_SECONDS)
            asyncio.get_running_loop().call_later(delay, self._announce, key)

    def _announce(self, key: str) -> None:
        self._gathering.remove(key)
        self._notify([key])

    def _key(self, obj: Object) -> str:
        return labels_of(obj).get(self._label, "") if self._label else name_of(obj)


class QueuePositions(Feed):
    """Each pending Workload's place in one LocalQueue, from 1. Empty where Kueue does not tell."""

    def __init__(self, api: Api, namespace: str, queue: str) -> None:
        super().__init__()
        self._api, self._namespace, self._queue = api, namespace, queue
        self._newcomer = asyncio.Event()
        self.positions: dict[str, int] = {}
        self.error: Exception | None = None

    def listen(self, key: str, changed: Listener) -> None:
        super().listen(key, changed)
        if key not in self.positions:
            self._newcomer.set()

    async def run(self) -> NoReturn:
        while True:
            self._newcomer.clear()
            with suppress(UnavailableError):
                await self._refresh()
            await asyncio.sleep(2)  # Newcomers come in crowds.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._newcomer.wait(), _POSITION_SECONDS)

    async def _refresh(self) -> None:
        try:
            fresh, error = await queue_positions(self._api, self._namespace, self._queue), None
        except (*HIDDEN, NotFoundError) as refusal:
            fresh, error = {}, refusal
        if type(error) is not type(self.error):
            self._notify(self.listeners)
        self._notify(
            key
            for key in self.listeners
            if position_range(fresh.get(key)) != position_range(self.positions.get(key))
        )
        self.positions, self.error = fresh, error


async def queue_positions(api: Api, namespace: str, queue: str) -> dict[str, int]:
    version = await served_version(api, PENDING_WORKLOADS)
    path = f"/apis/{PENDING_WORKLOADS.group}/{version}/namespaces/{namespace}/localqueues/{queue}/pendingworkloads"
    positions: dict[str, int] = {}
    offset = 0
    while True:
        items = (await api.read(f"{path}?limit={_POSITION_PAGE}&offset={offset}")).get("items") or []
        positions |= {name_of(item): item["positionInLocalQueue"] + 1 for item in items}
        if len(items) < _POSITION_PAGE:
            return positions
        offset += _POSITION_PAGE
