"""Shows where each rank of a stalled training is, in the two seconds that its pod is given to stop.

A rank has faulthandler answer a signal, which needs neither the GIL nor its main thread. At SIGTERM the pod's
first process sends that signal, unless the ranks are keeping their pace: then it is an ordinary preemption.
"""

import faulthandler
import os
import re
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .reporting import say

PREFIX = "stack| "
_FOLDER_VARIABLE = "AIRFLOW_TRAINER_STACKS"  # On the pod's own disk, as it may be the PVC that hangs.
_SIGNAL = signal.SIGUSR2
_DUE = "due"
_STARTING_SECONDS = 60
_LATE_STEPS, _LATE_SECONDS = 3, 2
_ANSWER_SECONDS = 0.7
_FRAMES, _FRAMES_OF_OTHER_THREADS = 30, 3
_STATES = {
    "T": "is stopped",
    "t": "is held by a debugger",
    "D": "is stuck in the kernel, as on a hung volume",
}


@contextmanager
def collecting() -> Iterator[None]:
    """Start the ranks inside this."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            _expect_a_step_within(_STARTING_SECONDS)
            yield
        finally:
            del os.environ[_FOLDER_VARIABLE]


def offer() -> None:
    """Call in a rank. A process that it starts to do the training may call it too, and then answers for it."""
    if folder := os.environ.get(_FOLDER_VARIABLE):
        name = Path(folder, os.environ["RANK"])
        answer = os.open(name.with_suffix(".stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(_SIGNAL, answer, all_threads=True)
        # Only now, as the signal would kill a process that is not ready for it.
        name.with_suffix(".new").write_text(str(os.getpid()))
        name.with_suffix(".new").replace(name.with_suffix(".pid"))


def stepped(seconds: float) -> None:
    _expect_a_step_within(max(_LATE_STEPS * seconds, _LATE_SECONDS))


def show_if_late() -> None:
    """Takes under a second. Ranks that are at the same place are shown together."""
    if not (folder := os.environ.get(_FOLDER_VARIABLE)):
        return
    with suppress(OSError):  # Whatever goes wrong here, the ranks must still be told to save.
        if time.time() > Path(folder, _DUE).stat().st_mtime:
            pids = {int(file.stem): int(file.read_text()) for file in Path(folder).glob("*.pid")}
            ranks_at = defaultdict(list)
            for rank, answer in sorted(_ask(Path(folder), pids).items()):
                ranks_at[_tidy(answer) if answer else _why_silent(pids[rank])].append(str(rank))
            for place, ranks in ranks_at.items():
                told = f"Rank{'s' * (len(ranks) > 1)} {', '.join(ranks)} {place}"
                say("\n".join(PREFIX + line for line in told.splitlines()))


def _expect_a_step_within(seconds: float) -> None:
    if folder := os.environ.get(_FOLDER_VARIABLE):
        with suppress(OSError):
            if not (file := Path(folder, _DUE)).exists():
                file.touch()
            os.utime(file, (due := time.time() + seconds, due))


def _ask(folder: Path, pids: dict[int, int]) -> dict[int, str]:
    for pid in pids.values():
        with suppress(ProcessLookupError):
            os.kill(pid, _SIGNAL)
    answers: dict[int, str] = {}
    deadline = time.monotonic() + _ANSWER_SECONDS
    while True:
        time.sleep(0.05)
        before = answers
        answers = {rank: (folder / f"{rank}.stack").read_text(errors="replace") for rank in pids}
        if (answers == before and all(answers.values())) or time.monotonic() > deadline:
            return answers


def _tidy(answer: str) -> str:
    """Not in a traceback's words, which would be taken for an error. faulthandler lists the main thread last."""
    *others, main = (
        [
            f"{name} ({path.rpartition('-packages/')[2]}:{line})"
            for path, line, name in re.findall(r'File "(.*)", line (\S+) in (.*)', thread)
        ]
        for thread in answer.strip().split("\n\n")
    )
    beside = sorted({" < ".join(frames[:_FRAMES_OF_OTHER_THREADS]) for frames in others if frames})
    lines = [*main[:_FRAMES], *(f"another thread: {thread}" for thread in beside)]
    return "\n  ".join(["at, innermost call first:", *lines])


def _why_silent(pid: int) -> str:
    try:
        state = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()[0]
    except OSError:
        state = "Z"
    why = "has ended" if state == "Z" else _STATES.get(state)
    return f"did not answer: its process {why}." if why else "did not answer in time."
