"""Learns how fast a job makes progress, and so how long it may go without any before it counts as stalled."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, Literal, Self

from airflow_trainer_provider._lifecycle.progress_parsing import Activity, Reading
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._stored import load

MINUTE, HOUR = 60.0, 3600.0


class Stage(StrEnum):
    """What explains the time since a job's last progress. Each ends the sentence "It is ..."."""

    STARTING = "starting up"
    TRAINING = "training"
    SAVING = "saving a checkpoint"
    EVALUATING = "evaluating"
    FINISHING = "at its last step"


# The least that "auto" allows. A save or an evaluation that nothing announces has to fit into TRAINING's.
LEAST = {
    Stage.STARTING: 2 * HOUR,
    Stage.TRAINING: 30 * MINUTE,
    Stage.SAVING: 2 * HOUR,
    Stage.EVALUATING: 2 * HOUR,
    Stage.FINISHING: 6 * HOUR,
}
LEAST_IF_ANNOUNCED = 10 * MINUTE  # For the training of a job that announces its pauses in our own line.
LEAST_IF_UNKNOWN = 4 * HOUR  # Until its pace is known.
LEARNING_SECONDS = 3.0  # Steps that a buffer held back come all at once, and so say nothing of the pace.
MARGIN = 4  # Times the longest such wait that the job has come through.
STRETCH = 10  # Times an explicit duration, in every stage but TRAINING.

OUR_LINE = "airflow_trainer"


@dataclass(frozen=True)
class Pulse:
    """What a job's log says of its health. Times are the cluster's."""

    quiet_since: float | None = None  # None where we cannot tell.
    allowance: float = LEAST[Stage.STARTING]  # What "auto" allows now.
    stage: Stage = Stage.STARTING
    readable: bool = False  # It has printed progress. Until then, new output stands in for that.
    step: float | None = None
    furthest: float | None = None
    furthest_at: float | None = None
    diverged: str | None = None
    is_known: bool = False  # Its pace has been measured.
    usual: float = 0.0  # The longest that this stage has taken.
    in_steps: bool = True  # Or else the log gives only epochs.

    def stalls_at(self, timeout: float | Literal["auto"]) -> float | None:
        if self.quiet_since is None:
            return None
        if timeout == "auto":
            return self.quiet_since + self.allowance if self.readable else None
        if self.stage is Stage.TRAINING:
            return self.quiet_since + timeout
        stretched = min(max(STRETCH * timeout, MARGIN * self.usual), self.allowance)
        return self.quiet_since + max(timeout, stretched)

    def describe(self, now: float) -> str:
        """A whole sentence."""
        if self.quiet_since is None:
            return "Its progress cannot be seen."
        lasted = _duration(now - self.quiet_since)
        if not self.readable:
            return f"It has printed no progress, and nothing new for {lasted}."
        where = "" if self.step is None else f" since {_place(self.step, self.in_steps)}"
        during = "" if self.stage is Stage.TRAINING else f", while {self.stage}"
        return f"It has made no progress for {lasted}{where}{during}."


