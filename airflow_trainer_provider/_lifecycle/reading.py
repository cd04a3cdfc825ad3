"""What one line of a log says about training, with its numbers checked and bounded."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

Unit = Literal["step", "epoch", "percent"]
Activity = Literal["saving", "evaluating"]
Metrics = dict[str, float | None]  # None stands for NaN and infinity.

MAX_METRICS = 12
LOSSES = ("loss", "validation_loss")

_MAX_PAIRS = 256
_NAME = re.compile(r"[A-Za-z][\w ./()-]{0,39}")
_ALIASES = {
    **dict.fromkeys(("lm_loss", "train/loss", "train_loss", "train_loss_step"), "loss"),
    **dict.fromkeys(("reduced_train_loss", "actor/pg_loss"), "loss"),
    **dict.fromkeys(("eval_loss", "val_loss", "eval/loss", "val/loss"), "validation_loss"),
}


@dataclass(slots=True)
class Reading:
    source: str
    unit: Unit = "step"
    at: float | None = None
    total: float | None = None  # 0 takes back a total that has turned out to be wrong.
    metrics: Metrics = field(default_factory=dict)
    remaining_seconds: float | None = None
    activity: Activity | None = None  # A save or an evaluation has begun, or goes on.
    advanced: bool = (
        False  # Training has moved since the last reading, even if `at` is too coarse to show it.
    )
    skipped: bool = False  # The optimizer passed over these steps, so they have no loss.
    passing_nan: bool = False  # A step since the last reading had a NaN loss, and training got over it.

    @property
    def not_finite(self) -> bool:
        return self.metrics.get("loss", 0) is None


def metrics_of(pairs: Iterable[tuple[str, Any]]) -> Metrics:
    """The losses, and the first of the other numbers."""
    metrics: Metrics = {}
    for given, value in islice(pairs, _MAX_PAIRS):
        name = _name(given[:80])
        if name and (len(metrics) < MAX_METRICS or name in LOSSES) and (found := number(value)) is not None:
            metrics[name] = found if abs(found) < 1e100 else None
    return metrics


@lru_cache(maxsize=1024)
def _name(given: str) -> str | None:
    name = given.strip().replace(" ", "_")
    return _ALIASES.get(name, name) if _NAME.fullmatch(name) else None


def number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (OverflowError, TypeError, ValueError):
        return None


def count(value: Any) -> float | None:
    found = number(value)
    return found if found is not None and 0 <= found < 1e15 else None


def is_nan(value: Any) -> bool:
    """Or infinite."""
    return not math.isfinite(number(value) or 0)
