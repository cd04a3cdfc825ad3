"""Says what a training does between its steps, so that a slow save or evaluation is not taken for a stall.

An activity is announced again only when it has advanced: one that hangs must fall silent.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar

from .reporting import say

Activity = Literal["saving", "evaluating"]
Item = TypeVar("Item")

_REPEAT_SECONDS = 5


def announce(activity: Activity) -> None:
    if os.environ.get("RANK", "0") == "0":
        say(json.dumps({"airflow_trainer": 1, "activity": activity}))


def announcing_each(activity: Activity, items: Iterable[Item]) -> Iterator[Item]:
    announced = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - announced >= _REPEAT_SECONDS:
            announce(activity)
            announced = time.monotonic()


@contextmanager
def announcing(activity: Activity, done: Callable[[], int]) -> Iterator[None]:
    """For work that we cannot step through. `done` measures how far it is."""
    ended = threading.Event()

    def repeat() -> None:
        before = 0
        while not ended.wait(_REPEAT_SECONDS):
            with suppress(OSError):
                if (now := done()) > before and not ended.is_set():
                    announce(activity)
                before = now

    announce(activity)
    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*"))


def megabytes_moved() -> int:
    """That this process has read or written."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return sum(int(counts[name]) for name in ("rchar", "wchar", "read_bytes")) >> 20
