"""What a pipeline's step leaves beside its result, so that the run's page can tell what was made of what."""

from dataclasses import dataclass, field

from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._stored import dump

STEP_XCOM = "training_step"


@dataclass(frozen=True)
class StepNote:
    pvc: str
    folder: str | None = None  # Where the local backend keeps that PVC.
    inputs: dict[str, str | None] = field(
        default_factory=dict
    )  # Their paths, by the names of the step's fields.

    def to_dict(self) -> Object:
        return {"format": 1, **dump(self)}
