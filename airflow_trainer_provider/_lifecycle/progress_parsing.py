"""Finds how far training has got in a log line, or in a TrainJob's status."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from airflow_trainer_provider._objects import Object, dig

Unit = Literal["step", "epoch", "percent"]
Activity = Literal["saving", "evaluating"]

# When a job reports in several ways, the last of these that it uses is believed.
SOURCES = ("trainerStatus", "Hugging Face", "Megatron", "airflow_trainer")
MAX_METRICS = 12

_NAME = re.compile(r"[A-Za-z][\w ./()-]{0,39}")
_ALIASES = {
    **dict.fromkeys(("lm_loss", "train/loss"), "loss"),
    **dict.fromkeys(("eval_loss", "val_loss", "eval/loss"), "validation_loss"),
}
_HF_LOG = re.compile(r"\{'(?:loss|eval_loss)': [^{}]*\}")
_HF_PAIR = re.compile(r"'([^']{1,40})': '?([^,'}]{1,40})")
_HF_EPOCHS = re.compile(r"\bNum Epochs = ([\d,]{1,12})$")
_MEGATRON_LOG = re.compile(r"\biteration +(\d{1,12})/ *(\d{1,12}) \|(.*)")
_MEGATRON_VALIDATION = re.compile(
    r"\bvalidation loss at iteration (\d{1,12})(?: on validation set)? \| lm loss value: (\S+)"
)


@dataclass(frozen=True)
class Reading:
    source: str
    unit: Unit
    at: float | None = None
    total: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)  # None stands for NaN and infinity.
    remaining_seconds: float | None = None
    activity: Activity | None = None  # A save or an evaluation has begun, or goes on.
    advanced: bool = (
        False  # Training has moved since the last reading, even if `at` is too coarse to show it.
    )

    @property
    def not_finite(self) -> bool:
        return self.metrics.get("loss", 0) is None


class Reader:
    """Reads one container's lines and drawings, in order."""

    def __init__(self) -> None:
        self._at: float | None = None

    def read(self, text: str) -> Reading | None:
        if (reading := read_line(text)) and reading.at not in (None, self._at):
            self._at = reading.at
            return replace(reading, advanced=True)
        return reading


def read_line(text: str) -> Reading | None:
    """Most lines say nothing of progress, so each pattern is tried only after a plain search."""
    if '"airflow_trainer"' in text:
        return _our_own(text)
    if "loss': " in text and (found := _HF_LOG.search(text)):
        # Its step is only in a progress bar, which has been drawn over by the time that the line ends.
        metrics = _metrics(_HF_PAIR.findall(found[0]))
        epoch = _count(metrics.pop("epoch", None))
        return None if epoch is None else Reading("Hugging Face", "epoch", epoch, metrics=metrics)
    if "Num Epochs" in text and (found := _HF_EPOCHS.search(text.rstrip())):
        return Reading("Hugging Face", "epoch", total=_count(found[1].replace(",", "")))
    if "iteration " in text:
        if found := _MEGATRON_LOG.search(text):
            pairs = (part.partition(":")[::2] for part in found[3].split("|"))
            return Reading("Megatron", "step", int(found[1]), int(found[2]), _metrics(pairs))
        if found := _MEGATRON_VALIDATION.search(text):
            return Reading("Megatron", "step", int(found[1]), None, _metrics([("validation_loss", found[2])]))
    return None


def read_status(job: Object) -> Reading | None:
    if not (status := dig(job, "status", "trainerStatus")):
        return None
    metrics = _metrics((each.get("name", ""), each.get("value")) for each in status.get("metrics") or ())
    done, remaining = (_count(status.get(key)) for key in ("progressPercentage", "estimatedRemainingSeconds"))
    return Reading("trainerStatus", "percent", done, 100, metrics, remaining)


def _our_own(text: str) -> Reading | None:
    try:
        data, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except (RecursionError, ValueError):
        return None
    if data.pop("airflow_trainer", None) != 1 or (step := _count(data.pop("step", None))) is None:
        return None
    total = _count(data.pop("total", None))
    return Reading(
        "airflow_trainer", "step", step, total, _metrics(data.items()), activity=data.get("activity")
    )


def _metrics(pairs: Iterable[tuple[str, Any]]) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {}
    for name, value in pairs:
        name = name.strip().replace(" ", "_")
        name = _ALIASES.get(name, name)
        has_room = len(metrics) < MAX_METRICS or name in _ALIASES.values()
        if has_room and _NAME.fullmatch(name) and (number := _number(value)) is not None:
            metrics[name] = number if abs(number) < 1e100 else None
    return metrics


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (OverflowError, TypeError, ValueError):
        return None


def _count(value: Any) -> float | None:
    number = _number(value)
    return number if number is not None and math.isfinite(number) and 0 <= number < 1e15 else None
