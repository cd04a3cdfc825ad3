"""Finds in the end of a log why training died, and the line that says so.

The launcher imports this in a user's own image, so it keeps to Python 3.8.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum, IntEnum
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from . import signs

if TYPE_CHECKING:
    from .log_errors import Error, Exit

RESTART_CODE = 75  # EX_TEMPFAIL.
RESTARTS_VARIABLE = "AIRFLOW_TRAINER_RESTARTS"
LINE_LIMIT = 500


class Fault(str, Enum):  # noqa: UP042
    GPU_MEMORY = "GpuMemory"
    HOST_MEMORY = "HostMemory"
    SHARED_MEMORY = "SharedMemory"
    DISK_FULL = "DiskFull"
    HARDWARE = "Hardware"
    NETWORK = "Network"
    COLLECTIVE_TIMEOUT = "CollectiveTimeout"
    ACCESS = "Access"
    IMAGE = "Image"
    PROGRAM = "Program"

    __str__ = str.__str__


PASSING = frozenset({Fault.NETWORK, Fault.COLLECTIVE_TIMEOUT})  # A restart on the same nodes may cure these.


class Blame(IntEnum):
    """Causes come before their consequences: an error explains all that are further down this list."""

    KNOWN = 0  # A process died of a fault that we know by name,
    RAISED = 1  # or of some other exception.
    KNOWN_HINT = 2  # The same two, where nothing shows that a process died of it.
    RAISED_HINT = 3
    CRASH = 4
    WAITED = 5  # A rank could not reach the others, or waited for them in vain.
    PEER_GONE = 6
    VAGUE = 7
    SUMMARY = 8


class Finding(NamedTuple):
    fault: Fault
    line: str
    blame: Blame
    sign: tuple[str, ...] = ()  # Which of `signs`.
    rank: int | None = None  # The process's, where the log gives it.


# A line is the first of these that it matches.
_SIGNS = (
    (signs.HARDWARE, Fault.HARDWARE, Blame.KNOWN),
    (signs.GPU_MEMORY, Fault.GPU_MEMORY, Blame.KNOWN),
    (signs.SHARED_MEMORY, Fault.SHARED_MEMORY, Blame.KNOWN),
    (signs.HOST_MEMORY, Fault.HOST_MEMORY, Blame.KNOWN),
    (signs.DISK_FULL, Fault.DISK_FULL, Blame.KNOWN),
    (signs.IMAGE, Fault.IMAGE, Blame.KNOWN),
    (signs.ACCESS, Fault.ACCESS, Blame.KNOWN),
    (signs.UNREACHABLE, Fault.ACCESS, Blame.KNOWN),
    (signs.BUG, Fault.PROGRAM, Blame.KNOWN),
    (signs.MISSING, Fault.IMAGE, Blame.RAISED),
    (signs.NEIGHBOUR, Fault.HARDWARE, Blame.CRASH),
    (signs.CRASH, Fault.PROGRAM, Blame.CRASH),
    (signs.COLLECTIVE_TIMEOUT, Fault.COLLECTIVE_TIMEOUT, Blame.WAITED),
    (signs.BROKEN_DOWNLOAD, Fault.NETWORK, Blame.WAITED),
    (signs.NETWORK, Fault.NETWORK, Blame.WAITED),
    (signs.PEER_GONE, Fault.NETWORK, Blame.PEER_GONE),
    (signs.NCCL, Fault.NETWORK, Blame.VAGUE),
    (signs.NPU, Fault.PROGRAM, Blame.VAGUE),
    (signs.SUMMARY, Fault.PROGRAM, Blame.SUMMARY),
)
_SIGNALS = {
    -9: (Fault.HOST_MEMORY, Blame.KNOWN),
    -7: (Fault.SHARED_MEMORY, Blame.KNOWN_HINT),
    -4: (Fault.IMAGE, Blame.KNOWN_HINT),
}
_HINTS = {Blame.KNOWN: Blame.KNOWN_HINT, Blame.RAISED: Blame.RAISED_HINT}
# These often quote the data, which may say anything. A sign counts only at their start.
_QUOTING = re.compile(r"[\w.]*(?:Value|Key|Type|Index|Assertion|Attribute|Decode|Validation|Syntax)Error: ")
_STEPS_OF_RECOVERY = 3  # The other ranks may still print a step or two after one has died.


def find_fault(lines: Iterable[str]) -> Finding | None:
    """None where the log shows no failure, or only one that training got over."""
    from .log_errors import read_errors  # Its patterns would slow the parsing of every DAG.

    errors, exits = read_errors(lines)
    findings = _lasting(errors)
    exits = [each for each in exits if each.steps_after < _STEPS_OF_RECOVERY]
    deaths = [death for each in exits if (death := _death(each, findings))]
    # A process's last words say more than its signal, and its signal more than the others' trouble.
    named = [finding for finding in findings if finding.blame is Blame.KNOWN]
    first = min([*named, *deaths, *findings], key=lambda finding: finding.blame, default=None)
    if first and first.rank is None and len(exits) == 1:
        first = first._replace(rank=exits[0].rank)
    return first


def _lasting(errors: list[Error]) -> list[Finding]:
    """Without those that training went on after: for good, or until the same process failed anew."""
    judged = [(error, _judge(error)) for error in errors if error.steps_after < _STEPS_OF_RECOVERY]
    last = {error.rank: error.steps_after for error, found in judged if found and found.blame <= Blame.RAISED}
    return [
        found
        for error, found in judged
        if found and error.steps_after <= last.get(error.rank, error.steps_after)
    ]


def _judge(error: Error) -> Finding | None:
    """Of a chain of exceptions, the one that says most. If none is known, that is the last."""
    if _matches(signs.STOPPED, error.chain[-1]):
        return None
    links = [link for line in error.chain if (link := _judge_line(line, error))]
    known = min((link for link in links if link.sign), key=lambda link: link.blame, default=None)
    unknown = [link for link in links if not link.sign]
    if not known or (unknown and known.blame is Blame.SUMMARY):
        return unknown[-1] if unknown else None
    # As a program unwinds from its own error, it may well fail to reach the other ranks.
    between_ranks = known.fault in PASSING and known.sign is not signs.BROKEN_DOWNLOAD
    return links[0] if between_ranks and not links[0].sign else known


def _judge_line(line: str, error: Error) -> Finding | None:
    finding = _recognise(line)
    if not finding.sign and (not error.is_exception or _matches(signs.TASK, line)):
        return None
    blame = finding.blame if error.is_fatal else _HINTS.get(finding.blame, finding.blame)
    if error.came_after_stop and not finding.sign:  # Much breaks as a program is shut down.
        blame = Blame.SUMMARY
    return finding._replace(blame=blame, rank=error.rank)


def _recognise(line: str) -> Finding:
    quoting = _QUOTING.match(line)
    for sign, fault, blame in _SIGNS:
        found = _matches(sign, line)
        if found and (not quoting or found.start() in (0, quoting.end()) or sign is signs.SUMMARY):
            start = found.end() + 100 - LINE_LIMIT if len(line) > LINE_LIMIT else 0
            return Finding(fault, (f"...{line[start:]}" if start > 0 else line)[:LINE_LIMIT], blame, sign)
    return Finding(Fault.PROGRAM, line[:LINE_LIMIT], Blame.RAISED)


def _death(first: Exit, findings: list[Finding]) -> Finding | None:
    """What a launcher's word on the first process to die adds to what the processes said themselves."""
    if first.code in (-15, 143, -2, 130):
        return None
    fault, blame = _SIGNALS.get(128 - first.code if first.code > 128 else first.code, (Fault.PROGRAM, None))
    if blame is None:
        speakers = {finding.rank for finding in findings if finding.blame < Blame.SUMMARY}
        is_silent = first.rank is not None and not speakers & {first.rank, None}
        # Python exits with 1, and NCCL's watchdog aborts. Any other end is the process's own doing.
        is_own = first.code not in (1, -6, 134, RESTART_CODE) or (is_silent and first.code == 1)
        blame = Blame.CRASH if is_own else Blame.SUMMARY
    return Finding(fault, first.line[:LINE_LIMIT], blame, signs.SUMMARY, first.rank)


def _matches(sign: tuple[str, ...], line: str) -> re.Match[str] | None:
    return _compiled(sign).search(line)


@lru_cache(maxsize=None)  # noqa: UP033
def _compiled(sign: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(sign))
