"""One rank of a training: Bridge's own `finetune`, watched."""

import contextlib
import multiprocessing
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

from ...reporting import say
from ...torchrun import is_leader
from ...workspace import Workspace
from ..cadence import NEVER
from ..run import TrainingRun, Worker
from .bridge import open_model
from .recipe import Execution, Recipe

_FAILING_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class MegatronWorker(Worker[Recipe], Execution, name="megatron-worker"):
    recipe_type = Recipe
    framework = "Megatron-Bridge"

    def train(self, workspace: Workspace, run: TrainingRun[Recipe]) -> None:
        # Sequence and context parallelism overlap their transfers only so.
        if run.recipe.tensor_parallel > 1 or self.context_parallel > 1:
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        model = workspace.path(self.model)
        provider = open_model(model, run.recipe.device).to_megatron_provider(load_weights=False)
        from megatron.bridge.training.callbacks import CallbackManager
        from megatron.bridge.training.finetune import finetune
        from megatron.bridge.training.gpt_step import forward_step

        from .config import configure

        config = configure(workspace, provider, run.recipe, self)
        config.dataset.first_step = run.resume_from
        config.train.exit_interval = run.last if run.last < run.recipe.steps else None
        config.checkpoint.save_interval = NEVER  # The watcher says when.
        config.checkpoint.hf_source_path = str(model)
        # Named outright: Bridge's own note of the latest checkpoint is written before that is whole.
        config.checkpoint.load = str(run.checkpoints.path(run.resume_from)) if run.resume_from else None

        callbacks, watcher = CallbackManager(), _Watcher(run)
        callbacks.register("on_train_start", watcher.began)
        callbacks.register("on_train_step_end", watcher.stepped)
        callbacks.register("on_checkpoint_save", watcher.saved)
        # Bridge exits with 0 when it stops early on purpose, and also when it cannot load a checkpoint.
        with contextlib.suppress(SystemExit):
            finetune(config, forward_step, callbacks)
        run.stop_requested = 0 < run.saved_step == run.step < run.last  # Only SIGTERM makes it save and go.


@dataclass
class _Watcher:
    """Bridge reports a save in the background when it is whole, some steps later, and does not say of which step."""

    run: TrainingRun[Recipe]
    being_saved: tuple[int, float] | None = None  # The step, and its loss.

    def began(self, context: Any) -> None:
        self.run.began(context.state.train_state.step)
        if context.state.cfg.checkpoint.async_save:
            for writer in multiprocessing.active_children():
                threading.Thread(target=_end_with, args=[writer], daemon=True).start()

    def stepped(self, context: Any) -> None:
        import torch
        from megatron.bridge.training.checkpointing import maybe_finalize_async_save

        # Only the last pipeline stage knows the loss, so its clock decides for all ranks too.
        step = context.state.train_state.step + 1
        own = [float(context.loss_dict.get("lm loss", 0)), float(self.run.cadence.is_due(step))]
        shared = torch.tensor(own, device=self.run.recipe.device)
        torch.distributed.broadcast(shared, src=torch.distributed.get_world_size() - 1)
        loss, is_due = shared.tolist()
        self.run.stepped(step, loss, float(context.grad_norm or 0))
        context.state.cfg.checkpoint.save_interval = step if is_due else NEVER
        if is_due or step == self.run.last:
            self.run.saving()
        if is_due:
            # One at a time, or a slow volume would fill the pod's memory with copies.
            maybe_finalize_async_save(context.state, context.state.cfg.checkpoint, blocking=True)
            self.being_saved = step, self.run.loss

    def saved(self, context: Any) -> None:
        import torch

        # Any other save is of the last step, after which Bridge waits for it.
        step, loss = self.being_saved or (self.run.step, self.run.loss)
        self.being_saved = None
        if is_leader():
            checkpoint = self.run.checkpoints.draft(step)
            for file in checkpoint.glob("hf/adapter_*"):  # To where exports look for an adapter.
                file.rename(checkpoint / file.name)
        self.run.saved(step, loss=loss)
        self.run.prune()
        torch.distributed.barrier()  # A rank that left first would get the leader killed as it seals.


def _end_with(writer: multiprocessing.process.BaseProcess) -> None:
    """Bridge would wait for a dead one for ever, holding every GPU."""
    writer.join()
    if writer.exitcode:
        time.sleep(_FAILING_SECONDS)  # A rank that is failing kills it, and has its own cause to report.
        say(
            f"The process that saves in the background ended with code {writer.exitcode}. "
            "Give the pod more memory, or turn async_save off."
        )
        for other in multiprocessing.active_children():
            other.kill()
        os._exit(1)
