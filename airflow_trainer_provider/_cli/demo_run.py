"""Runs the Megatron DAG in an Airflow of its own, and shows how it goes."""

import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from airflow_trainer_provider._cli.demo_folder import DemoFolder
from airflow_trainer_provider._cli.own_airflow import (
    NAMESPACE,
    airflow_variables,
    local_backend,
    shipped_dags,
)
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._local.api import LocalApi
from airflow_trainer_provider._local.environments import bin_dir_for
from airflow_trainer_provider._objects import Object, name_of
from airflow_trainer_provider._sandbox.objects import QUEUE, WORKSPACE_CLAIM
from airflow_trainer_provider._sandbox.sandbox import Sandbox
from airflow_trainer_provider._steps.engines.megatron import MEGATRON_IMAGE
from airflow_trainer_provider.exceptions import TrainerError

_DAG = "megatron_finetune.py"
_EVENT = re.compile(r'^\{"demo_task": .*|\{"airflow_trainer": 1, "step".*?\}')
_DOING = {
    "fetch_model": "Fetching the model",
    "prepare_dataset": "Preparing the dataset",
    "preprocess": "Applying the chat template",
    "convert": "Converting to Megatron's format",
    "train_lookup": "Looking for the same training from an earlier run",
    "train": "Training",
    "export": "Exporting to Hugging Face's format",
    "evaluate": "Measuring both models",
}

console = Console(highlight=False, markup=False, emoji=False)


@dataclass(frozen=True)
class _Place:
    """Where the jobs run, as Airflow and the DAG need to be told."""

    variables: dict[str, str]
    conf: dict[str, Any]
    workspace: Path


def run_demo(out: Path, *, on_sandbox: bool) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the jobs are stopped then too.
    folder = DemoFolder(out)
    with ExitStack() as stack:
        stack.enter_context(folder.claimed())
        console.print("Checking for PyTorch and Megatron-Bridge. The first time, this installs them.")
        bin_dir_for(MEGATRON_IMAGE)
        place = stack.enter_context(_sandbox(folder) if on_sandbox else _local(folder))
        console.print(f"Starting Airflow. Its log is {folder.log}", soft_wrap=True)
        outputs = _follow(stack.enter_context(closing(_run_dag(folder, place))), folder)
        folder.receive(place.workspace / outputs["export"]["path"])
    _show(outputs["evaluate"], folder.model)


@contextmanager
def _local(folder: DemoFolder) -> Iterator[_Place]:
    home = folder.airflow_home / "trainer"
    with local_backend(home) as variables:
        yield _Place(variables, {}, LocalApi(home).volume_path(NAMESPACE, WORKSPACE_CLAIM))


@contextmanager
def _sandbox(folder: DemoFolder) -> Iterator[_Place]:
    sandbox = Sandbox(say=console.print)

    def is_ours(job: Object) -> bool:
        claim = Claim.of(job)
        return claim is not None and claim.deployment == str(folder.airflow_home)

    def delete_jobs() -> None:
        for job in filter(is_ours, sandbox.admin().list("TrainJob", NAMESPACE)):
            sandbox.admin().delete("TrainJob", NAMESPACE, name_of(job))

    with ExitStack() as stack:
        if not any(sandbox.status().values()):
            stack.callback(sandbox.down)
        connection = {"conn_type": "kubernetes", "extra": {"kube_config_path": str(sandbox.up())}}
        stack.callback(delete_jobs)
        variables = {"AIRFLOW_CONN_KUBERNETES_DEFAULT": json.dumps(connection)}
        yield _Place(variables, {"queue": QUEUE}, sandbox.volume_path(NAMESPACE, WORKSPACE_CLAIM))


def _run_dag(folder: DemoFolder, place: _Place) -> Generator[Object, None, None]:
    """Yields what the tasks report."""
    variables = airflow_variables(folder.airflow_home, shipped_dags()) | place.variables
    conf = json.dumps({"pvc": WORKSPACE_CLAIM, **place.conf})
    with (
        folder.log.open("w", buffering=1) as log,
        subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "airflow_trainer_provider.pipelines._demo",
                shipped_dags() / _DAG,
                conf,
            ],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as airflow,
    ):
        try:
            for line in airflow.stdout or ():
                log.write(line)
                if event := _EVENT.search(line):
                    yield json.loads(event[0])
            if airflow.wait():
                raise TrainerError(f"Airflow could not run the DAG. See {folder.log}")
        finally:
            airflow.kill()


def _follow(events: Iterator[Object], folder: DemoFolder) -> dict[str, Object]:
    """Returns each task's outputs."""
    outputs, started = {}, time.monotonic()
    for event in events:
        match event:
            case {"step": step, "total": total, "loss": loss}:
                console.print(f"  step {step:>2} of {total}   loss {loss:.3f}")
            case {"demo_task": task, "error": error}:
                raise TrainerError(f"The task {task} failed: {error}\nAirflow's log is {folder.log}")
            case {"demo_task": task, "outputs": found}:
                outputs[task] = found
                how = "unchanged since the last run" if found.get("cached") else "done"
                console.print(f"  {how} ({time.monotonic() - started:.0f} s)", style="green")
            case {"demo_task": task}:
                started = time.monotonic()
                console.print(f"{_DOING.get(task, task)} (task {task})", style="bold")
    return outputs


def _show(evaluation: Object, model: Path) -> None:
    base, tuned = evaluation["base"], evaluation["tuned"]
    table = Table("", "Base model", "Tuned model", box=None)
    for title, key in (
        ("Loss on the training data", "train_loss"),
        ("Loss on held-out data", "validation_loss"),
    ):
        table.add_row(title, f"{base[key]:.3f}", f"{tuned[key]:.3f}")
    console.print("", table, "", sep="\n")
    console.print(f"Asked: {evaluation['prompt']}", style="bold")
    console.print(f"Base:  {base['answer']}\nTuned: {tuned['answer']}\n")
    console.print(f"The tuned model is in {model}", soft_wrap=True)
