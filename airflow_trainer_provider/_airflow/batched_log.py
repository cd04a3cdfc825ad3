"""Hands the lines of all triggers to Airflow's logging together.

A triggerer's supervisor queries its database several times whenever it is woken, and any one line wakes it.
"""

import asyncio
import contextvars
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from airflow_trainer_provider._cluster.status_log import Log

_HOLD_SECONDS = 1.0
_MOST_LINES = 100  # Writing more at once would hold up the event loop.


class BatchedLog:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._context = contextvars.copy_context()  # It tells Airflow whose log a line belongs in.
        self._batch = _batch_of(asyncio.get_running_loop())

    def info(self, message: str, /, *args: Any) -> None:
        self._batch.add(partial(self._context.run, self._log.info, message, *args))

    def warning(self, message: str, /, *args: Any) -> None:
        self.flush()
        self._log.warning(message, *args)

    def flush(self) -> None:
        self._batch.flush()


class _Batch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._writes: list[Callable[[], object]] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, write: Callable[[], object]) -> None:
        self._writes.append(write)
        if len(self._writes) >= _MOST_LINES:
            self.flush()
        elif not self._timer:
            self._timer = self._loop.call_later(_HOLD_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        writes, self._writes, self._timer = self._writes, [], None
        for write in writes:
            write()


_batch_of = lru_cache(maxsize=1)(_Batch)
