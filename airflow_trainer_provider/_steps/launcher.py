"""Runs a command, and exits with `RESTART_CODE` if it died of nothing but a fault that a restart may cure.

Signals, output and every other exit code pass through. It runs in a user's own image, so it keeps to Python 3.8.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import select
import signal
import subprocess
import sys
import termios
import time
import tty
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from .faults import PASSING, RESTART_CODE, RESTARTS_VARIABLE, Finding, find_fault
from .log_errors import read_errors

LINGER_SECONDS = 5.0

_INSIDE_VARIABLE = "_AIRFLOW_TRAINER_LAUNCHED"
_NODES_VARIABLES = ("PET_NNODES", "JAX_NUM_PROCESSES", "DMLC_NUM_WORKER")
_KEPT_BYTES = 1 << 20
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL", re.IGNORECASE)
_IN_ADDRESS = re.compile(r"(?<=://)[^\s/@]{1,500}@|\?[\w-]{1,100}=\S*")
_STOPS = (signal.SIGTERM, signal.SIGINT)
_FORWARDED = (*_STOPS, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# With these an exception or NCCL's watchdog ends a process. Any other signal is a fault of its own.
_ABORTED = (-signal.SIGABRT, 128 + signal.SIGABRT)


def is_wanted() -> bool:
    return bool(os.environ.get(RESTARTS_VARIABLE)) and _INSIDE_VARIABLE not in os.environ


def launch(command: Sequence[str], redact: Callable[[str], str] = str) -> int:
    child = _Child()
    try:
        code = child.run(command)
    except OSError as error:
        print(f"error: Cannot start {command[0]}: {error.strerror}. Check the command.", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    if code and not child.is_stopped and is_wanted():
        lines = _without_secrets(redact(child.tail.decode(errors="replace"))).split("\n")
        finding = find_fault(lines)
        if _deserves_restart(code, lines, finding):
            _report(finding)
            return _linger(child)
    return code if code >= 0 else 128 - code


def _without_secrets(text: str) -> str:
    """The line that matters is stored on the job, and may be cut where no later mask would know a secret."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= 8:
            text = text.replace(value.strip(), "***")
    return _IN_ADDRESS.sub("", text)


def _deserves_restart(code: int, lines: list[str], finding: Finding | None) -> bool:
    if code == RESTART_CODE or any(each.code == RESTART_CODE for each in read_errors(lines)[1][-1:]):
        return True  # It asked for one, itself or from under torchrun.
    was_killed = not 0 < code <= 128 and code not in _ABORTED and code != 255
    return bool(finding and finding.fault in PASSING and not was_killed and not _result().get("bad_input"))


def _result_file() -> Path:
    return Path(os.environ.get("AIRFLOW_TRAINER_RESULT") or os.devnull)


def _result() -> dict[str, object]:
    """The error that one of our steps has reported."""
    with suppress(OSError, ValueError):
        if (text := _result_file().read_text()).startswith('{"format": 1, "error"'):
            return dict(json.loads(text))
    return {}


def _report(finding: Finding | None) -> None:
    """The restart deletes the pod, and its log with it. A message of the program's own is left as it is."""
    line = finding.line if finding else "The program asked for a restart."
    with suppress(OSError):
        print(f"Exiting with code {RESTART_CODE}, so that the job restarts.", file=sys.stderr, flush=True)
        file = _result_file()
        if _result() or not (file.exists() and file.stat().st_size):
            file.write_text(json.dumps({"format": 1, "error": line, "bad_input": False}))


def _linger(child: _Child) -> int:
    """If another node has a fault of its own, that must fail the job before this one can restart it."""
    is_alone = all(os.environ.get(name, "1") == "1" for name in _NODES_VARIABLES)
    until = time.monotonic() + (0 if is_alone else LINGER_SECONDS)
    while not child.is_stopped and time.monotonic() < until:
        time.sleep(0.05)
    return 128 + signal.SIGTERM if child.is_stopped else RESTART_CODE


class _Child:
    def __init__(self) -> None:
        self.tail = bytearray()
        self.is_stopped = False
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []

    def run(self, command: Sequence[str]) -> int:
        for number in _FORWARDED:
            signal.signal(number, self._forward)
        out = _channel(1)
        err = out if os.path.sameopenfile(1, 2) else _channel(2)
        env = {**os.environ, _INSIDE_VARIABLE: "1"}
        self._process = process = subprocess.Popen(command, env=env, stdout=out[1], stderr=err[1])
        for early in self._early:
            process.send_signal(early)
        # Our own copies of the writing ends stay open, so the channels never end: only the process does.
        targets = {err[0]: 2, out[0]: 1}
        while process.poll() is None:
            for source in sorted(select.select(list(targets), [], [], 0.05)[0]):
                self._pass_on(os.read(source, 1 << 16), targets[source])
            self._reap_orphans(process.pid)
        for source in sorted(
            targets
        ):  # Only what is there, as a process that it left behind may write for ever.
            waiting = int.from_bytes(fcntl.ioctl(source, termios.FIONREAD, bytes(4)), sys.byteorder)
            self._pass_on(os.read(source, waiting), targets[source])
        return process.returncode

    def _forward(self, number: int, _: object) -> None:
        self.is_stopped |= number in _STOPS
        if self._process:
            self._process.send_signal(number)
        else:
            self._early.append(number)

    def _pass_on(self, data: bytes, target: int) -> None:
        self.tail += data
        del self.tail[:-_KEPT_BYTES]
        with suppress(OSError):  # Training goes on without its log.
            while data:
                data = data[os.write(target, data) :]

    @staticmethod
    def _reap_orphans(own: int) -> None:
        """A container's first process inherits them."""
        with suppress(ChildProcessError):
            while os.getpid() == 1 and (
                ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            ):
                if ended.si_pid == own:
                    return
                os.waitpid(ended.si_pid, 0)


def _channel(target: int) -> tuple[int, int]:
    """A terminal for a terminal, or the program would start to buffer its output."""
    if not os.isatty(target):
        return os.pipe()
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    return ours, theirs
