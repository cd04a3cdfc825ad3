"""The `trial` step: trains with an engine's own step, and scores the checkpoint on the validation split."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .activity import announcing, megabytes_moved
from .catalog import find_step, load_step
from .errors import BadInput, NotMadeYet
from .evaluate.devices import Measuring, only_looking
from .evaluate.losses import RULES, SPLITS, MeasureLosses
from .evaluate.scores import own_measure
from .evaluate.step import Evaluate
from .files import read_json
from .process import run_program
from .reporting import RESULT_VARIABLE, say
from .step import SETTINGS_VARIABLE, Checkpoint, Outputs, next_job, option
from .torchrun import is_first_node
from .workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Trial(Measuring[Checkpoint], name="trial"):
    """The score is what `evaluate` would measure on the export, so it means the same for every engine.

    It is measured in the training's job only if that holds no more accelerators than the measuring needs.
    """

    train_step: str
    train_settings: dict[str, Any]
    export_step: str = option()
    max_rows: int = option(Evaluate.max_rows, called="evaluation_rows", ge=1)
    base_model: str
    scored_on: str
    trained: dict[str, Any] | None = None  # The outputs of the training, once its job has ended.

    def run(self, workspace: Workspace) -> Checkpoint:
        dataset = workspace.path(self.scored_on)
        if not (dataset / "validation.jsonl").stat().st_size:
            raise BadInput("The dataset has no validation rows to score a trial on. Raise validation_split.")
        trained = self.trained or load_step(self.train_step, self.train_settings).run(workspace)
        if not is_first_node():
            return Checkpoint()
        max_length = self.train_settings.get("max_length", Evaluate.max_length)
        inputs = {
            "checkpoint": workspace.whole(trained["path"])["facts"]["id"],
            "data": [workspace.fingerprint(dataset / f"{split}.jsonl") for split in SPLITS],
            "max_length": max_length,
            "max_rows": self.max_rows,
        }
        needed = self._needed(workspace)
        scoring = workspace if self.trained or self._trained_on() <= needed else only_looking(workspace)
        try:
            losses = scoring.produce(
                "scores", inputs, lambda _: self._score(workspace, trained["path"], max_length), rules=RULES
            )
        except NotMadeYet:
            return Checkpoint(next_job(needed, trained=trained))
        name = own_measure(losses.facts)
        say(f"The {name} is {losses.facts[name]:.4f}.")
        return Checkpoint(trained, **losses.facts)

    def _trained_on(self) -> int:
        nodes, processes = (int(self.train_settings.get(name, 1)) for name in ("num_nodes", "processes"))
        return 0 if self.device == "cpu" else nodes * processes

    def _needed(self, workspace: Workspace) -> int:
        to_export = self.device != "cpu" and find_step(self.export_step).needs.holds == "one accelerator"
        return max(int(to_export), self.wanted([workspace.path(self.base_model)]))

    def _score(self, workspace: Workspace, checkpoint: str, max_length: int) -> Outputs:
        export = load_step(self.export_step, {"model": self.base_model, "checkpoint": checkpoint})
        with workspace.scratch() as scratch, announcing("evaluating", megabytes_moved):
            model = export.run(_Fleeting(workspace, scratch))["path"]
            measuring = MeasureLosses(
                model=model,
                dataset=self.scored_on,
                max_length=max_length,
                max_rows=self.max_rows,
                device=self.device if self._needed(workspace) else "cpu",
            )
            measured = _measure_apart(scratch, measuring)
        if measured[name := own_measure(measured)] is None:
            raise BadInput(
                f"No validation row has an answer in its first {max_length} tokens that gives a {name}. "
                "Raise max_length or validation_split."
            )
        return measured


def _measure_apart(scratch: Path, step: MeasureLosses) -> Outputs:
    """In a fresh process: in one where Megatron-Bridge has run, transformers leaves RoPE uninitialized."""
    result = scratch / "losses.json"
    variables = {SETTINGS_VARIABLE: json.dumps(asdict(step)), RESULT_VARIABLE: str(result)}
    run_program([sys.executable, sys.argv[0], step.step_name], env=variables)
    return dict(read_json(result)["outputs"])


class _Fleeting(Workspace):
    """Exports into a scratch folder: a whole model for each trial and rung would fill the PVC."""

    def __init__(self, workspace: Workspace, scratch: Path) -> None:
        super().__init__(workspace.root)
        self.checksums = workspace.checksums
        self._scratch = scratch

    def folder(self, kind: str, key: str) -> Path:
        return self._scratch / key if kind == "models" else super().folder(kind, key)
