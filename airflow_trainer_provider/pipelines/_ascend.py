"""Refuses a run for Ascend that cannot work, before a step fails over something beside the point."""

from importlib.util import find_spec

from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._setup import Setup

_PLACEHOLDER = "registry.example.com/mindspeed-llm:26.1.0"  # In the DAG mindspeed_finetune.


def check_ascend(setup: Setup, *, is_local: bool) -> None:
    # The local backend runs any image of the user's with this very Python.
    if is_local and setup.device == "npu" and not find_spec("torch_npu"):
        fix = "The local backend has neither here: torch_npu is not installed. Run it on a cluster that has them"
    elif setup.image == _PLACEHOLDER:
        fix = "There is no public image. Build MindSpeed-LLM 26.1's own, and set image to it"
    else:
        return
    raise InvalidInputError(
        f"Needs Ascend NPUs and your image. {fix}, or train on a CPU or a GPU with another engine."
    )
