"""Reads a log as it was saved, back into the lines that the job printed."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from airflow_trainer_provider.exceptions import InvalidInputError

_LONGEST_LINE = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\ufeff")
_TIME = r"\d{4}-\d\d-\d\d[T ,]+\d\d:\d\d:\d\d(?:[.,]\d+)?"
_WRAPPING = re.compile(
    r"(?:\[pod/(?P<pod>[^/\]]+)/[^\]]+\] ?)?"  # kubectl logs --prefix
    rf"(?:\[{_TIME}[^\]]{{0,10}}\] (?:\{{[\w.]+:\d+\}} )?[A-Z]{{4,8}} - (?P<airflow>)"
    rf"|{_TIME}Z \[[a-z]+ *\] (?P<console>))?"  # Airflow's log, in its UI and on a terminal.
    r"(?:\[rank (?P<rank>\d+)(?: [\w.-]+)?\] ?|\[base\] ?)?"  # As we and KubernetesPodOperator relay it.
    r"(?:\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)(?: std(?:out|err) [FP])?(?: |$))?"  # --timestamps, a node's file
)
_AIRFLOW_SUFFIX = re.compile(r"(?::? (?:source|chan|loc)=\S+)+$| +\[(?:airflow|task)[\w.]*\](?: \w+=\S+)*$")
_FIRST_ERROR = re.compile(r"^The first error, in pod [^:]+: ")


class Line(NamedTuple):
    pod: str  # Where one file holds the logs of several.
    rank: str  # Of the pod, in a task's log.
    text: str


def read_log(file: Path) -> Iterator[Line]:
    pod = rank = ""
    is_redrawn = False
    for piece in _pieces(file):
        for text in _unpacked(piece.rstrip("\r\n")):
            text = _COLOUR.sub("", text)
            wrapping = _WRAPPING.match(text)
            assert wrapping
            if wrapping[0] or not is_redrawn:  # Only a bar's first drawing has a prefix.
                pod, rank = wrapping["pod"] or "", wrapping["rank"] or ""
            text = text[wrapping.end() :]
            if wrapping["airflow"] is not None or wrapping["console"] is not None:
                text = _AIRFLOW_SUFFIX.sub("", text)
            yield Line(pod, rank, _FIRST_ERROR.sub("error: ", text))
        is_redrawn = piece.endswith("\r")


def _pieces(file: Path) -> Iterator[str]:
    try:
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as raw:
            stream: Any = io.BufferedReader(raw)
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=stream)
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "replace", newline="")
            yield from iter(lambda: text.readline(_LONGEST_LINE), "")
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        raise InvalidInputError(
            f"Cannot read {file}: {why}. Pass a file that `kubectl logs` wrote."
        ) from None


def _unpacked(line: str) -> list[str]:
    """Airflow 3 stores a task's log as JSON lines, and so does Docker."""
    if line.startswith("{") and ('"event"' in line or '"log"' in line):
        with suppress(AttributeError, LookupError, RecursionError, TypeError, ValueError):
            record = json.loads(line)
            if "timestamp" in record or "stream" in record:
                errors = [
                    f"{each['exc_type']}: {each['exc_value']}" for each in record.get("error_detail", ())
                ]
                return "\n".join([record.get("event") or record["log"], *errors]).splitlines()
    return [line]
