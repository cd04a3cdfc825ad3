"""Tells the run what transformers' Trainer has done, and the Trainer when to save and stop."""

import math
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ...activity import announce
from ...data.chat import load_encoder
from ...evaluate.losses import measure_rows, sample
from ...evaluate.scores import WIN_RATE
from ...torchrun import is_leader, leave_process_group
from ..run import TrainingRun
from .cpu import in_float32
from .options import RESHAPING, pick
from .worker import Recipe


class Ended(Exception):
    """Leaves LlamaFactory before it writes the model a second time, beside the checkpoints."""


@dataclass
class Watcher(TrainerCallback):
    run: TrainingRun[Recipe]
    base: Path
    validation: Path
    signalled: bool = False  # This rank has had a SIGTERM.

    def on_init_end(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        if self.run.recipe.device == "cpu":
            in_float32(model)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.run.began(state.global_step)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Ranks hear of a SIGTERM at different moments and have their own clocks, and must save the same step.
        own = [self.signalled, self.run.cadence.is_due(state.global_step)]
        votes = torch.tensor(own, dtype=torch.int64, device=args.device)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(votes)
        self.run.stop_requested, is_due = map(bool, votes.tolist())
        control.should_training_stop = self.run.stop_requested or state.global_step >= self.run.last
        control.should_save = control.should_training_stop or is_due

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:  # In float16 a gradient overflows now and then by design, and its step is skipped.
            grad_norm = float(logs.get("grad_norm") or 0)
            self.run.stepped(state.global_step, float(logs["loss"]), grad_norm, may_overflow=args.fp16)
            if control.should_save:
                self.run.saving()

    def on_save(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # Every rank writes a part.
        self.run.saved(step := state.global_step, validation_loss=None)
        # Only now, so that a kill meanwhile costs no checkpoint.
        if step == self.run.last or not self.run.stop_requested:
            self._validate(model, step)
        self.run.prune()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # A rank that left first would get the leader killed as it seals.
            leave_process_group()
        raise Ended

    def _validate(self, model: Any, step: int) -> None:
        """As the evaluate step measures it. Every rank takes part, as each may hold a share of the weights."""
        announce("evaluating")
        recipe, saved = self.run.recipe, self.run.checkpoints.path(step)
        encoder = load_encoder(
            saved if pick(recipe.options, RESHAPING) else self.base,
            template=self.run.origin.get("chat_template", ""),
            trust_remote_code=bool(recipe.options.get("trust_remote_code")),
        )
        model.eval()  # The next step turns training back on.
        with torch.no_grad():
            measured = measure_rows(sample(self.validation), model, encoder, recipe.max_length)
        # A loss on the wanted answers would be drawn beside a preference loss, which it says nothing about.
        name, score = (
            (WIN_RATE, measured[WIN_RATE]) if WIN_RATE in measured else ("validation_loss", measured["loss"])
        )
        if score is None or not is_leader():
            return
        if not math.isfinite(score):
            self.run.checkpoints.remove(saved, "its weights give no finite loss")
        self.run.check_finite(step, score, 0)
        self.run.validated(name, score)
