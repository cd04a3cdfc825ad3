"""When a training saves: every so many steps, every so often, or as often as the cost of a save is worth."""

import math
import re
import time
from collections.abc import Callable

from ..errors import BadInput

AUTO = "auto"
NEVER = 2**31 - 1  # As a framework's own interval in steps.
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?) ?([dhms]) ?"
# Assumed: an interruption that leaves no time to save comes this often, and sooner with more devices than these.
_INTERRUPTED_SECONDS, _INTERRUPTED_DEVICES = 40 * 3600, 1024
_UNMEASURED_SECONDS = 300
_SHORTEST_SECONDS = 60


def check_cadence(every: int | str) -> None:
    if every != AUTO and not (0 < (steps_in(every) or 0) <= NEVER or _seconds_in(every)):
        raise BadInput(
            f'{every!r} is no interval. Give steps from 1 on, a duration such as "30m", or "auto".'
        )


def steps_in(every: int | str) -> int | None:
    """None if the clock decides. A template or a form gives a number as text."""
    found = re.fullmatch(r"\+?(\d+)(\.0*)?", str(every).strip())
    return int(found[1]) if found else None


def _seconds_in(every: int | str) -> float | None:
    if not re.fullmatch(f"(?:{_PART})+", text := str(every).strip()):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))


def best_interval(save_seconds: float, devices: int) -> float:
    """Young's formula: saving then takes as much time as interruptions are expected to lose."""
    between = _INTERRUPTED_SECONDS * min(1, _INTERRUPTED_DEVICES / devices)
    return max(math.sqrt(2 * save_seconds * between), _SHORTEST_SECONDS)


class Cadence:
    """Each rank has one. Their clocks differ, so they must agree on what it says before they act on it.

    A save's cost is how much longer than usual the next step takes to come. That counts all that goes with
    it, such as validation, and of a save in the background only what holds the training up.
    """

    def __init__(self, every: int | str, devices: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._steps, self._is_auto, self._devices, self._clock = (
            steps_in(every),
            every == AUTO,
            devices,
            clock,
        )
        self.seconds = _seconds_in(every) or _UNMEASURED_SECONDS
        self.news = ""  # For the log, if the last step has changed the interval.
        self._trained = self._step_seconds = 0.0
        self._stepped_at: float | None = None
        self._is_saving = False

    def is_due(self, step: int) -> bool:
        """Call once after each step."""
        if self._steps:
            return step % self._steps == 0
        now, self.news = self._clock(), ""
        took = 0 if self._stepped_at is None else now - self._stepped_at
        if self._is_saving and self._is_auto:
            cost = max(took - self._step_seconds, 0)
            self.seconds = best_interval(cost, self._devices)
            self.news = (
                f"That save cost {cost:.1f} seconds, so the next is in {self.seconds / 60:.0f} minutes."
            )
        if not self._is_saving or took < self._step_seconds:
            self._step_seconds = took
        self._trained += self._step_seconds
        self._stepped_at, self._is_saving = now, False
        return self._trained >= self.seconds

    def saving(self) -> None:
        """The ranks have agreed to save the step that was just taken."""
        self._trained, self._is_saving = 0, True
