"""Measures a model on prepared rows with transformers, whichever engine did the training."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..activity import announcing_each
from ..data.chat import Encoder, load_encoder
from ..data.kinds import Row, kind_of, prepared_rows
from ..errors import StepError, need_module
from ..models import was_trained_trusting_its_code
from ..reporting import say
from ..step import Outputs, Step
from ..workspace import Workspace
from .answers import answer, shorten
from .devices import load_for_measuring, open_devices, release

RULES = 2  # Of which tokens count. A baseline's stored scores must be from under the same.
SPLITS = ("train", "validation")
MOST_ROWS = 200
_BATCH_TOKENS = 1024
_IGNORED = -100

Measured = dict[str, float | None]


@dataclass(frozen=True)
class _Sequence:
    row: int
    is_wanted: bool  # It is no rejected answer, nor one that is labelled bad.
    tokens: Any
    labels: Any

    @property
    def counted(self) -> int:
        return int((self.labels[1:] != _IGNORED).sum())


@dataclass(frozen=True, kw_only=True)
class MeasureLosses(Step[Outputs], name="measure-losses"):
    """Measures what `evaluate` would on each split, for one model, and stores nothing."""

    model: str
    dataset: str
    max_length: int
    max_rows: int
    device: str = "cpu"

    def run(self, workspace: Workspace) -> Outputs:
        open_devices(self.device)
        folder, rows = workspace.path(self.model), sample_splits(workspace.path(self.dataset), self.max_rows)
        return measure(folder, rows, None, self.max_length, was_trained_trusting_its_code(folder))


def sample_splits(dataset: Path, size: int) -> dict[str, list[Row]]:
    return {split: sample(dataset / f"{split}.jsonl", size) for split in SPLITS}


def sample(file: Path, size: int = MOST_ROWS) -> list[Row]:
    """The same rows every time, from all over the file."""
    with file.open("rb") as lines:
        count = sum(1 for _ in lines)
    chosen = set(random.Random(0).sample(range(count), min(size, count)))
    return [row for index, row in enumerate(prepared_rows(file)) if index in chosen]


def measure(
    folder: Path,
    rows: dict[str, list[Row]],
    question: Row | None,
    max_length: int,
    trusted: bool,
    template: str = "",
) -> dict[str, Any]:
    torch = need_module("torch", "Evaluation")
    say(f"Measuring {folder.name} on {sum(map(len, rows.values()))} rows.")
    encoder = load_encoder(folder, template=template, trust_remote_code=trusted)
    model = load_for_measuring(folder, trusted)
    with torch.inference_mode():
        train, validation = (measure_rows(rows[split], model, encoder, max_length) for split in SPLITS)
        found: dict[str, Any] = {"train_loss": train["loss"], "validation_loss": validation["loss"]}
        if "win_rate" in train:
            found["win_rate"] = validation.get("win_rate")
        may_lack_loss = kind_of(rows["train"][0]) == "labelled"  # Every answer may be labelled bad.
        if (train["loss"] is None and not may_lack_loss) or not all(
            math.isfinite(x or 0) for x in found.values()
        ):
            raise StepError(f"The model in {folder} has no usable loss: {found}. Check its training log.")
        if question:
            found["answer"] = shorten(answer(model, encoder, question))
    del model
    release()
    return found


def measure_rows(rows: list[Row], model: Any, encoder: Encoder, max_length: int) -> Measured:
    """The `loss` per wanted token, and for rows that rank answers the `win_rate`. Ranks share the work."""
    sequences = sorted(_sequences(rows, encoder, max_length), key=lambda each: -len(each.tokens))
    scored = list(zip(sequences, _summed_losses(model, sequences), strict=True))
    counted = sum(each.counted for each in sequences if each.is_wanted)
    measured: Measured = {
        "loss": sum(loss for each, loss in scored if each.is_wanted) / counted if counted else None
    }
    if rows and (kind := kind_of(rows[0])) in ("preference", "labelled"):
        measured["win_rate"] = _win_rate(scored, within_rows=kind == "preference")
    return measured


def _win_rate(scored: list[tuple[_Sequence, float]], *, within_rows: bool) -> float | None:
    """By the loss per token, as by its sum the shorter answer would nearly always win. A tie counts half."""
    if not all(math.isfinite(loss) for _, loss in scored):
        return math.nan
    good, bad = (
        [(each.row, loss / each.counted) for each, loss in scored if each.is_wanted == wanted]
        for wanted in (True, False)
    )
    wins = [
        0.5 if one == other else float(one < other)
        for row, one in good
        for other_row, other in bad
        if row == other_row or not within_rows
    ]
    return sum(wins) / len(wins) if wins else None


def _sequences(rows: list[Row], encoder: Encoder, max_length: int) -> Iterator[_Sequence]:
    import torch

    for index, row in enumerate(rows):
        for place, encoded in enumerate(encoder.encode(row)):
            tokens, trained = (torch.tensor(values[:max_length]) for values in encoded)
            if trained[1:].any():
                is_wanted = place == 0 if kind_of(row) == "preference" else row.get("label", True)
                yield _Sequence(index, is_wanted, tokens, tokens.where(trained, _IGNORED))


def _summed_losses(model: Any, sequences: list[_Sequence]) -> list[float]:
    """Of each sequence, over its trained tokens. The longest come first."""
    import torch

    batches, start = [], 0
    while start < len(sequences):
        batches.append(slice(start, start := start + max(1, _BATCH_TOKENS // len(sequences[start].tokens))))
    rank, ranks = 0, 1
    if torch.distributed.is_initialized():
        rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    losses = torch.zeros(len(sequences), device=model.device)
    for batch in announcing_each("evaluating", mine := batches[rank::ranks]):
        losses[batch] = _forward(model, sequences[batch])
    if len(mine) < len(batches[::ranks]):  # Where ranks hold shares of the weights, all run each pass.
        _forward(model, sequences[-1:])
    if ranks > 1 and sequences:
        torch.distributed.all_reduce(losses)
    return list(losses.tolist())


def _forward(model: Any, batch: list[_Sequence]) -> Any:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    # Padding needs no attention mask, as it comes after every token that counts.
    tokens = pad_sequence([each.tokens for each in batch], batch_first=True).to(model.device)
    logits = model(tokens, use_cache=False).logits
    return torch.stack(
        [
            torch.nn.functional.cross_entropy(
                own[: len(each.labels) - 1].float(), each.labels[1:].to(own.device), reduction="sum"
            )
            for own, each in zip(logits, batch, strict=True)
        ]
    )