@dataclass
class Pace:
    """It is told what the log shows, and when that arrived. All of it is stored on the job."""

    __pydantic_config__: ClassVar = {"allow_inf_nan": False}

    # Of the job, through all its generations of pods.
    readable: bool = False
    first_rank_tells: bool = False  # Rank 0 prints the loss, so no other need be listened to.
    announces: bool = False
    learned: float = 0.0  # Seconds of steady progress, in which no gap counts for more than one.
    longest_gap: float = 0.0
    longest_pause: float = 0.0
    longest_start: float = 0.0
    in_steps: bool = False
    total: float | None = None
    furthest: float | None = None
    furthest_at: float | None = None
    stopped_at: float | None = None  # The step at which the last generation ended,
    stops: int = 0  # and how many in a row did.
    diverged: str | None = None

    # Of its present generation.
    generation: str = ""
    began: float = 0.0
    quiet_since: float = 0.0
    moves: int = 0  # Counted only as far as it takes to tell that start-up is over.
    step: float | None = None
    stride: float = 0.0
    activity: Activity | None = None
    activity_lasts: int = 0  # For so many more moves.

    @classmethod
    def from_dict(cls, stored: Object) -> Self:
        """A damaged pace reads as a new one, which is the most patient."""
        with suppress(ValueError):
            return load(cls, stored) if stored else cls()
        return cls()

    def to_dict(self) -> Object:
        return {name: value for name, value in vars(self).items() if value != getattr(Pace, name)}

    def begin(self, generation: str, now: float) -> None:
        """New pods have to start up, and may go back to an earlier step."""
        if self.step is not None:
            self.stops = self.stops + 1 if self.step == self.stopped_at else 1
            self.stopped_at = self.step
        self.generation, self.began, self.quiet_since = generation, now, now
        self.moves, self.step, self.stride = 0, None, 0.0
        self.activity, self.activity_lasts = None, 0

    def excuse(self, now: float) -> None:
        """The time until now does not count against the job, as there may have been progress that we missed."""
        self.quiet_since = max(self.quiet_since, now)

    def hear(self, reading: Reading, now: float, gap: float = 0.0) -> None:
        """`gap` is the time between the last reading that advanced and this one, as the job wrote them."""
        if reading.unit == "step" and reading.at is not None and not self.in_steps:
            self.in_steps, self.step, self.furthest, self.total = True, None, None, None
        counts = (reading.unit == "step") == self.in_steps
        if counts and reading.total is not None:
            self.total = reading.total or None
        self.readable |= reading.source == OUR_LINE and reading.at is not None  # Even at step 0.
        if reading.advanced:
            self._move(reading, now, gap)
            if counts and reading.at is not None:
                self._reach(reading.at, now)
        if reading.activity:
            self._pause(reading.activity, reading.source == OUR_LINE, now)
        if reading.not_finite and not self.diverged:
            where = "" if self.step is None else f" at {_place(self.step, self.in_steps)}"
            self.diverged = f"The loss became NaN or infinite{where}."

    @property
    def is_known(self) -> bool:
        return self.learned >= LEARNING_SECONDS

    @property
    def stage(self) -> Stage:
        if self.total and self.step is not None and self.step + self.stride >= self.total:
            return Stage.FINISHING  # The last step need not be one that is logged.
        if self.activity:
            return Stage.SAVING if self.activity == "saving" else Stage.EVALUATING
        return Stage.STARTING if self.moves < 2 else Stage.TRAINING

    def pulse(self, *, watched: bool) -> Pulse:
        stage = self.stage
        usual = {Stage.STARTING: self.longest_start, Stage.TRAINING: 0.0}.get(stage, self.longest_pause)
        least = LEAST_IF_ANNOUNCED if stage is Stage.TRAINING and self.announces else LEAST[stage]
        if not self.is_known:
            # Output may come in bursts, and then the wait for the first is all that tells of the next.
            least = max(least, LEAST_IF_UNKNOWN, MARGIN * self.longest_start)
        allowance = max(least, MARGIN * max(usual, self.longest_gap))
        if self.step is not None and self.step == self.stopped_at:
            # A job that falls silent at the same step again is probably at work there.
            allowance *= MARGIN ** min(self.stops, 3)
        return Pulse(
            quiet_since=self.quiet_since if watched else None,
            allowance=allowance,
            stage=stage,
            readable=self.readable,
            step=self.step,
            furthest=self.furthest,
            furthest_at=self.furthest_at,
            diverged=self.diverged,
            is_known=self.is_known,
            usual=usual,
            in_steps=self.in_steps,
        )

    def _move(self, reading: Reading, now: float, gap: float) -> None:
        if self.moves < 2:
            # A first count may be only where it resumes, with the compiling still to come. A loss is a step done.
            self.moves = 2 if "loss" in reading.metrics else self.moves + 1
            self.longest_start = max(self.longest_start, round(now - self.began, 1))
        elif self.activity:
            self.longest_pause = max(self.longest_pause, round(gap, 1))
        else:
            self.longest_gap = max(self.longest_gap, round(gap, 1))
            self.learned = min(self.learned + min(gap, 1.0), LEARNING_SECONDS)
        self.readable = True
        self.activity_lasts = max(self.activity_lasts - 1, 0)
        if not self.activity_lasts:
            self.activity = None
        self.excuse(now)

    def _reach(self, step: float, now: float) -> None:
        self.stride = 0.0 if self.step is None else max(step - self.step, 0.0)
        self.step = step
        if self.furthest is None or step > self.furthest:
            self.furthest, self.furthest_at = step, now

    def _pause(self, activity: Activity, in_our_line: bool, now: float) -> None:
        # A framework may announce on another rank or stream than its steps, so the step before can come after.
        self.activity, self.activity_lasts = activity, 1 if in_our_line else 2
        self.announces |= in_our_line
        self.excuse(now)


def _place(step: float, in_steps: bool) -> str:
    return f"step {step:.0f}" if in_steps else f"epoch {step:g}"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 2 * MINUTE else f"{seconds / MINUTE:.0f} minutes"
