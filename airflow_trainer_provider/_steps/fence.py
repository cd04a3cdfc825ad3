"""Keeps a job that has been taken over from out of a training's folder, at whatever moment it was frozen.

The framework saves in a folder of the job's own. A checkpoint enters or leaves the training's folder only by a
rename through the job's gate, an empty folder that is made once. The next job removes that gate, so the volume
itself refuses the earlier job's renames. A mere check could be followed by a freeze, and then by the write.
"""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .errors import StepError, TakenOver
from .files import make_shared_folder
from .generations import Generation, follows, own_generation
from .reporting import RESULT_VARIABLE, report_error, say
from .room import passing_if_full

_WATCH_SECONDS = 1
_GATE = "gate"


@dataclass
class Fence:
    home: Path
    _is_gateless: bool = False  # On a full volume, where a job can still remove and look up.

    @property
    def own(self) -> Path:
        """Every node of a job knows this name. As a draft, it is cleared away if the job dies."""
        return self.home.with_name(f".{self.home.name}.{own_generation() or 'job'}.draft")

    @contextmanager
    def raised(self, check: Callable[[], None]) -> Iterator[None]:
        """Shuts every earlier job out. `check` raises TakenOver unless the training's folder is still held."""
        earlier = self._jobs()
        check()  # So none of those is a later job's.
        for folder in earlier:
            _shut(folder)
        self._is_gateless = True
        with passing_if_full():
            make_shared_folder(self.own / _GATE)
            self._is_gateless = False
        try:
            check()  # So a later job will find this gate.
            with self.watched(check):
                yield
        except Exception:
            check()  # The likely cause, if files have gone.
            raise
        finally:
            with suppress(TakenOver):
                check()  # Or the name may be another job's by now.
                _shut(self.own)

    def move(self, source: Path, target: Path) -> None:
        with self._gate() as gate:
            (source.rename(gate) if gate else source).replace(target)

    def remove(self, folder: Path) -> None:
        with self._gate() as gate:
            shutil.rmtree(folder.rename(gate) if gate else folder)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """For the first node. After a takeover anything may fail, as files have gone."""
        try:
            yield
        except StepError:
            raise
        except Exception:
            if self._is_gateless or (self.own / _GATE).exists():
                raise
            raise TakenOver(self.home) from None

    @contextmanager
    def watched(self, check: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Ends this process and all that it started once a later job has come, or `check` raises TakenOver."""
        left, ending = threading.Event(), threading.Lock()
        result = os.environ.get(
            RESULT_VARIABLE, ""
        )  # While a script runs, the variable names the script's file.

        def watch() -> None:
            try:
                while not left.wait(_WATCH_SECONDS):
                    with suppress(OSError):
                        check()
                        if any(follows(_generation_of(job), own_generation()) for job in self._jobs()):
                            raise TakenOver(self.home)
            except TakenOver as error:
                with ending:
                    if not left.is_set():
                        _abort(str(error), result)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            with ending:  # Or both threads would write the pod's result.
                left.set()

    @contextmanager
    def _gate(self) -> Iterator[Path | None]:
        with self.explaining():
            yield None if self._is_gateless else self.own / _GATE / uuid.uuid4().hex

    def _jobs(self) -> list[Path]:
        return list(self.home.parent.glob(f".{self.home.name}.*.draft"))


def _generation_of(job: Path) -> Generation | None:
    return Generation.parse(job.suffixes[-2][1:])


def _shut(job: Path) -> None:
    """The gate goes first, so that no checkpoint passes it once some of its files have gone."""
    with suppress(FileNotFoundError):
        shut = (job / _GATE).rename(job / uuid.uuid4().hex)
        shutil.rmtree(shut, ignore_errors=True)  # An NFS client may still know it by its handle.
    shutil.rmtree(job, ignore_errors=True)


def _abort(message: str, result: str) -> None:
    """At once: ranks that wait for lost peers would hold their accelerators, and have nothing to save."""
    os.environ[RESULT_VARIABLE] = result
    with suppress(OSError):  # Nothing may read the log any more.
        report_error(message, bad_input=False)
        say(f"error: {message}")
    for pid in _descendants():
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    os._exit(1)


def _descendants() -> list[int]:
    parents = {}
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(status.parent.name)] = int(status.read_bytes().rpartition(b")")[2].split()[1])
    family = [os.getpid()]
    for member in family:
        family.extend(pid for pid, parent in parents.items() if parent == member)
    return family[1:]
