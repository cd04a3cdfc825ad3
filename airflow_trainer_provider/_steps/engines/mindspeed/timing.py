"""Runs inside posttrain_gpt.py, which can save only at multiples of a number of steps."""

import importlib
import inspect
import os
from typing import Any

from ...reporting import say
from ..cadence import NEVER, Cadence


def save_by_the_clock(every: str) -> None:
    """Every rank logs each step just before it reads `save_interval`, so that is where they agree on it."""
    importlib.import_module("mindspeed_llm.megatron_adaptor")  # First, as in the script.
    training: Any = importlib.import_module("mindspeed_llm.training.training")
    torch, log = training.torch, training.training_log
    cadence = Cadence(every, int(os.environ["WORLD_SIZE"]))

    def log_and_decide(*args: Any, **kwargs: Any) -> Any:
        step = inspect.signature(log).bind(*args, **kwargs).arguments["iteration"]
        votes = torch.tensor([cadence.is_due(step)], dtype=torch.int, device="npu")
        torch.distributed.all_reduce(votes)
        if cadence.news and os.environ["RANK"] == "0":
            say(cadence.news)
        if is_due := votes.item():
            cadence.saving()
        training.get_args().save_interval = step if is_due else NEVER
        return log(*args, **kwargs)

    training.training_log = log_and_decide
