"""The values that a sweep may try."""

import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from airflow_trainer_provider._manifests.arguments import from_text
from airflow_trainer_provider._manifests.findings import shown, suggestion
from airflow_trainer_provider.exceptions import InvalidInputError

Value = bool | int | float | str
Values = dict[str, Value]

MAX_PARAMETERS = 20
MAX_CHOICES = 1024
MAX_TEXT = 200
_MAX_BOUND = 1e15  # Whole numbers are exact up to here, in the trigger form's JavaScript too.
_RANGE_KEYS = ("min", "max", "log", "integer")


@dataclass(frozen=True)
class Choices:
    points: Sequence[Value]

    @property
    def extremes(self) -> Sequence[Value]:
        return self.points

    def draw(self, chance: random.Random) -> Value:
        return self.points[int(chance.random() * len(self.points))]


@dataclass(frozen=True)
class Range:
    min: float
    max: float
    log: bool = False
    integer: bool = False  # Never guessed from the bounds, as the trigger form turns 1.0 into 1.

    @property
    def points(self) -> Sequence[Value] | None:
        return range(int(self.min), int(self.max) + 1) if self.integer else None

    @property
    def extremes(self) -> Sequence[Value]:
        return [self.nearest(self.min), self.nearest(self.max)]

    def draw(self, chance: random.Random) -> Value:
        margin = 0.5 if self.integer else 0  # Else rounding would give each end half the odds.
        low, high = self.min - margin, self.max + margin
        if self.log:
            return self.nearest(math.exp(chance.uniform(math.log(low), math.log(high))))
        return self.nearest(chance.uniform(low, high))

    def nearest(self, number: float) -> float:
        """Cut to the digits that a label shows, so that copying them gives the same training."""
        if self.integer:
            return int(min(max(round(number), self.min), self.max))
        digits = 4 + max(0, round(math.log10(max(abs(self.min), abs(self.max)) / (self.max - self.min))))
        return float(min(max(float(f"{number:.{digits}g}"), self.min), self.max))


@dataclass(frozen=True)
class Space:
    dimensions: Mapping[str, Choices | Range]

    @property
    def size(self) -> float:
        """Infinite if a range is not of whole numbers."""
        points = [dimension.points for dimension in self.dimensions.values()]
        return math.inf if None in points else math.prod(len(each or ()) for each in points)

    def grid(self) -> Iterator[Values]:
        for point in itertools.product(*(dimension.points or () for dimension in self.dimensions.values())):
            yield dict(zip(self.dimensions, point, strict=True))

    def draws(self, seed: str) -> Iterator[Values]:
        chance = random.Random(seed)
        while True:
            yield {name: dimension.draw(chance) for name, dimension in self.dimensions.items()}


def parse_space(given: Any) -> Space:
    if not isinstance(given, Mapping) or not given:
        _refuse("space", f'is {shown(given)}. Name what to vary, like {{"learning_rate": [0.001, 0.0001]}}')
    if len(given) > MAX_PARAMETERS:
        _refuse("space", f"has {len(given)} parameters. Vary at most {MAX_PARAMETERS}")
    for name in given:
        if not isinstance(name, str) or not name.strip() or len(name) > MAX_TEXT or not name.isprintable():
            _refuse("space", f"{shown(name)} is no name. Use one line of at most {MAX_TEXT} characters")
    # Sorted, as a database may hand a form's keys back in another order, which must give the same trials.
    return Space({name: _dimension(f"space.{name}", given[name]) for name in sorted(given)})


def identity(values: Any) -> str:
    """Tells True from 1, which Python's equality does not."""
    return json.dumps(values, sort_keys=True)


def label(values: Values) -> str:
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def _dimension(where: str, given: Any) -> Choices | Range:
    if isinstance(given, Mapping):
        return _range(where, given)
    if not isinstance(given, list | tuple) or not given:
        _refuse(where, f'is {shown(given)}. Give a list of values, or a range like {{"min": 0, "max": 0.1}}')
    if len(given) > MAX_CHOICES:
        _refuse(where, f"has {len(given):,} values. List at most {MAX_CHOICES:,}, or give a range")
    seen = set()
    for value in given:
        if not (_is_number(value) or isinstance(value, bool) or _is_short_text(value)):
            kinds = f"finite numbers, true, false, or text of at most {MAX_TEXT} characters"
            _refuse(where, f"holds {shown(value)}. Use {kinds}")
        if (key := (isinstance(value, bool), value)) in seen:
            _refuse(where, f"lists {shown(value)} twice. Keep one")
        seen.add(key)
    return Choices(tuple(given))


def _range(where: str, given: Mapping[Any, Any]) -> Range:
    for key in given.keys() - _RANGE_KEYS:
        _refuse(where, f"{shown(key)} is unknown. {suggestion(str(key), _RANGE_KEYS).removesuffix('.')}")
    given = {**given, **{key: from_text(given.get(key)) for key in ("min", "max")}}
    for key in ("min", "max"):
        if not _is_number(given[key]) or abs(given[key]) > _MAX_BOUND:
            _refuse(where, f"{key} is {shown(given[key])}. Give a number within {_MAX_BOUND:g} of 0")
    for key in ("log", "integer"):
        if not isinstance(given.get(key, False), bool):
            _refuse(where, f"{key} is {shown(given[key])}. Use true or false")
    span = Range(**given)
    if span.min >= span.max:
        _refuse(where, f"runs from {span.min} to {span.max}. Make min less than max, or list the one value")
    if span.log and span.min <= 0:
        _refuse(where, f"is on a log scale from {span.min}. Make min more than 0")
    if span.integer and (span.min % 1 or span.max % 1):
        _refuse(where, f"is of integers from {span.min} to {span.max}. Make both whole")
    return span


def _is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))


def _is_short_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= MAX_TEXT and "\0" not in value


def _refuse(where: str, problem: str) -> NoReturn:
    raise InvalidInputError(f"Invalid argument: {where}: {problem}{'' if problem.endswith('?') else '.'}")
