"""Tells the errors in a log from the rest, which may quote anything. Python 3.8, like `faults`."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from .signs import REPEATED_LINES

_MOST_ERRORS = 2000
_LONGEST_LINE = 2000
_STACK_DUMP = "stack| "

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
# Who speaks, as PyTorch, torchrun's --tee, mpirun, Ray and srun put it.
_SPEAKER = re.compile(
    r"(?:\[rank(?P<rank>\d{1,7})\]: ?|\[[a-z_]+\d+\]:|\[\d+,\d+\]<std(?:out|err)>: ?|\(\w[^()]{0,80}pid=[^()]{1,80}\) "
    r"| {0,3}\d{1,5}: )*"
)
_BAR = re.compile(
    r".{0,200}\d/\d{1,12} \[[\d:]+<[^\]]{0,200}\](?=\S)"
)  # Another's line may start where it ends.
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)")
_CHAINED = re.compile(r"The above exception was the direct cause|During handling of the above exception")
_NAME = re.compile(r"[A-Za-z_][\w.]*(?:\([\w.]+\))?(?:: |:?$)")
_EXCEPTION = re.compile(r"(?:[A-Za-z_][\w.]*)?[A-Za-z](?:Error|Exception)(?:\([\w.]+\))?(?:: |:?$)")
_ABORT = re.compile(r" *what\(\): +|Fatal Python error: ")
_USAGE = re.compile(r"(?:[\w./-]+: )?error: |\S*python[\d.]*: can't open file ")
# A logger's level, after no more than its time and name, or a tool that has no logger.
_COMPLAINT = re.compile(
    r"(?:(?![a-z]{2} [a-z]{2}|INFO|DEBUG)[^'\"{]){0,100}?"
    r"(?:\b(?:ERROR|CRITICAL|FATAL)\b|\bNCCL WARN |NVRM: |amdgpu\b|\[Rank \d+\] Watchdog)"
    r"|\[?[EF]\d{3,4} |\[[EF] |(?:[Ff]atal|Error|Last error)\b|(?:CUDA|Cuda|HIP|NCCL) (?:error|failure)|E[A-Z]\d{4}\b"
    r"|(?:\S*/)?(?:ba)?sh: |\S+\.sh: |\S+: error while loading|\S*python[\d.]*: |exec \S+: |Killed$|Segmentation fault"
    r"|Illegal instruction|Unexpected bus error|HW Exception|Memory access fault|Unable to determine the device|Xid\b"
    r"|:0:rocdevice|socket\w+: |NET/|slurmstepd: "
    r"|(?:\[[ \d.]+\] )?(?:Memory cgroup out|Out) of memory: "
    # An exception that was printed, and so has lost its name.
    r"|(?:CUDA|HIP|NPU|XPU) out of memory|\[Errno \d+\] |DataLoader worker \(pid|PytorchStreamWriter failed"
)
_WARNING = re.compile(
    r"[^'\"{]{0,80}?(?:\bWARNING\b|Warning: |(?<!NCCL )\bWARN\b)|\[?W\d{3,4} |Exception ignored"
)
_HANDLED = re.compile(r"(?i)\b(?:retrying|will retry|trying again|falling back|ignoring|ignored|recovered)\b")
_RETRY = re.compile(r"(?i)(?!.*(?:nccl|c10d)).{0,100}\b(?:retrying|will retry|trying again|recovered)\b")
_STOP = re.compile(r"Received \S+ death signal")
_STEPS = (
    re.compile(r"""(?i)\b(?:global_)?(?:step|iter|iteration|batch)["']?[ :=]+(\d+)"""),
    re.compile(r"\b(\d+)/\d+ \[[\d:]+<"),
    re.compile(r"""(?i)loss["']?[ :=]+["']?(\d[\d.]*)"""),
    re.compile(r"(?i)\bepoch[ :=]+(\d[\d.]*)"),
)
_FINISHED = re.compile(r"\{'train_runtime': |Training completed\b")
_EXIT = re.compile(
    r"failed \(exitcode: (?P<torchrun>-?\d{1,5})\) local_rank: .*|exits with return code = (?P<deepspeed>-?\d{1,5})"
    r"|exited on signal (?P<signal>\d{1,5})|^error: (?:Rank \d+ ended|\S+ exited) with code (?P<ours>-?\d{1,5})\."
)
_ROOT_RANK = re.compile(r" +rank +: (\d{1,7}) \(local_rank")
_ROOT_CODE = re.compile(r" +exitcode +: (-?\d{1,5}) ")


@dataclass
class Error:
    chain: list[str]  # One line, or the exceptions that led to each other.
    rank: int | None
    is_exception: bool  # As opposed to a logged complaint, which counts only if it is a known one.
    is_fatal: bool  # It is printed as a dying process prints it.
    was_handled: bool = False
    came_after_stop: bool = False
    steps_after: int = 0


@dataclass
class Exit:
    """A launcher's word on the first of its processes to fail."""

    line: str
    code: int
    rank: int | None = None
    steps_after: int = 0


@dataclass
class _Speaker:
    tracebacks: int = 0  # Begun and not yet ended. Ranks without a prefix write into each other's.
    is_excused: bool = False
    is_chained: bool = False
    previous: str = ""
    last: Error | None = None
    exit: Exit | None = None
    root: Exit | None = None  # While torchrun's summary describes it.


