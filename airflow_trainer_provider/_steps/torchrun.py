"""Starts a step on every accelerator of this pod, joined with the other pods as Trainer's PET_* say."""

import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import stacks
from .errors import BadInput, StepError, Terminated, need_module
from .files import read_json
from .process import ORDERLY_EXITS
from .reporting import RESULT_VARIABLE, say
from .step import SETTINGS_VARIABLE, Step

STARTUP_VARIABLE = "AIRFLOW_TRAINER_STARTUP_SECONDS"  # The task's startup_timeout, or 0 for none.
OTHER_NODE_STOPPED = "Another node was told to stop."

_PREPARING_SECONDS = 900  # The first node checks the weights before it joins.
_NO_LIMIT_SECONDS = 24 * 3600
_RESTART_SECONDS = 120
_SETTLING_SECONDS = 1


def is_first_node() -> bool:
    return os.environ.get("PET_NODE_RANK", "0") == "0"


def first_rank_outputs() -> dict[str, Any]:
    """What the step that `torchrun` started returned on rank 0. Nothing, on the other nodes."""
    result = read_json(Path(os.environ[RESULT_VARIABLE])) if is_first_node() else None
    return dict((result or {}).get("outputs", {}))


def is_leader() -> bool:
    return os.environ.get("RANK", "0") == "0"


def check_world_size(wanted: int) -> None:
    if (joined := int(os.environ["WORLD_SIZE"])) != wanted:
        raise BadInput(
            f"The training's world size is {joined}, not {wanted}. "
            "Use a runtime with a torch policy, so that Trainer tells the nodes about each other."
        )


def leave_process_group() -> None:
    """Gloo's threads free a collective's tensors after it has returned, and need the GIL for that.

    PyTorch may hold the GIL as it joins them, which hangs the rank for good. It has no call that waits for them.
    """
    from torch import distributed

    time.sleep(_SETTLING_SECONDS)
    distributed.destroy_process_group()


def torchrun(step: Step[Any], *, processes: int | str) -> None:
    os.environ[SETTINGS_VARIABLE] = json.dumps(asdict(step))
    with stacks.collecting():
        torchrun_with([f"--nproc-per-node={processes}", sys.argv[0], step.step_name])


def torchrun_with(arguments: Sequence[str]) -> None:
    need_module("torch", "Training")
    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing import api, errors

    deaths = _let_workers_save_at_sigterm()
    alone = os.environ.get("PET_NNODES", "1") == "1"
    if not alone:
        _wait_for_slow_nodes()
    joining = ["--standalone", "--local-addr=127.0.0.1"] if alone else []
    own_handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            run.main([*joining, *arguments])
        finally:
            signal.signal(signal.SIGTERM, own_handler)  # torchrun leaves its own in place.
    except api.SignalException:
        raise Terminated from next(iter(deaths), None)
    except DistError as error:
        raise StepError(
            f"The job's nodes did not all meet at {os.environ.get('PET_MASTER_ADDR', 'this one')}. Check that "
            f"every pod has started, and that no NetworkPolicy keeps them apart.\n{error}"
        ) from None
    except errors.ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode == 143:
            if not alone:
                # Another pod was evicted. Were this one to fail first, the job would fail and not restart.
                say(f"{OTHER_NODE_STOPPED} Waiting for Kubernetes to stop this one too.")
                time.sleep(_RESTART_SECONDS)
            raise Terminated from None
        raise StepError(f"Rank {rank} ended with code {failure.exitcode}. Its log tells why.") from None


def _wait_for_slow_nodes() -> None:
    """torchrun gives up on them after 15 minutes, while they may still be pulling the image."""
    startup = float(os.environ.get(STARTUP_VARIABLE, 0))
    seconds = round(startup + _PREPARING_SECONDS) if startup else _NO_LIMIT_SECONDS
    os.environ.setdefault("PET_RDZV_CONF", f"timeout={seconds}")
    say(f"Waiting for all {os.environ['PET_NNODES']} nodes to join.")


def _let_workers_save_at_sigterm() -> list[StepError]:
    """Passes SIGTERM to the workers alone, and leaves it to the pod's grace period how long they may take.

    torchrun would signal each worker's process group, and so kill what a save needs, such as the process behind
    Megatron's queue and the data loaders. It would then kill the workers after 30 seconds.

    The list that is returned fills with the workers that die meanwhile, and so can report nothing themselves.
    """
    from torch.distributed.elastic.multiprocessing import api

    close = api.PContext.close
    deaths: list[StepError] = []

    def close_patiently(context: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(sys.exc_info()[1], api.SignalException):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one would end the wait.
            stacks.show_if_late()
            workers = [handler.proc for handler in context.subprocess_handlers.values()]
            for worker in workers:
                worker.terminate()
            for number, worker in enumerate(workers):
                if (code := worker.wait()) not in ORDERLY_EXITS:
                    deaths.append(StepError(f"Local rank {number} ended with code {code}."))
        close(context, *args, **kwargs)

    api.PContext.close = close_patiently
    return deaths
