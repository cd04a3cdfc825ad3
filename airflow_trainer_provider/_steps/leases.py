"""Keeps two jobs from writing one folder, also on a volume that grants every node the same lock.

A holder takes the kernel's lock, and keeps touching a file of its own beside the folder: its lease. Whoever
gets the lock and finds another's lease watches it, and goes on only if it is not touched any more. A task's later job
does not wait for an earlier one: it takes the lock and the lease away.
"""

import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .errors import TakenOver
from .files import content_key, make_shared_folder, touch, volume_time
from .generations import Generation, follows, own_generation
from .locks import lock, lock_file
from .reporting import say
from .room import passing_if_full

RUN_VARIABLE = "AIRFLOW_TRAINER_RUN"  # The same for every try and restart within one DAG run.
_BEAT_SECONDS = 1
_GLANCE_SECONDS = 3
_SILENCE_SECONDS = 90  # After which a job counts as dead. A busy volume can stall a live one for a while.
_REMINDER_SECONDS = 60


@dataclass(frozen=True)
class Lease:
    folder: Path
    file: Path

    def check(self) -> None:
        """Call before handing on what was written."""
        if _beat_of(self.file) is None:
            raise TakenOver(self.folder)


@contextmanager
def hold(folder: Path, *, give_up: Callable[[float], None] = lambda _: None) -> Iterator[Lease]:
    """Waits for a folder, which need not exist yet, and counts as a use of it.

    `give_up` is told the seconds waited so far, and may raise.
    """
    began = remind_at = time.monotonic()
    while True:
        _take_over(folder)
        with _attempt(folder, tidying=False) as lease:
            if lease:
                try:
                    touch(lock_file(folder))
                    yield lease
                finally:
                    with suppress(OSError):
                        os.utime(lock_file(folder))
                return
        give_up(time.monotonic() - began)
        if time.monotonic() >= remind_at:
            say(f"Waiting for {holder(folder)} to finish writing {folder}.")
            remind_at = time.monotonic() + _REMINDER_SECONDS
        time.sleep(random.uniform(0.1, 0.4))  # So that two that backed off together do not meet again.


@contextmanager
def hold_if_free(folder: Path) -> Iterator[bool]:
    """For tidying up, which is no use of the folder, and must work on a full volume."""
    with _attempt(folder, tidying=True) as lease:
        yield lease is not None


def holder(folder: Path) -> str:
    return next((_holder_of(lease) for lease in _leases(folder)), "another job")


def held_by_predecessor(folder: Path) -> bool:
    """Whether the holder is the pod that this one replaces, which has the same host name."""
    return any(_signature_of(lease) == _signature() for lease in _leases(folder))


def _take_over(folder: Path) -> None:
    """From an earlier job of this task. It may be frozen, and then keeps its lock on a file with no name."""
    make_shared_folder(folder.parent)
    for lease in _leases(folder):
        theirs = Generation.parse(_signature_of(lease).rpartition(" ")[2])
        if follows(theirs, own_generation()):
            raise TakenOver(folder)
        if follows(own_generation(), theirs):
            say(f"Taking {folder} over from {_holder_of(lease)}, which this one replaces.")
            lock_file(folder).unlink(missing_ok=True)
            lease.unlink(missing_ok=True)


@contextmanager
def _attempt(folder: Path, *, tidying: bool) -> Iterator[Lease | None]:
    with lock(folder, wait=False) as locked, ExitStack() as stack:
        if not locked or not all(_ended(lease, folder, tidying) for lease in _leases(folder)):
            yield None
            return
        mine = folder.with_name(f".{folder.name}.{_machine(folder)}-{uuid.uuid4().hex[:12]}.lease")
        stack.callback(mine.unlink, missing_ok=True)
        with passing_if_full() if tidying else nullcontext():
            touch(mine)
        with passing_if_full():
            mine.write_text(_signature())
        if set(_leases(folder)) - {mine}:  # Of two that came at once, at least one sees the other.
            yield None
            return
        released = threading.Event()
        stack.callback(released.set)
        beating = [mine] if tidying else [mine, lock_file(folder)]
        threading.Thread(target=_beat, args=[beating, released], daemon=True).start()
        yield Lease(folder, mine)


def _beat(files: list[Path], released: threading.Event) -> None:
    while not released.wait(_BEAT_SECONDS):
        for file in files:
            with suppress(OSError):
                os.utime(file)


def _ended(lease: Path, folder: Path, tidying: bool) -> bool:
    """Removes the lease of a job that has died. Call with the lock held."""
    if not _lock_proves_it_dead(lease, folder):
        if _beats_within(lease, _GLANCE_SECONDS):
            _warn(folder.parent)
            return False
        if (beat := _beat_of(lease)) is None:
            return True
        # Clocks may differ, so they only decide whether watching is worth the time.
        if tidying and volume_time(folder.parent) - beat < _SILENCE_SECONDS:
            return False
        say(f"Waiting {_SILENCE_SECONDS} seconds to be sure that {_holder_of(lease)} has left {folder}.")
        if _beats_within(lease, _SILENCE_SECONDS):
            return False
    lease.unlink(missing_ok=True)
    return True


def _lock_proves_it_dead(lease: Path, folder: Path) -> bool:
    """It does for a job on this machine, unless the volume grants even a lock that we hold."""
    with lock(folder, wait=False) as granted_twice:
        return not granted_twice and f".{_machine(folder)}-" in lease.name


def _beats_within(lease: Path, seconds: float) -> bool:
    first, deadline = _beat_of(lease), time.monotonic() + seconds
    while (beat := _beat_of(lease)) is not None and beat == first and time.monotonic() < deadline:
        time.sleep(0.1)
    return beat not in (None, first)


def _beat_of(lease: Path) -> float | None:
    try:
        with lease.open("rb") as stream:  # Opened, or NFS would answer from its cache.
            return os.fstat(stream.fileno()).st_mtime
    except PermissionError:  # It has only just been made, under a strict umask.
        return 0
    except FileNotFoundError:
        return None


@cache
def _warn(folder: Path) -> None:
    say(
        f"warning: The PVC's file locks do not reach across nodes: two jobs were granted one in {folder}. "
        "Steps still take turns, by heartbeat. Mount it without nolock (NFS) or with flock (Lustre)."
    )


def _leases(folder: Path) -> list[Path]:
    start = f".{folder.name}."
    names = os.listdir(folder.parent)  # noqa: PTH208 (a glob would read the name as a pattern)
    return [folder.with_name(name) for name in names if name.startswith(start) and name.endswith(".lease")]


def _machine(folder: Path) -> str:
    """The same for jobs that share a kernel and a mount, and so see each other's locks."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return content_key(
        boot.read_text() if boot.exists() else socket.gethostname(), folder.parent.stat().st_dev
    )


def _signature() -> str:
    parts = socket.gethostname(), os.environ.get(RUN_VARIABLE) or os.getpid(), own_generation()
    return " ".join(str(part) for part in parts if part)


def _signature_of(lease: Path) -> str:
    with suppress(OSError):
        return lease.read_text(errors="replace")
    return ""


def _holder_of(lease: Path) -> str:
    host = _signature_of(lease).partition(" ")[0]
    return f"the job on {host}" if host else "another job"
