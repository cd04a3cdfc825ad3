"""One rank's part in a training. An engine's hooks tell the `TrainingRun` what its framework has done."""

import math
import os
import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from .. import stacks
from ..activity import announcing, bytes_in
from ..checkpoints import Checkpoints
from ..errors import BadInput, StepError, Terminated
from ..reporting import progress, say
from ..step import Outputs, Step
from ..torchrun import check_world_size, is_leader
from ..workspace import Workspace
from .cadence import Cadence
from .recipe import TokensRecipe
from .trackers import Tracker, Trackers

# How long ranks wait for each other. They do so during a save, which on a slow volume outlasts the frameworks' limits.
COLLECTIVE_MINUTES = 60
KEPT_WHILE_TRAINING = 2

Recipe = TypeVar("Recipe", bound=TokensRecipe)


@dataclass
class TrainingRun(Generic[Recipe]):
    recipe: Recipe
    checkpoints: Checkpoints
    last: int
    cadence: Cadence
    origin: dict[str, Any] = field(default_factory=dict)
    trackers: Trackers = field(default_factory=Trackers)

    def __post_init__(self) -> None:
        self.resume_from = self.step = self.checkpoints.latest(self.last)
        self.saved_step = 0
        self.loss = math.nan
        self.stop_requested = False  # Some rank has had a SIGTERM, if not this one.
        self._stepped_at = time.monotonic()
        self._announcement = ExitStack()

    def began(self, step: int) -> None:
        if step != self.resume_from:
            raise StepError(
                f"The framework began at step {step}, not {self.resume_from}. Set force to train afresh."
            )
        self._stepped_at = time.monotonic()

    def stepped(self, step: int, loss: float, grad_norm: float, *, may_overflow: bool = False) -> None:
        self.check_finite(step, loss, 0 if may_overflow else grad_norm)
        self.step, self.loss = step, loss
        before, self._stepped_at = self._stepped_at, time.monotonic()
        stacks.stepped(self._stepped_at - before)
        self._report(grad_norm=round(grad_norm, 4))
        if self.cadence.news and is_leader():
            say(self.cadence.news)

    def saving(self) -> None:
        """The framework is about to save. Call after `stepped`, as a step ends what was announced."""
        self.cadence.saving()
        if is_leader():
            self._announcement.close()
            self._announcement.enter_context(announcing("saving", lambda: bytes_in(self.checkpoints.drafts)))

    def saved(self, step: int, **facts: Any) -> None:
        """Call once every rank has written its part."""
        if is_leader():
            inputs = {"origin": self.origin, "settings": self.recipe.settings()}
            world_size = int(os.environ.get("WORLD_SIZE", 1))
            self.checkpoints.seal(step, inputs, **{"loss": self.loss, "world_size": world_size, **facts})
            self._announcement.close()
            say(f"Saved the checkpoint of step {step}.")
        self.saved_step = step

    def validated(self, name: str, score: float) -> None:
        """Of the checkpoint that was just saved. Call on the leader."""
        self.checkpoints.add_facts(self.saved_step, **{name: score})
        self._report(**{name: round(score, 6)})

    def prune(self) -> None:
        if is_leader():
            self.checkpoints.prune(self.saved_step, KEPT_WHILE_TRAINING)

    def check_finite(self, step: int, loss: float, grad_norm: float) -> None:
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise BadInput(
                f"Training diverged at step {step}: the loss is {loss:.4g} and the gradient's norm "
                f"{grad_norm:.4g}. Lower learning_rate, which is {self.recipe.learning_rate:g}."
            )

    def _report(self, **numbers: float) -> None:
        if is_leader():
            numbers = {"loss": round(self.loss, 6), **numbers}
            progress(self.step, self.last, **numbers)
            self.trackers.log(self.step, numbers)


@dataclass(frozen=True, kw_only=True)
class Worker(Step[Outputs], Generic[Recipe]):
    """What torchrun starts on each device."""

    recipe_type: ClassVar[type[Any]]
    framework: ClassVar[str]

    model: str
    recipe: dict[str, Any]
    last: int
    micro_batch_size: int
    checkpoint_every: int | str
    world_size: int
    origin: dict[str, Any]
    report_to: list[Tracker] = field(default_factory=list)

    def train(self, workspace: Workspace, run: TrainingRun[Recipe]) -> None:
        raise NotImplementedError

    def run(self, workspace: Workspace) -> Outputs:
        check_world_size(self.world_size)
        stacks.offer()
        recipe, cadence = self.recipe_type(**self.recipe), Cadence(self.checkpoint_every, self.world_size)
        run = TrainingRun(recipe, recipe.checkpoints(workspace), self.last, cadence, self.origin)
        done = run.resume_from == self.last
        if is_leader():
            say(f"Step {self.last} has been reached already." if done else f"Training from step {run.step}.")
        if done:
            return {}
        with closing(run.trackers), run.checkpoints.fence.explaining() if is_leader() else nullcontext():
            if is_leader():
                progress(run.step, self.last)  # From here on, a hang before the first step is noticed too.
                run.trackers.open(self.report_to, workspace, recipe, self.origin.get("run", {}))
            self.train(workspace, run)
            if run.saved_step == self.last:
                run.trackers.finished.set()
        if run.stop_requested:
            raise Terminated
        if run.saved_step != self.last:
            raise StepError(f"{self.framework} stopped unasked before step {self.last}. Its log tells why.")
        return {}
