"""Holds a job's output for a moment, so that the lines of all jobs reach Airflow's logging together.

A triggerer's supervisor queries its database several times whenever a line wakes it, and again for every 4 KB.
"""

import asyncio
import math
from typing import Any
from weakref import WeakSet

from airflow_trainer_provider._cluster.status_log import Log

_RECORDS_A_SECOND = 20  # For all jobs together. Each record brings 300 bytes of its own.
_LONGEST_HOLD = 15.0
_MOST_HELD = 8192  # Characters.

_printing: WeakSet["BatchedLog"] = WeakSet()


class BatchedLog:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._lines: list[str] = []
        self._size = 0
        self._timer: asyncio.TimerHandle | None = None

    def info(self, message: str, /, *args: Any) -> None:
        self.flush()
        self._log.info(message, *args)

    def warning(self, message: str, /, *args: Any) -> None:
        self.flush()
        self._log.warning(message, *args)

    def hold(self, line: str) -> None:
        self._lines.append(line)
        self._size += len(line) + 1
        if self._size >= _MOST_HELD:
            self.flush()
        elif not self._timer:
            _printing.add(self)
            loop, seconds = asyncio.get_running_loop(), min(len(_printing) / _RECORDS_A_SECOND, _LONGEST_HOLD)
            # On a whole second, as for every other job.
            self._timer = loop.call_at(math.floor(loop.time() + max(seconds, 1)), self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        lines, self._lines, self._size, self._timer = self._lines, [], 0, None
        is_crowded = len(_printing) > _RECORDS_A_SECOND
        for record in ["\n".join(lines)] if lines and is_crowded else lines:
            self._log.info("%s", record)

    def close(self) -> None:
        self.flush()
        _printing.discard(self)
