"""Refuses a space that an engine cannot train, before anything is downloaded."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_trainer_provider._manifests.findings import shown
from airflow_trainer_provider._steps.engines.base import Engine
from airflow_trainer_provider._steps.engines.options import TrainingOptions
from airflow_trainer_provider._steps.evaluate.scores import RANKING_STAGES, WIN_RATE
from airflow_trainer_provider._sweeps.search import Search
from airflow_trainer_provider._sweeps.space import Values
from airflow_trainer_provider._sweeps.trials import Trial
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._checking import as_rendered
from airflow_trainer_provider.pipelines._setup import Setup, read_training

# The data and the model are prepared for these, once, and scores under two lengths do not compare.
_SHARED = ("max_length", "tensor_parallel", "pipeline_parallel")
_DECIDE_TOKENS = ("stage", "chat_template", "chat_template_kwargs")
_COMPANIONS = 64


def check_engine(
    engine: Engine, setup: Setup, training: Mapping[str, Any], search: Search, trials: Sequence[Trial]
) -> None:
    """Every value must work beside some of the others. A combination that cannot fails alone, without a job."""
    has_stages = issubclass(engine.options, TrainingOptions)  # A script's options mean what it says.

    def problem(values: Values) -> InvalidInputError | None:
        try:
            checked = read_training(engine, {**training, **values}, as_rendered, setup)
        except InvalidInputError as error:
            return error
        if checked["stop_at_step"]:
            raise InvalidInputError("A sweep sets stop_at_step itself. Drop it, and use rungs or max_steps.")
        if has_stages and (checked["stage"] in RANKING_STAGES) != (search.metric == WIN_RATE):
            fix = (
                "Drop metric and mode"
                if search.metric == WIN_RATE
                else 'Set metric="win_rate" and mode="max"'
            )
            raise InvalidInputError(
                f"Trials of the stage {checked['stage']} are not ranked by {search.metric}. {fix}."
            )
        end = 0 if "max_steps" in values else checked.get("max_steps", 0)
        if search.rungs and 0 < end <= search.rungs[-1]:
            raise InvalidInputError(
                f"The last rung is at step {search.rungs[-1]}, and training ends at step {end}. "
                "Put the rungs before max_steps."
            )
        return None

    for name in search.domain.dimensions:
        if name in _SHARED or (has_stages and name in _DECIDE_TOKENS):
            raise InvalidInputError(
                f"All trials of a sweep share one {name}. Move it from space to training."
            )
    working = [trial.values for trial in trials if not problem(trial.values)]
    companions = working[:: max(1, len(working) // _COMPANIONS)] or [trials[0].values]
    failures = [
        (name, value, problem(companions[0] | {name: value}))
        for name, dimension in search.domain.dimensions.items()
        for value in dimension.extremes
        if all(problem(values | {name: value}) for values in companions)
    ]
    if failures:
        name, value, error = failures[0]
        raise InvalidInputError(
            f"{error} No trial can run with {name}={shown(value)}." if working else str(error)
        )
