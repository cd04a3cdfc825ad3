"""Reads what a pipeline's steps returned. A result's own shape tells its kind, as it did in the first release."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from airflow_trainer_provider._airflow.step_note import STEP_XCOM, StepNote
from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._plugin.views import Key, Run, among, value_of
from airflow_trainer_provider._steps.workspace import HOME
from airflow_trainer_provider._stored import load

RESULT_XCOM = "return_value"

# Airflow stores operators by name. The second of each pair is the first release's.
_STEPS = ("StepOperator", "_OptionalStep")
_JOB_TRIALS = ("JobTrial", "TrialOperator")
_STEP_TRIALS = ("StepTrial", "EngineTrialOperator")
_TELLING_FIELDS = {"tuned": "evaluations", "destination": "publications", "url": "tracking"}


@dataclass(frozen=True)
class DoneStep:
    task: Object
    outputs: Object
    note: StepNote | None  # Earlier releases left none.

    @property
    def key(self) -> Key:
        return self.task["task_id"], self.task["map_index"]

    @property
    def path(self) -> str | None:
        return self.outputs.get("path")

    @property
    def is_reusable(self) -> bool:
        """A model that is read where it lies counts as cached, though no run has ever fetched it."""
        lies_there = self.kind == "downloads" and not str(self.path).startswith(f"{HOME}/downloads/")
        return "cached" in self.outputs and not lies_there

    @property
    def is_reused(self) -> bool:
        return self.is_reusable and self.outputs["cached"] is True

    @property
    def kind(self) -> str | None:
        """For a step that writes on the PVC, its folder there: "models", "checkpoints", "datasets" and so on."""
        if not self.path:
            return next((kind for name, kind in _TELLING_FIELDS.items() if name in self.outputs), None)
        folder = self.path.removeprefix(f"{HOME}/").partition("/")[0]
        # A fetched model may lie anywhere, and a script's checkpoint may report anything.
        is_fetched = "fingerprint" in self.outputs and not self.path.startswith(f"{HOME}/checkpoints/")
        return "downloads" if is_fetched else folder

    def input(self, name: str) -> str | None:
        return self.note.inputs.get(name) if self.note else None


def is_step(task: Any) -> bool:
    return task.operator in _STEPS


def is_trial(task: Any) -> bool:
    return task.operator in _JOB_TRIALS + _STEP_TRIALS


def may_reuse(task: Any) -> bool:
    return task.operator in _STEPS + _STEP_TRIALS


def named(task: Any) -> Object:
    return {"task_id": task.task_id, "map_index": task.map_index, "label": task.label}


def done_steps(run: Run, tasks: list[Any]) -> list[DoneStep]:
    """Of those among the `tasks` that have succeeded. A lookup's result is repeated by the step that follows it."""
    done = {(task.task_id, task.map_index): task for task in tasks if task.state == "success"}
    results, notes = (stored(run, key, list(done)) for key in (RESULT_XCOM, STEP_XCOM))
    return [
        DoneStep(named(task), outputs, _note(notes.get(key)))
        for key, task in done.items()
        if (outputs := outputs_in(results.get(key))) and (key in notes or not key[0].endswith("_lookup"))
    ]


def stored(run: Run, key: str, tasks: list[Key]) -> dict[Key, Any]:
    return {(row.task_id, row.map_index): value_of(row) for row in run.xcoms(key, partial(among, tasks))}


def outputs_in(result: Any) -> Object:
    outputs = dig(result, "outputs")
    return outputs if dig(result, "format") == 1 and isinstance(outputs, dict) else {}


def _note(value: Any) -> StepNote | None:
    with suppress(ValueError):
        return load(StepNote, value)
    return None
