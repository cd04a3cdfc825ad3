"""Tells the jobs of one task apart. An earlier one may still run, on a node that the cluster has lost."""

import os
import re
from dataclasses import dataclass

from .errors import BadInput

GENERATION_VARIABLE = "AIRFLOW_TRAINER_GENERATION"  # TASK-NUMBER. A task's later job has a higher number.
RESTART_VARIABLE = "AIRFLOW_TRAINER_RESTART_ATTEMPT"  # How often JobSet has restarted this job.


@dataclass(frozen=True)
class Generation:
    task: str
    job: int
    restart: int

    @classmethod
    def parse(cls, text: str) -> "Generation | None":
        found = re.fullmatch(r"(\w+)-(\d+)-(\d+)", text)
        return cls(found[1], int(found[2]), int(found[3])) if found else None

    def __str__(self) -> str:
        return f"{self.task}-{self.job}-{self.restart}"


def own_generation() -> Generation | None:
    """None in a job that was not told, which neither takes over nor is taken over from."""
    if not (job := os.environ.get(GENERATION_VARIABLE)):
        return None
    if own := Generation.parse(f"{job}-{os.environ.get(RESTART_VARIABLE) or 0}"):
        return own
    raise BadInput(f"{GENERATION_VARIABLE} is {job!r}. Take it out of env, as the pipeline sets it.")


def follows(later: Generation | None, earlier: Generation | None) -> bool:
    """Only jobs of one task have an order. Others take turns."""
    if not (later and earlier and later.task == earlier.task):
        return False
    return (later.job, later.restart) > (earlier.job, earlier.restart)
