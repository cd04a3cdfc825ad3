"""What every engine's `train` step does: reach a step, carrying on from what earlier jobs have done."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .. import retention
from ..activity import announcing, megabytes_moved
from ..checkpoints import Checkpoints
from ..errors import BadInput, NotMadeYet, StepError, need_module
from ..files import make_shared_folder
from ..records import Record, image_warning, intact_record
from ..room import explaining_no_room, passing_if_full
from ..step import Checkpoint, Needs, Outputs, Step, option
from ..torchrun import is_first_node, torchrun
from ..workspace import Workspace
from .options import Options, TrainingOptions
from .recipe import BaseRecipe, TokensRecipe
from .run import Worker
from .trackers import credentials_for

_SOURCES = ("model", "dataset", "code")
_INPUTS = (*_SOURCES, "tokens", "converted", "packages")


@dataclass
class NotTrainedYet(NotMadeYet):
    folder: Path  # Of its checkpoints.
    last_step: int
    resumes: bool


@dataclass(frozen=True, kw_only=True)
class Train(Step[Checkpoint], Options):
    needs = Needs(holds="all nodes")

    model: str
    keep_days: float | None = option(None, "Days that its checkpoints stay unused. 0 is for ever.", ge=0)
    num_nodes: int = 1
    processes: int = 1
    device: str = "cpu"  # As PyTorch calls it.
    image: str = ""
    dag_run: dict[str, str] = field(default_factory=dict)
    sources: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def settings_from(cls, earlier: Mapping[str, Outputs]) -> dict[str, Any]:
        used = {name: earlier[name] for name in _SOURCES if name in earlier}
        sources = {name: each.get("source") or f"pvc://{each['path']}" for name, each in used.items()}
        revisions = {name: each["revision"] for name, each in used.items() if each.get("revision")}
        return {**super().settings_from(earlier), "sources": {**sources, "revisions": revisions}}

    def credentials(self) -> tuple[str, ...]:
        return credentials_for(self.report_to)

    @property
    def world_size(self) -> int:
        return self.num_nodes * self.processes

    def origin(self, **fingerprints: str) -> dict[str, Any]:
        """What it takes, beside the recipe, to make the weights again."""
        return {**self.sources, "image": self.image, "run": self.dag_run, "fingerprints": fingerprints}

    def use_devices(self, workspace: Workspace) -> None:
        """Call before PyTorch is imported."""
        if workspace.look_only or self.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            return
        backend = getattr(need_module("torch", "Training"), self.device, None)
        if (seen := backend.device_count() if backend else 0) < self.processes:
            raise BadInput(
                f"The job holds {self.processes} accelerators a node, and PyTorch sees {seen}. "
                "Check the site's runtime class and the image, or choose the hardware cpu."
            )

    def train(
        self, workspace: Workspace, recipe: BaseRecipe, steps: int, run: Callable[[], None]
    ) -> Checkpoint:
        """Calls `run` on this node, which must leave a whole checkpoint of `last_step(steps)`."""
        # No worker starts until the first node has joined, so all of them find the folder as it left it.
        checkpoints, last = recipe.checkpoints(workspace), self.last_step(steps)
        if not is_first_node():
            with checkpoints.fence.watched():
                run()
            return Checkpoint()
        with checkpoints.claimed(idling=not workspace.look_only) as lease:
            self.note_wishes(checkpoints)
            first = _first_step(workspace, checkpoints, last)
            reused = first and intact_record(checkpoints.path(first))
            warning = image_warning(workspace.relative(checkpoints.path(first)), reused) if reused else {}
            if not workspace.look_only:
                if first < last:
                    for path in self.reads(resuming=bool(first)):
                        workspace.rely_on(workspace.path(path))
                    workspace.verify_inputs()
                _run(checkpoints, run)
                lease.check()
            facts = checkpoints.facts(last)
            if facts is None:
                raise StepError(
                    f"Training ended without a whole checkpoint of step {last}. Its log may tell why."
                )
            with announcing("saving", megabytes_moved) if first < last else nullcontext():
                checkpoints.finish(last)
                retention.reserve(checkpoints.home, facts.pop("id"))
                if not workspace.look_only:  # No grace period is running, and an interruption loses nothing.
                    with suppress(PermissionError), passing_if_full():
                        checkpoints.replace_stamps(last, workspace.checksums)
            path = workspace.relative(checkpoints.path(last))
            return Checkpoint(
                path=path, cached=first == last, resumed_from=first, total_steps=steps, **facts, **warning
            )

    def last_step(self, steps: int) -> int:
        return min(self.stop_at_step or steps, steps)

    def reads(self, *, resuming: bool) -> list[str]:
        """The inputs that the framework will load, and that are so checked in full first."""
        return [self.model]

    def note_wishes(self, checkpoints: Checkpoints) -> None:
        if self.keep_days is not None:
            retention.keep_for(checkpoints.home, self.keep_days)
        retention.depend_on(checkpoints.home, filter(None, map(vars(self).get, _INPUTS)))


@dataclass(frozen=True, kw_only=True)
class TrainOnTokens(Train, TrainingOptions):
    """Runs a `Worker` on every device."""

    tokens: str

    def data(self, workspace: Workspace) -> Record:
        """The record of the tokens."""
        record = workspace.whole(self.tokens)
        if record["inputs"]["max_length"] != self.max_length:
            raise BadInput(
                f"The data was tokenized for another max_length than {self.max_length}. Preprocess it again."
            )
        return record

    def rows(self, workspace: Workspace) -> int:
        return int(self.data(workspace)["facts"]["rows"])

    def base_recipe(self, steps_in_all_epochs: float) -> dict[str, Any]:
        """The fields of `TokensRecipe`. Frameworks differ in what they do with a last, short batch."""
        return {
            "tokens": self.tokens,
            "steps": self.max_steps or math.ceil(steps_in_all_epochs),
            "max_length": self.max_length,
            "learning_rate": float(self.learning_rate),
            "warmup_ratio": float(self.warmup_ratio),
            "weight_decay": float(self.weight_decay),
            "global_batch_size": self.global_batch_size,
            "seed": self.seed,
        }

    def run_workers(self, workspace: Workspace, worker: type[Worker[Any]], recipe: TokensRecipe) -> None:
        made_from = self.data(workspace)["inputs"]
        origin = self.origin(model=made_from["model"], data=made_from["data"])
        if template := made_from.get("template"):  # For validation, and for the exports to carry.
            origin["chat_template"] = template
        settings = {
            **worker.own(asdict(self)),
            "recipe": asdict(recipe),
            "last": self.last_step(recipe.steps),
            "world_size": self.world_size,
            "origin": origin,
        }
        torchrun(worker(**settings), processes=self.processes)

    def reads(self, *, resuming: bool) -> list[str]:
        # A converted model is loaded only at the start. An adapter's base model is loaded every time.
        converted = vars(self).get("converted")
        return [self.tokens] if converted and resuming else [self.tokens, converted or self.model]

    def note_wishes(self, checkpoints: Checkpoints) -> None:
        super().note_wishes(checkpoints)
        if self.keep_checkpoints > 1:
            retention.keep_last(checkpoints.home, self.keep_checkpoints)


def _first_step(workspace: Workspace, checkpoints: Checkpoints, last: int) -> int:
    if workspace.force:
        if workspace.look_only:
            raise NotTrainedYet(checkpoints.home, last, resumes=False)
        checkpoints.start_afresh()
    checkpoints.remove_unsound(workspace.checksums)
    if workspace.look_only and not checkpoints.facts(last):
        raise NotTrainedYet(checkpoints.home, last, resumes=bool(checkpoints.latest(last)))
    return checkpoints.latest_sound(last, workspace.checksums)


def _run(checkpoints: Checkpoints, run: Callable[[], None]) -> None:
    with explaining_no_room(checkpoints.home.parent):
        make_shared_folder(checkpoints.folder)
        make_shared_folder(checkpoints.drafts)
        run()
