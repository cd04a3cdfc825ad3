"""What a round's plan asks of a trial, and what came of it. Both are stored in XCom."""

import sys
from dataclasses import dataclass, field, replace

from airflow_trainer_provider._manifests.findings import shown
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._stored import dump, later, load
from airflow_trainer_provider._sweeps.space import Values
from airflow_trainer_provider.exceptions import InvalidInputError


@dataclass(frozen=True)
class Trial:
    sweep: str  # New each time the first plan runs, so that clearing it starts the sweep afresh.
    number: int
    values: Values
    stop_at_step: int = 0  # 0 is the end of the training.
    from_step: int = 0
    continues: str = ""  # The attempt that trained up to `from_step`.

    def to_dict(self) -> Object:
        return {"format": 1, **dump(self)}

    @classmethod
    def from_dict(cls, stored: Object) -> "Trial":
        return load(cls, _in_our_format(stored))


@dataclass(frozen=True)
class Result:
    """One trial in one round. It has a score or an error, unless its task has not finished."""

    trial: Trial
    task_id: str
    map_index: int
    try_number: int = 0
    attempt: str = ""  # The try that ran the job, which a later try may have repeated the result of.
    job_key: str = ""  # Stands for everything that the job was given.
    score: float | None = None
    step: int | None = None
    error: str | None = None
    job: Object = field(default_factory=dict)  # What its operator returned.
    moved_from: int | None = later(None)  # The map index at which `attempt` ran, if that was another.

    @property
    def key(self) -> tuple[str, int]:
        return self.task_id, self.map_index

    @property
    def has_ended(self) -> bool:
        return self.score is not None or bool(self.error)

    @property
    def ran_at(self) -> int:
        return self.map_index if self.moved_from is None else self.moved_from

    def repeated(self, map_index: int, try_number: int) -> "Result":
        moved_from = None if self.ran_at == map_index else self.ran_at
        return replace(self, map_index=map_index, try_number=try_number, moved_from=moved_from)

    def to_dict(self) -> Object:
        return {"format": 1, **dump(self), "trial": self.trial.to_dict()}

    @classmethod
    def from_dict(cls, stored: Object) -> "Result":
        return load(cls, _in_our_format(stored))


def read_score(trial: Trial, outputs: Object, metric: str) -> tuple[float, int | None]:
    """A job's score and the step it was measured at. A job that has no score fit to be ranked is refused."""
    if metric not in outputs:
        raise InvalidInputError(
            f"Trial {trial.number} reported {shown(sorted(outputs))} and no {metric}. Have its job write "
            f'{{"{metric}": NUMBER}} to the file that $AIRFLOW_TRAINER_RESULT names.'
        )
    score, step = outputs[metric], outputs.get("step")
    if score is None:  # JSON has no NaN or infinity, so they arrive as this.
        raise InvalidInputError(f"The {metric} of trial {trial.number} is not finite. It may have diverged.")
    if type(score) not in (int, float) or not abs(score) <= sys.float_info.max:
        raise InvalidInputError(f"The {metric} of trial {trial.number} is {shown(score)}. Report a number.")
    step = step if type(step) is int and step >= 0 else None
    if (trial.stop_at_step or trial.continues) and step is None:
        raise InvalidInputError(
            f'Trial {trial.number} did not say how far it trained. With rungs, report "step" beside {metric}.'
        )
    if step is not None and not trial.from_step <= step <= (trial.stop_at_step or step):
        span = f"from step {trial.from_step} to {trial.stop_at_step or 'the end'}"
        raise InvalidInputError(
            f"Trial {trial.number} was scored at step {step} in a round that trains {span}, so it cannot be "
            "compared with the others. Have its job stop at trial.stop_at_step, and score that checkpoint."
        )
    return float(score), step


def _in_our_format(stored: Object) -> Object:
    if stored["format"] != 1:
        raise InvalidInputError(
            "This sweep was begun by a newer airflow-trainer-provider. Upgrade the worker."
        )
    return stored
