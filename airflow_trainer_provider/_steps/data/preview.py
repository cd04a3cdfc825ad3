"""Shows what training will make of a dataset: its first rows, its sources' shares and its warnings."""

import json
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from ..credentials import redact
from ..reporting import RESULT_LIMIT, say
from .chat import Encoder, shortened
from .kinds import prepared_rows

_ROWS = 3
_CHARACTERS = 4000
_WARNING_BYTES = 1500  # A step's whole result has to fit its pod's termination message.


def preview(encoder: Encoder, file: Path) -> dict[str, Any]:
    first = list(islice(prepared_rows(file), _ROWS))
    return {
        "trained": [[shortened(text, _CHARACTERS) for text in encoder.trained(row)] for row in first],
        "marked": [encoder.marked(row) for row in first],
    }


def show(report: Mapping[str, Any]) -> None:
    for number, marked in enumerate(report.get("marked", ()), start=1):
        say(f"Row {number}, with what is trained between [[ and ]]:\n{marked}")
    for source, share in report.get("sources", {}).items():
        units = (unit for unit in ("row", "token") if f"{unit}s" in share)
        given = " and ".join(
            f"{share[f'{unit}s']:,} {unit}s ({share[f'{unit}_share']:.1%})" for unit in units
        )
        say(f"{source} gives {given}.")


def as_one_warning(warnings: Iterable[str]) -> dict[str, str]:
    """For a step's outputs."""
    text = " ".join(warnings)[:_WARNING_BYTES]
    while len(json.dumps(text)) > _WARNING_BYTES:
        text = text[: len(text) * 9 // 10] + "..."
    return {"warning": text} if text else {}


def with_bad_examples(outputs: dict[str, Any], report: Mapping[str, Any]) -> dict[str, Any]:
    """Adds why the first bad rows were left out, as far as a pod's result has room."""
    bad = islice((each for each in report.get("problems", ()) if each["kind"] == "bad"), _ROWS)
    examples = [redact("{file}, line {line}: {reason}".format(**each)) for each in bad]
    while (
        examples
        and len(json.dumps({"format": 1, "outputs": outputs | {"bad_examples": examples}})) > RESULT_LIMIT
    ):
        examples.pop()
    return outputs | {"bad_examples": examples} if examples else outputs
