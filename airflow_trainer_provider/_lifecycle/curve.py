"""A job's progress and losses, in a space that does not grow however long it trains."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from airflow_trainer_provider._lifecycle.progress_parsing import MAX_METRICS, SOURCES, Reader, Reading
from airflow_trainer_provider._objects import Object

MAX_POINTS = 240
PLOTTED = ("loss", "validation_loss")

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
    not_finite: int = 0
    metrics: dict[str, float | None] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    _pace: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=120), compare=False)

    def add(self, reading: Reading, speaker: str, now: float) -> None:
        if self._yields_to(reading, speaker):
            total = self.total if reading.source == self.source else None
            vars(self).update(vars(TrainingProgress(reading.source, speaker, reading.unit, total=total)))
        if (reading.source, speaker) == (self.source, self.speaker):
            self._follow(reading, now)
        if reading.source == "trainerStatus" and (self.source == reading.source or not self.total):
            self.fraction = None if reading.at is None else min(reading.at / 100, 1)
            self.remaining_seconds, self.heard_at = reading.remaining_seconds, now

    def pause(self) -> None:
        """Time spent back in the queue is no part of the pace."""
        self._pace.clear()
        self.remaining_seconds = None

    def _yields_to(self, reading: Reading, speaker: str) -> bool:
        if self.source not in SOURCES:
            return True
        if reading.source == self.source:
            return speaker != self.speaker and not self.curves and "loss" in reading.metrics
        is_better = SOURCES.index(reading.source) > SOURCES.index(self.source)
        has_loss = "loss" in reading.metrics
        return (is_better and (has_loss or not self.curves)) or (has_loss and not self.curves)

    def _follow(self, reading: Reading, now: float) -> None:
        self.heard_at = now
        for name, value in reading.metrics.items():
            if name in self.metrics or name in PLOTTED or len(self.metrics) < MAX_METRICS:
                self.metrics[name] = value
        if (at := reading.at) is None:
            self.total = reading.total or self.total
            return
        if self.at is not None and at < self.at:
            if self.curves and "loss" not in reading.metrics:
                return  # It counts something else now, such as the rows that it evaluates.
            self.pause()
            for curve in self.curves.values():
                curve.rewind(at)
        self.at, self.total = at, reading.total or self.total
        for name in PLOTTED:
            if (value := reading.metrics.get(name)) is not None:
                self.curves.setdefault(name, Curve()).add(at, value)
        if self.total:
            self.fraction = min(at / self.total, 1)
            self._estimate(at, self.total, now)

    def _estimate(self, at: float, total: float, now: float) -> None:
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
        return {name: getattr(self, name) for name in _PLAIN} | {
            "metrics": dict(self.metrics),
            "curves": curves,
        }

    @classmethod
    def from_dict(cls, stored: Object) -> Self:
        curves = {name: Curve([Point(*row) for row in rows]) for name, rows in stored["curves"].items()}
        return cls(**{name: stored[name] for name in _PLAIN}, metrics=dict(stored["metrics"]), curves=curves)


def progress_in(log: str) -> TrainingProgress:
    """Of a saved log, which still has its carriage returns."""
    training, reader = TrainingProgress(), Reader()
    for text in log.splitlines():
        if reading := reader.read(text):
            training.add(reading, "", 0)
    return training


_PLAIN = ("source", "speaker", "unit", "at", "total", "fraction", "remaining_seconds", "heard_at")
