"""Refuses a local run for Ascend that cannot work, before a step fails over something beside the point."""

from importlib.util import find_spec

from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._setup import Setup


def check_ascend(setup: Setup, *, is_local: bool) -> None:
    # The local backend runs any image of the user's with this very Python.
    if is_local and setup.device == "npu" and not find_spec("torch_npu"):
        raise InvalidInputError(
            "Needs Ascend NPUs and your image. The local backend has neither here: torch_npu is not installed. "
            "Run it on a cluster that has them, or train on a CPU or a GPU with another engine."
        )
