"""How a sweep searches its space: its arguments, once their templates are rendered."""

import ast
import json
import math
from contextlib import suppress
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from airflow_trainer_provider._manifests.arguments import Count, OrText
from airflow_trainer_provider._manifests.findings import shown
from airflow_trainer_provider._manifests.options import Arguments
from airflow_trainer_provider._sweeps.space import Range, Space, parse_space

MAX_TRIALS = 1024  # Airflow's default max_map_length.
MAX_ROUNDS = 32


def _unrendered(value: Any) -> Any:
    """The list or dict that a template turned into text, with `tojson` or without."""
    if not isinstance(value, str):
        return value
    with suppress(json.JSONDecodeError, RecursionError):
        return json.loads(value.removeprefix("\ufeff"), object_pairs_hook=_without_repeats)
    try:
        return ast.literal_eval(value.strip())
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"{shown(value)} is not JSON. Check its quotes, commas and brackets") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"sets {shown(name)} twice. Keep one")
        found[name] = value
    return found


def _steps(value: Any) -> Any:
    return _unrendered(value) or []  # A form's empty list is null.


class Search(Arguments):
    space: Annotated[Any, BeforeValidator(_unrendered)] = None
    search: Literal["grid", "random", "tpe"] = "grid"
    trials: Count | None = None
    seed: Annotated[int, OrText] = 0
    rungs: Annotated[list[Count], BeforeValidator(_steps)] = []  # noqa: RUF012
    keep_one_in: Annotated[int, Field(ge=2, lt=2**31), OrText] = 3
    rounds: int = Field(default=1, ge=1, le=MAX_ROUNDS)
    metric: str = "validation_loss"
    mode: Literal["min", "max"] = "min"

    @property
    def domain(self) -> Space:
        return parse_space(self.space)

    @property
    def total(self) -> int:
        """How many trials there are. No point is tried twice, so a small space has fewer than `trials`."""
        size = self.domain.size
        return int(size if self.search == "grid" else min(size, self.trials or 0))

    def new_trials(self, round_index: int) -> int:
        """How many trials start in this round."""
        if self.search != "tpe":
            return 0 if round_index else self.total
        each, left_over = divmod(self.total, self.rounds)
        return each + (round_index < left_over)

    def stop_at_step(self, round_index: int) -> int:
        """0 is the end of the training."""
        return self.rungs[round_index] if round_index < len(self.rungs) else 0

    def cost(self, score: float | None) -> float:
        """Lower is better, whatever the mode, and no score is worst."""
        return math.inf if score is None else score if self.mode == "min" else -score

    @model_validator(mode="after")
    def _can_run(self) -> "Search":
        self._check_size()
        if self.rungs != sorted(set(self.rungs)):
            raise ValueError(f"rungs: is {self.rungs}. List the steps in rising order, each once")
        if self.search == "tpe":
            self._check_tpe()
        elif len(self.rungs) >= self.rounds:
            raise ValueError(
                f"rungs: {self.rungs} and the finish take {len(self.rungs) + 1} rounds, and the DAG has "
                f"{self.rounds}. Drop a rung, or raise rounds in the DAG"
            )
        return self

    def _check_size(self) -> None:
        for name, dimension in self.domain.dimensions.items():
            if self.search == "grid" and isinstance(dimension, Range) and not dimension.integer:
                raise ValueError(
                    f'space.{name}: a grid cannot hold a range. List its values, or search "random"'
                )
        if self.search != "grid" and not self.trials:
            raise ValueError(f"trials: a {self.search} search must be told how many to run. Set it")
        if self.total > MAX_TRIALS:
            fix = 'List fewer values, or search "random"' if self.search == "grid" else "Lower trials"
            raise ValueError(
                f"space: gives {self.total:,} trials, and a sweep has at most {MAX_TRIALS:,}. {fix}"
            )

    def _check_tpe(self) -> None:
        if self.rungs:
            raise ValueError(
                'rungs: TPE learns from finished trials. Drop rungs, or search "random" or "grid"'
            )
        if self.rounds < 2:
            raise ValueError("rounds: TPE learns from one round to the next. Give the DAG at least 2")
        if not find_spec("optuna"):
            raise ValueError(
                'search: "tpe" needs Optuna. Install this package with its `tpe` extra on the workers'
            )
