"""Lets a job on a generated runtime restart in place, which keeps its admission.

The launcher in each pod exits with a code of its own after a fault that a restart may cure. That code fails the
Job the way a drain does, and so JobSet starts every rank again.
"""

import copy

from airflow_trainer_provider._manifests import configmaps, dialects, runtimes, structure
from airflow_trainer_provider._manifests.structure import NODE, merge
from airflow_trainer_provider._objects import Object, name_of
from airflow_trainer_provider._steps.faults import RESTART_CODE, RESTARTS_VARIABLE
from airflow_trainer_provider._steps.own_code.bare import under_launcher

_RULE = {
    "action": "FailJob",
    "onExitCodes": {"containerName": NODE, "operator": "In", "values": [RESTART_CODE]},
}
_TORCHTUNE = ["tune", "run"]  # Trainer knows this command by its words, and adds to it.


def can_restart(runtime: Object) -> bool:
    """A user's own runtime is never changed. Its job is restarted by submitting another."""
    return runtimes.is_generated(runtime) and "podFailurePolicy" in _job_spec(runtime)


def restarting(runtime: Object, max_restarts: int) -> Object:
    """The runtime under the name of its new content. Restarts leave as much room for drains as there was."""
    runtime = copy.deepcopy(runtime)
    runtime["spec"]["template"]["spec"]["failurePolicy"]["maxRestarts"] = runtimes.MOST_DRAINS + max_restarts
    if _RULE not in (rules := _job_spec(runtime)["podFailurePolicy"]["rules"]):
        rules.append(copy.deepcopy(_RULE))
    container = structure.trainer_container(runtime)
    container["env"] = merge(container.get("env"), [{"name": RESTARTS_VARIABLE, "value": "1"}], "env")
    runtime["metadata"]["name"] = name_of(runtime).rpartition("-")[0]
    return runtimes.content_named(runtime)


def add_launcher(job: Object) -> dict[str, bytes]:
    """Changes `job`, a TrainJob in the newest dialect that sends no files yet. Returns those that it now needs."""
    trainer = job["spec"]["trainer"]
    if (
        not trainer.get("command") or trainer["command"] == _TORCHTUNE
    ):  # We do not know an image's entrypoint.
        return {}
    command, files = under_launcher(trainer["command"])
    trainer["command"] = configmaps.checking(files, command)
    volumes, mounts = map(list, zip(*configmaps.file_volumes(files), strict=True))
    pod = {"volumes": volumes, "containers": [{"name": NODE, "volumeMounts": mounts}]}
    dialects.add_patch(job["spec"], "launcher", {NODE: {"spec": pod}})
    return files


def _job_spec(runtime: Object) -> Object:
    return structure.trainer_job(runtime)["template"]["spec"]
