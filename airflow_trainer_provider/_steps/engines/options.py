"""The options that go in a pipeline's `training`. An engine adds its own in a subclass."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..data.kinds import KIND_FOR, Stage
from ..data.template_files import given_template
from ..data.tokens import tokenize
from ..errors import BadInput
from ..step import Outputs, option
from ..workspace import Workspace
from .cadence import check_cadence
from .trackers import Tracker


def stage_option(*stages: Stage) -> Any:
    """For an engine that can train only these."""

    def check(stage: Stage) -> None:
        if stage not in stages:
            own = " and ".join(stages)
            raise BadInput(f"this engine trains {own}, and not {stage}. Use the engine llamafactory.")

    about = ", ".join(f"{stage} for {KIND_FOR[stage]} rows" for stage in stages)
    return option("sft", f"What to train: {about}.", check=check, json_schema_extra={"enum": list(stages)})


@dataclass(frozen=True, kw_only=True)
class Options:
    stop_at_step: int = option(0, "Stop there, on an unchanged schedule, unless 0.", ge=0)
    report_to: list[Tracker] = option([], "Where to report while it trains: tensorboard, wandb or mlflow.")

    @classmethod
    def spelt(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """What a user gave, by the names of these fields."""
        return given

    def check(self, device: str, world_size: int) -> None:
        """Raises BadInput where the options cannot work on so many processes."""


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    """Those of an engine that trains on batches of tokens."""

    stage: Stage = stage_option("sft")
    chat_template: str = option("", "A chat template's text, in place of the model's own.", max_length=32_000)
    chat_template_kwargs: dict[str, Any] = option({}, 'Its arguments, such as {"enable_thinking": false}.')
    learning_rate: float = option(
        1e-5, "At its peak. Try 1e-5 for all weights, and 1e-4 for LoRA.", gt=0, le=1
    )
    epochs: float = option(1, "Passes over the data.", gt=0, le=10_000)
    max_steps: int = option(0, "Steps to train in place of epochs, unless 0.", ge=0)
    global_batch_size: int = option(8, "Rows in one step, over all devices.", ge=1)
    micro_batch_size: int = option(1, "Rows on one device at a time. Lower it to save memory.", ge=1)
    max_length: int = option(2048, "Tokens in a row. Longer rows are reported and cut.", ge=2)
    warmup_ratio: float = option(0.1, "The share of steps in which the learning rate rises.", ge=0, lt=1)
    weight_decay: float = option(0, "AdamW's.", ge=0, le=10)
    seed: int = option(1, "Decides the order of the rows.", ge=1)
    checkpoint_every: int | str = option(
        200, 'Steps between checkpoints, a duration such as "30m", or "auto".', check=check_cadence
    )
    keep_checkpoints: int = option(1, "How many of the last checkpoints stay when it ends.", ge=1)

    def check(self, device: str, world_size: int) -> None:
        if self.global_batch_size % (at_once := self.micro_batch_size * world_size):
            raise BadInput(
                f"global_batch_size is {self.global_batch_size}. Make it a multiple of {at_once}, which is "
                f"micro_batch_size ({self.micro_batch_size}) times the copies of the model ({world_size})."
            )

    def tokenize(self, workspace: Workspace, model: str, dataset: str, **more: Any) -> Outputs:
        template = given_template(workspace.path(model), self.chat_template, self.chat_template_kwargs)
        settings = {"max_length": self.max_length, "stage": self.stage, "template": template, **more}
        return tokenize(workspace, model=model, dataset=dataset, **settings)