@dataclass
class _Reader:
    errors: deque[tuple[int, Error]] = field(default_factory=lambda: deque(maxlen=_MOST_ERRORS))
    exits: deque[tuple[int, Exit]] = field(default_factory=lambda: deque(maxlen=_MOST_ERRORS))
    speakers: dict[str, _Speaker] = field(default_factory=dict)
    recent_steps: deque[str] = field(default_factory=lambda: deque(maxlen=4))
    steps: int = 0
    repeats: int = 0
    is_stopping: bool = False

    def read(self, line: str) -> None:
        if bar := _BAR.match(line):
            self._note_progress(bar[0])
            line = line[bar.end() :]
        prefix = _SPEAKER.match(line)
        assert prefix
        text = line[prefix.end() :].rstrip()
        if self.repeats:
            self.repeats -= 1
            return
        if self.speakers and text.endswith("Its last lines tell why."):
            self.repeats = REPEATED_LINES
        if not text or text.startswith(_STACK_DUMP):
            return
        speaker = self.speakers.setdefault(prefix[0].strip(), _Speaker())
        rank = int(prefix["rank"]) if prefix["rank"] else None
        if not self._note_exit(speaker, text):
            self._hear(speaker, text, rank)
        speaker.previous = text

    def _hear(self, speaker: _Speaker, text: str, rank: int | None) -> None:
        if _TRACEBACK.search(text):
            if not speaker.is_chained:
                speaker.is_excused = _is_excuse(text) or _is_excuse(speaker.previous)
            speaker.tracebacks += 1
        elif _CHAINED.match(text):
            speaker.is_chained = True
        elif abort := _ABORT.match(text):
            self._add(speaker, Error([text[abort.end() :]], rank, is_exception=True, is_fatal=True))
        elif speaker.tracebacks and _ends_traceback(text, speaker.previous):
            speaker.tracebacks -= 1
            text = text.lstrip()
            if speaker.is_chained and speaker.last:
                speaker.last.chain.append(text)
            elif speaker.is_excused:
                speaker.last = None
            else:
                self._add(speaker, Error([text], rank, is_exception=True, is_fatal=True))
            speaker.is_chained = False
        elif _EXCEPTION.match(text) or _USAGE.match(text):
            self._add(speaker, Error([_unlabelled(text)], rank, is_exception=True, is_fatal=rank is not None))
        elif _HANDLED.search(text):
            if (
                speaker.last
                and speaker.previous in speaker.last.chain
                and rank is None
                and _RETRY.match(text)
            ):
                speaker.last.was_handled = True
            self._note_progress(text)
        elif _STOP.search(text):
            self.is_stopping = True
        elif speaker.previous == "Last error:" or (_COMPLAINT.match(text) and not _WARNING.match(text)):
            is_fatal = speaker.previous == "Last error:"  # NCCL's exception goes on.
            self._add(speaker, Error([text], rank, is_exception=False, is_fatal=is_fatal))
        elif not text.startswith("  ") or not speaker.tracebacks:
            self._note_progress(text)

    def _add(self, speaker: _Speaker, error: Error) -> None:
        speaker.last, error.came_after_stop = error, self.is_stopping
        self.errors.append((self.steps, error))

    def _note_progress(self, text: str) -> None:
        """Many ranks may print the same step, and a bar draws it again and again."""
        if _FINISHED.search(text):
            self.steps += _MOST_ERRORS
        elif (key := _step_in(text)) and key not in self.recent_steps:
            self.recent_steps.append(key)
            self.steps, self.is_stopping = self.steps + 1, False

    def _note_exit(self, speaker: _Speaker, text: str) -> bool:
        if text.startswith("Root Cause (first observed failure)"):
            if not speaker.exit:  # The log begins within the summary.
                speaker.exit = Exit("", 1)
                self.exits.append((self.steps, speaker.exit))
            speaker.root = speaker.exit
        elif speaker.root and (rank := _ROOT_RANK.match(text)):
            speaker.root.rank = int(rank[1])
        elif speaker.root and (ended := _ROOT_CODE.match(text)):
            speaker.root.code, speaker.root.line = int(ended[1]), speaker.root.line or text.strip()
            speaker.root = None
        elif found := _EXIT.search(text):
            if not (found["ours"] and speaker.exit):  # Or torchrun has just said the same.
                code = -int(found["signal"]) if found["signal"] else int(found[found.lastindex or 0])
                speaker.exit = Exit(found[0] if found["torchrun"] else _unlabelled(text), code)
                self.exits.append((self.steps, speaker.exit))
        else:
            return False
        return True


def read_errors(lines: Iterable[str]) -> tuple[list[Error], list[Exit]]:
    reader = _Reader()
    for line in lines:
        for drawing in _COLOUR.sub("", line).split("\r"):
            reader.read(drawing[:_LONGEST_LINE])
    for steps, error in reader.errors:
        error.steps_after = reader.steps - steps
    for steps, each in reader.exits:
        each.steps_after = reader.steps - steps
    return [error for _, error in reader.errors if not error.was_handled], [
        each for _, each in reader.exits if each.line
    ]


def _unlabelled(text: str) -> str:
    return re.sub("^error: ", "", text)


def _step_in(text: str) -> str | None:
    """What tells this line of progress from the last: the finest count that it has."""
    return next((found[1] for pattern in _STEPS if (found := pattern.search(text))), None)


def _ends_traceback(text: str, previous: str) -> bool:
    unindented = text[2:] if text.startswith("  ") else text  # As in torchrun's summary.
    return bool(_EXCEPTION.match(unindented) or (previous.startswith("  ") and _NAME.match(text)))


def _is_excuse(text: str) -> bool:
    """Whether it announces the traceback of an error that the program has caught."""
    announces = text.endswith(":") and _HANDLED.search(text)
    return bool(announces or text.startswith("Exception ignored"))
