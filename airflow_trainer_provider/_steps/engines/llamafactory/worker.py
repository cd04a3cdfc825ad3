"""One rank of a training: LlamaFactory's own `run_exp`, watched."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...data.kinds import Stage
from ...workspace import Workspace
from ..recipe import TokensRecipe
from ..run import COLLECTIVE_MINUTES, TrainingRun, Worker
from .loading import has_experts
from .options import quieten


@dataclass(frozen=True)
class Recipe(TokensRecipe):
    checkpoint_name = "checkpoint-{}"

    method: str
    options: dict[str, Any]
    device: str
    shards: int  # DeepSpeed and FSDP deal the optimizer's state out, and resume only on as many processes.
    stage: Stage = "sft"


@dataclass(frozen=True, kw_only=True)
class LlamaFactoryWorker(Worker[Recipe], name="llamafactory-worker"):
    recipe_type = Recipe
    framework = "LlamaFactory"

    dataset: str

    def train(self, workspace: Workspace, run: TrainingRun[Recipe]) -> None:
        quieten()
        if run.recipe.device == "cpu":
            # Several ranks would call it cpu:0, onto which no optimizer can be loaded.
            os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        from llamafactory.train.tuner import run_exp

        from .batching import Batching
        from .cpu import in_float32
        from .watcher import Ended, Watcher

        batching = Batching(run.recipe)
        _treat_references([batching.pack_if_safe, *([in_float32] if run.recipe.device == "cpu" else [])])
        arguments = {
            **_arguments(
                run.recipe, self.micro_batch_size, self.world_size, has_experts(workspace.path(self.model))
            ),
            "model_name_or_path": str(workspace.path(self.model)),
            "tokenized_path": str(workspace.path(run.recipe.tokens)),
            "output_dir": str(run.checkpoints.drafts),
            # Named outright: LlamaFactory would take the newest, which may lie beyond `last`.
            "resume_from_checkpoint": str(run.checkpoints.path(run.resume_from)) if run.resume_from else None,
            "overwrite_output_dir": True,  # Deletes no checkpoint, and only stops that search.
        }
        validation = workspace.path(self.dataset) / "validation.jsonl"
        watcher = Watcher(run, workspace.path(self.model), validation)
        with contextlib.suppress(Ended):
            run_exp(arguments, [batching, watcher])


def _treat_references(treatments: list[Callable[[Any], object]]) -> None:
    """A reference model must compute just as the trained one does, and no callback is handed it."""
    from llamafactory.train import dpo, kto, trainer_utils

    def create(*arguments: Any) -> Any:
        if (model := trainer_utils.create_ref_model(*arguments)) is not None:
            for treat in treatments:
                treat(model)
        return model

    dpo.workflow.create_ref_model = kto.workflow.create_ref_model = create


def _arguments(
    recipe: Recipe, micro_batch_size: int, world_size: int, experts: bool = False
) -> dict[str, Any]:
    from transformers.utils import is_torch_bf16_gpu_available

    defaults: dict[str, Any] = {"lr_scheduler_type": "cosine", "report_to": "none", "disable_tqdm": True}
    defaults["ddp_timeout"] = 60 * COLLECTIVE_MINUTES
    if recipe.device == "cpu":
        defaults |= {"use_cpu": True, "ddp_backend": "gloo", "disable_gradient_checkpointing": True}
    elif not recipe.options.keys() & {"bf16", "fp16", "pure_bf16"}:
        defaults["bf16" if recipe.device == "npu" or is_torch_bf16_gpu_available() else "fp16"] = True
    if recipe.method == "qlora":
        # Experts stay in half precision, and unlike linear layers do not cast what a norm hands them.
        defaults |= {"quantization_bit": 4, "upcast_layernorm": not experts}
    return {
        **defaults,
        "template": "empty",  # The data has its template already.
        **recipe.options,
        # Its own stage for text would not train the end of a document, where that token also pads.
        "stage": "sft" if recipe.stage == "pretrain" else recipe.stage,
        "do_train": True,
        "dataset": "prepared",  # Required, though unread beside tokenized_path.
        "finetuning_type": "full" if recipe.method == "full" else "lora",
        "cutoff_len": recipe.max_length,
        "max_steps": recipe.steps,
        "learning_rate": recipe.learning_rate,
        "warmup_steps": int(recipe.warmup_ratio * recipe.steps),
        "weight_decay": recipe.weight_decay,
        "seed": recipe.seed,
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": recipe.global_batch_size // (micro_batch_size * world_size),
        "save_strategy": "no",  # The watcher says when.
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # It would show an earlier loss in place of a NaN.
    }
