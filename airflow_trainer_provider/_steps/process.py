"""SIGTERM, and the programs that a step starts."""

import os
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import StepError, Terminated
from .reporting import say
from .signs import REPEATED_LINES

ORDERLY_EXITS = (0, -signal.SIGTERM, 128 + signal.SIGTERM)


class ProgramFailed(StepError):
    def __init__(self, name: str, code: int, tail: Iterable[str]) -> None:
        super().__init__("\n".join([f"{name} exited with code {code}. Its last lines tell why.", *tail]))
        self.code = code


@contextmanager
def failing_on_sigterm() -> Iterator[None]:
    """Raises Terminated at SIGTERM or, if a framework handled that to save a checkpoint, at the end.

    Its `__cause__` is the error, if one came after the signal.
    """

    def stop(*_: object) -> None:
        raise Terminated

    # Python writes each signal's number here, whoever's handler is installed by then.
    received, wakeup = os.pipe()
    os.set_blocking(received, False)
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, stop)

    def was_signalled() -> bool:
        with suppress(BlockingIOError):
            return signal.SIGTERM in os.read(received, 1 << 16)
        return False

    try:
        yield
    except (Exception, SystemExit) as error:
        if was_signalled():  # A framework may answer the signal with an exit, which is no error.
            orderly = isinstance(error, SystemExit) and (error.code or 0) in ORDERLY_EXITS
            raise Terminated from (None if orderly else error)
        raise
    if was_signalled():
        raise Terminated


def run_program(
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] = say,
) -> None:
    """Runs a program to its end with `env` added to ours. SIGTERM is passed on, so it can checkpoint."""
    terminated = False
    child: subprocess.Popen[str] | None = None
    tail: deque[str] = deque(maxlen=REPEATED_LINES)

    def forward(*_: object) -> None:
        nonlocal terminated
        terminated = True
        if child:
            child.terminate()

    previous = signal.signal(signal.SIGTERM, forward)  # First, or a signal could leave the program untold.
    try:
        with subprocess.Popen(
            command,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as child:
            try:
                if terminated:
                    child.terminate()
                for line in child.stdout or ():
                    tail.append(line.rstrip())
                    on_line(tail[-1])
                child.wait()
            except BaseException:
                child.terminate()
                raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    failure = ProgramFailed(Path(command[0]).name, child.returncode, tail)
    if terminated:
        raise Terminated from (None if child.returncode in ORDERLY_EXITS else failure)
    if child.returncode:
        raise failure
