"""A job's progress and losses, in a space that does not grow however long it trains."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from airflow_trainer_provider._lifecycle.bars import ANY_BAR
from airflow_trainer_provider._lifecycle.progress_parsing import SOURCES
from airflow_trainer_provider._lifecycle.reading import LOSSES, MAX_METRICS, Reading
from airflow_trainer_provider._objects import Object

MAX_POINTS = 240

_MAX_SPANS = 40
_BURST_SECONDS = 1.0  # Lines that come this close together were read late, and say nothing of the pace.
_PACE_SECONDS = 3.0


class Point(NamedTuple):
    """The readings up to `at`. Their extremes are kept, so that averaging hides no spike."""

    at: float
    mean: float
    low: float
    high: float
    readings: int

    def joined(self, later: "Point") -> "Point":
        readings = self.readings + later.readings
        mean = (self.mean * self.readings + later.mean * later.readings) / readings
        return Point(later.at, mean, min(self.low, later.low), max(self.high, later.high), readings)


@dataclass
class Curve:
    points: list[Point] = field(default_factory=list)

    def add(self, at: float, value: float) -> None:
        self.rewind(at)
        new, points = Point(at, value, value, value, 1), self.points
        if points and (points[-1].at == at or (len(points) > 1 and points[-1].readings < self._width)):
            points[-1] = points[-1].joined(new)
            return
        if len(points) >= MAX_POINTS:
            points[:] = [left.joined(right) for left, right in zip(points[::2], points[1::2], strict=True)]
        points.append(new)

    def rewind(self, at: float) -> None:
        """Forget the steps that a job repeats when it resumes from a checkpoint."""
        if self.points and self.points[-1].at > at:
            self.points = [point for point in self.points if point.at < at]

    @property
    def _width(self) -> int:
        """How many readings fill a point: as many as in its neighbour, once points have been paired."""
        return self.points[-2].readings if len(self.points) > MAX_POINTS // 2 else 1


@dataclass
class TrainingProgress:
    """It follows one source on one rank, as several would repeat each other out of order."""

    source: str | None = None
    speaker: str | None = None
    unit: str | None = None
    at: float | None = None
    total: float | None = None
    fraction: float | None = None
    remaining_seconds: float | None = None
    heard_at: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    not_finite: int = 0  # How many of the training losses were NaN or infinite,
    not_finite_at: list[list[float]] = field(default_factory=list)  # and from where to where.
    _pace: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=120), compare=False)

    def add(self, reading: Reading, speaker: str, now: float) -> None:
        if reading.at is None and not (reading.total or reading.metrics):
            return
        if self._yields_to(reading, speaker):
            total = self.total if (reading.source, reading.unit) == (self.source, self.unit) else None
            vars(self).update(vars(TrainingProgress(reading.source, speaker, reading.unit, total=total)))
        if (reading.source, speaker) == (self.source, self.speaker):
            if reading.unit != self.unit:  # A loss in epochs, until its bar is found again.
                reading = replace(reading, at=None, total=None)
            self._follow(reading, now)
        if reading.source == "trainerStatus" and (self.source == reading.source or not self.total):
            self.fraction = None if reading.at is None else min(reading.at / 100, 1)
            self.remaining_seconds, self.heard_at = reading.remaining_seconds, now
        elif reading.source == ANY_BAR and not self.total and reading.at and reading.total:
            self.heard_at = now
            self._estimate(reading.at, reading.total, now)

    def pause(self) -> None:
        """Time spent back in the queue is no part of the pace."""
        self._pace.clear()
        self.remaining_seconds = None

    def _yields_to(self, reading: Reading, speaker: str) -> bool:
        if self.source not in SOURCES:
            return True
        has_loss, had_loss = "loss" in reading.metrics, bool(self.curves or self.not_finite)
        if reading.source == self.source:
            now_in_steps = (self.unit, reading.unit) == ("epoch", "step")
            return has_loss and (now_in_steps or (speaker != self.speaker and not had_loss))
        is_better = SOURCES.index(reading.source) > SOURCES.index(self.source)
        return (is_better and (has_loss or not had_loss)) or (has_loss and not had_loss)

    def _follow(self, reading: Reading, now: float) -> None:
        self.heard_at = now
        if reading.not_finite or reading.passing_nan:
            self._count_not_finite(reading)
        if reading.skipped:
            self.metrics.pop("loss", None)
        for name, value in reading.metrics.items():
            if name in self.metrics or name in LOSSES or len(self.metrics) < MAX_METRICS:
                self.metrics[name] = value
        at = reading.at
        if at is not None and self.at is not None and at < self.at:
            if self.curves and "loss" not in reading.metrics:
                return  # It counts something else now, such as the rows that it evaluates.
            self.pause()
            for curve in self.curves.values():
                curve.rewind(at)
        if reading.total == 0 and self.total:
            self.total = self.fraction = self.remaining_seconds = None
        self.total = reading.total or self.total
        if at is not None:
            self.at = at
            for name in LOSSES:
                if (value := reading.metrics.get(name)) is not None:
                    self.curves.setdefault(name, Curve()).add(at, value)
        if self.total and self.at is not None:
            self._estimate(self.at, self.total, now)

    def _count_not_finite(self, reading: Reading) -> None:
        at, spans = reading.at or self.at or 0, self.not_finite_at
        goes_on = bool(spans) and self.metrics.get("loss", 0) is None and at >= spans[-1][1]
        if goes_on and at == spans[-1][1] and not reading.advanced:
            return  # Another process of the same pod reports the same step.
        self.not_finite += 1
        spans.append([spans.pop()[0] if goes_on else at, at])
        del spans[:-_MAX_SPANS]

    def _estimate(self, at: float, total: float, now: float) -> None:
        self.fraction = min(at / total, 1)
        if self._pace and now - self._pace[-1][0] < _BURST_SECONDS:
            now = self._pace.pop()[0]
        self._pace.append((now, at))
        then, before = self._pace[0]
        if now - then >= _PACE_SECONDS and at > before:
            self.remaining_seconds = round(min(max(total - at, 0) * (now - then) / (at - before), 1e9))

    def to_dict(self) -> Object:
        curves = {
            name: [[p.at, *(float(f"{value:.6g}") for value in p[1:4]), p.readings] for p in curve.points]
            for name, curve in self.curves.items()
        }
        stored = {name: getattr(self, name) for name in _PLAIN} | {
            "metrics": dict(self.metrics),
            "curves": curves,
        }
        if self.not_finite:
            stored |= {"not_finite": self.not_finite, "not_finite_at": list(self.not_finite_at)}
        return stored

    @classmethod
    def from_dict(cls, stored: Object) -> Self:
        curves = {name: Curve([Point(*row) for row in rows]) for name, rows in stored["curves"].items()}
        return cls(
            **{name: stored[name] for name in _PLAIN},
            metrics=dict(stored["metrics"]),
            curves=curves,
            not_finite=int(stored.get("not_finite", 0)),
            not_finite_at=[[first, last] for first, last in stored.get("not_finite_at", ())],
        )


_PLAIN = ("source", "speaker", "unit", "at", "total", "fraction", "remaining_seconds", "heard_at")
