"""Optuna's TPE, with a study that is built anew from the results so far, and so needs no database."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna import distributions

from airflow_trainer_provider._sweeps.search import Search
from airflow_trainer_provider._sweeps.space import Choices, Range, Value, Values, identity
from airflow_trainer_provider._sweeps.trials import Result


def proposals(search: Search, results: Sequence[Result], seed: str) -> Iterator[Values]:
    dimensions = search.domain.dimensions
    shapes = {name: _distribution(dimension) for name, dimension in dimensions.items()}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # The liar keeps one round's trials apart, though none of them has a score yet.
    sampler = optuna.samplers.TPESampler(
        seed=zlib.crc32(seed.encode()), n_startup_trials=1, constant_liar=True
    )
    study = optuna.create_study(sampler=sampler)
    for result in results:
        point = {name: _encode(dimensions[name], value) for name, value in result.trial.values.items()}
        # A failed trial counts as the worst. Optuna would ignore it, and keep going back to what diverged.
        cost = search.cost(result.score)
        study.add_trial(optuna.trial.create_trial(params=point, distributions=shapes, value=cost))
    while True:
        point = study.ask(shapes).params
        yield {name: _decode(dimension, point[name]) for name, dimension in dimensions.items()}


def _distribution(dimension: Choices | Range) -> distributions.BaseDistribution:
    if isinstance(dimension, Choices):
        return distributions.CategoricalDistribution(range(len(dimension.points)))
    if dimension.integer:
        return distributions.IntDistribution(int(dimension.min), int(dimension.max), log=dimension.log)
    return distributions.FloatDistribution(dimension.min, dimension.max, log=dimension.log)


def _encode(dimension: Choices | Range, value: Value) -> Any:
    if isinstance(dimension, Choices):
        return list(map(identity, dimension.points)).index(identity(value))
    return value


def _decode(dimension: Choices | Range, value: Any) -> Value:
    return dimension.points[value] if isinstance(dimension, Choices) else dimension.nearest(value)
