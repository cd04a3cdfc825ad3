"""Cuts a container's log stream into clean, bounded lines, and remembers how far it has got."""

import re

MAX_LINE_BYTES = 8 * 1024
_STAMP = re.compile(rb"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.\d+)?(Z|[+-]\d\d:\d\d) ?")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f]")


class Drawing(bytes):
    """One state of a line that is drawn again and again, as a progress bar is. It has no time of its own."""


class LineReader:
    """Reads one connection's worth of a timestamped log, passing over what `cursor` has already covered.

    Kubernetes resumes a log only at a whole second, so a cursor is that second and a count of its lines.
    A bar's line may stay unfinished for hours and is sent again in full, so its drawings are counted too.
    """

    def __init__(self, cursor: str = "", *, drawings: bool = False) -> None:
        second, count, bar, given, *_ = (*cursor.split(" "), "", "", "")
        self._second = second.encode()
        self._count = self._replayed = int(count) if count.isdigit() else 0
        self._wants_drawings = drawings
        self._bar = bar.encode()  # The stamp of the unfinished line,
        self._given = int(given) if given.isdigit() else 0  # and how many of its drawings were handed on.
        self._drawn = 0  # How many have come on this connection.
        self._may_be_a_tail = bool(second)
        self._unfinished = b""

    @property
    def since(self) -> str | None:
        return self._second.decode() or None

    @property
    def cursor(self) -> str:
        if self._given:
            return f"{self._second.decode()} {self._count} {self._bar.decode()} {self._given}"
        return f"{self._second.decode()} {self._count}" if self._second else ""

    def feed(self, chunk: bytes) -> list[bytes]:
        """The new whole lines in `chunk`, and any drawings among them, still to be passed through `text_of`."""
        *lines, rest = (self._unfinished + chunk).split(b"\n")
        new: list[bytes] = []
        for line in lines:
            stamp = _STAMP.match(line)
            if self._is_new(stamp):
                if self._wants_drawings and b"\r" in line:
                    new += self._drawings(line)
                new.append(line)
                self._given = 0
            self._pass(stamp)
        if self._wants_drawings and b"\r" in rest and self._is_new(_STAMP.match(rest)):
            new += self._drawings(rest)
        self._unfinished = _shorten(rest) if rest else rest
        return new

    def finish(self) -> list[bytes]:
        """The last line of a container that ended without a newline."""
        return self.feed(b"\n") if self._unfinished else []

    def node_error(self) -> str | None:
        """Call it when the stream has ended. A kubelet that fails after its 200 adds why, with no time or newline."""
        if not self._unfinished or _STAMP.match(self._unfinished):
            return None
        error, self._unfinished = text_of(self._unfinished), b""
        return error

    def _is_new(self, stamp: re.Match[bytes] | None) -> bool:
        if not stamp:
            # Only the first piece of a long line is stamped. A resumed log can begin with a later piece.
            return not self._may_be_a_tail
        return not (self._replayed and stamp[1] + stamp[2] == self._second)

    def _pass(self, stamp: re.Match[bytes] | None) -> None:
        self._drawn, self._may_be_a_tail = 0, False
        second = stamp[1] + stamp[2] if stamp else None
        if second and second > self._second:
            self._second, self._count, self._replayed = second, 1, 0
        elif second == self._second:
            if self._replayed:
                self._replayed -= 1
            else:
                self._count += 1

    def _drawings(self, line: bytes) -> list[Drawing]:
        """Those that have been drawn over. The last is the line itself, or is still being written."""
        stamp, body = _split(line)
        if stamp.rstrip() != self._bar:  # As when the node has rotated the start of the line away.
            self._bar, self._given = stamp.rstrip(), 0
        drawn = [each for each in body.split(b"\r") if each][:-1]
        fresh = drawn[max(self._given - self._drawn, 0) :]
        self._drawn += len(drawn)
        self._given = max(self._given, self._drawn)
        return [Drawing(each[:MAX_LINE_BYTES]) for each in fresh]


def text_of(line: bytes) -> str:
    body = _split(_shorten(line))[1].rstrip(b"\r")
    text = _TERMINAL_CODES.sub("", body[:MAX_LINE_BYTES].decode(errors="replace"))
    return text + " [line cut]" if len(body) > MAX_LINE_BYTES else text


def _shorten(line: bytes) -> bytes:
    """Keep what a terminal would show: a progress bar's last drawing, and the start of a huge line."""
    if len(line) <= MAX_LINE_BYTES and b"\r" not in line:
        return line
    stamp, body = _split(line)
    shown = body.rstrip(b"\r").rpartition(b"\r")[2][: MAX_LINE_BYTES + 1]
    return stamp + shown + (b"\r" if body.endswith(b"\r") else b"")


def _split(line: bytes) -> tuple[bytes, bytes]:
    end = stamp.end() if (stamp := _STAMP.match(line)) else 0
    return line[:end], line[end:]
