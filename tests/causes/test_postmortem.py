"""Which pod, cause and line a failed job is given."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from airflow_trainer_provider._cluster.api import NotFoundError
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._cluster.postmortem import examine
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from tests.lifecycle.objects import cond, exited, pod, running, state_of, trainjob, waiting

FAILED = trainjob(cond("Failed", 60), nodes=2)
RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer"


def log_of(name):
    return (Path(__file__).with_name("logs") / f"{name}.log").read_text()


def reported(error, bad_input=False):
    return json.dumps({"format": 1, "error": error, "bad_input": bad_input})


def on_node(rank, container):
    return pod(rank, container, spec={"nodeName": f"gpu-{rank}"})


class Logs:
    """By rank. The other pods' logs are gone."""

    def __init__(self, logs):
        self._logs = {f"sft-node-0-{rank}": log for rank, log in logs.items()}

    async def log(self, namespace, pod, container, **options):
        if pod not in self._logs:
            raise NotFoundError(404, "gone")
        yield self._logs[pod].encode()


async def examined(job, *pods, logs=None, mask=None):
    state = state_of(job, *pods)
    found = await examine(Logs(logs or {}), "ml", state, Snapshot(job, pods=pods), mask)
    return found, found.explain(state.message).split("\n")


async def test_the_line_that_matters_comes_second_and_its_traceback_is_shown():
    logs = {0: log_of("torchrun-one-rank-raises")}
    found, error = await examined(FAILED, on_node(0, exited(1, 50)), logs=logs)
    assert (found.cause, found.node, found.rank, found.exit_code) == ("Program", "gpu-0", 0, 1)
    assert error[0].endswith(f"exited with code 1. {found.advice}")
    assert error[1].endswith("on node gpu-0: ValueError: row 4812 has 9001 tokens but the model takes 8192")
    assert '  File "/app/boom.py", line 6, in <module>' in error


@pytest.mark.parametrize("first", [exited(1, 50, message=RESET), exited(75, 50)])
@pytest.mark.parametrize("second", [exited(1, 55), running()])
async def test_a_hardware_fault_is_found_behind_the_pod_that_ended_first(first, second):
    logs = {0: log_of("network-nccl-connect"), 1: log_of("hardware-ecc-then-timeouts")}
    found, error = await examined(FAILED, on_node(0, first), on_node(1, second), logs=logs)
    assert (found.cause, found.node, found.rank) == ("Hardware", "gpu-1", 1)
    assert error[0].endswith(f"It began in pod sft-node-0-1 on node gpu-1. {found.advice}")
    assert "NCCL_DEBUG" not in error[0]


async def test_a_peer_that_was_killed_for_its_memory_is_the_cause():
    pods = on_node(0, exited(75, 50)), on_node(1, exited(137, 55, reason="OOMKilled"))
    found, _ = await examined(FAILED, *pods, logs={0: f"{RESET}\n"})
    assert (found.cause, found.node) == ("HostMemory", "gpu-1")


@pytest.mark.parametrize(
    ("container", "cause"),
    [
        (exited(137, 50, reason="OOMKilled"), "HostMemory"),
        (waiting("ImagePullBackOff"), "Image"),
        (exited(128, 50, reason="StartError", message='exec: "fit": executable file not found in $PATH'), "Image"),
        (exited(2, 50), "Program"),
        (exited(137, 50), None),
        (exited(75, 50, message=reported("The program asked for a restart.")), None),
        (exited(1, 50, message=log_of("gated-401")[:600]), "Access"),
        (exited(1, 50, message=reported("The PVC is full (at 1 GB). Enlarge it.", True)), "DiskFull"),
    ],
)  # fmt: skip
async def test_a_pod_without_a_log_still_has_its_cause(container, cause):
    found, _ = await examined(trainjob(), on_node(0, container))
    assert found.cause == cause


@pytest.mark.parametrize("bad_input", [True, False])
async def test_a_steps_own_error_needs_no_more_words(bad_input):
    said = "The data has no answers. Add some."
    container = exited(1, 50, message=reported(said, bad_input))
    found, error = await examined(FAILED, on_node(0, container), logs={0: f"error: {said}\n"})
    assert found.cause == "Program"
    assert error[0].endswith(said)
    assert error[1] == "The log of sft-node-0-0 ends:"


async def test_a_restarted_pod_is_explained_after_it_has_gone():
    line = "[PG ID 0 Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"
    setback = state_of(trainjob(), on_node(0, exited(75, 50, message=reported(line)))).setback
    found = await examine(Logs({}), "ml", replace(state_of(trainjob()), setback=setback), None)
    assert (found.cause, found.node, found.exit_code) == ("CollectiveTimeout", "gpu-0", 75)
    assert line in found.line


async def test_secrets_are_masked():
    logs = {0: "KeyError: 'hunter22'\n"}
    found, error = await examined(FAILED, on_node(0, exited(1, 50)), logs=logs, mask=Mask(["hunter22"]))
    assert found.line == "KeyError: '***'"
    assert "hunter22" not in str(error)
