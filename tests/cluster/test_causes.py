"""A failure's cause, on the real controllers."""

import sys

import pytest

from airflow_trainer_provider._steps.faults import RESTARTS_VARIABLE
from airflow_trainer_provider._steps.own_code.bare import under_launcher

pytestmark = pytest.mark.cluster

TWO_RANKS = """
import os, pathlib, sys, time

failing = pathlib.Path(sys.argv[1])
if os.environ["PET_NODE_RANK"] == "1":
    failing.touch()
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
while not failing.exists():
    time.sleep(0.01)
raise RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer")
"""


async def test_the_rank_with_the_fault_is_named_while_its_peer_lingers(client, tmp_path):
    command, files = under_launcher([sys.executable, "-c", TWO_RANKS, str(tmp_path / "failing")])
    job = await client.submit(
        image="python", command=command, files=files, env={RESTARTS_VARIABLE: "1"}, num_nodes=2
    )
    outcome = await client.wait(job)

    assert (outcome.cause, outcome.rank, outcome.exit_code) == ("Hardware", 1, 1), outcome.error
    headline, line, *_ = outcome.error.split("\n")
    assert "hardware fault" in headline
    assert "NCCL_DEBUG" not in headline
    assert line.endswith("uncorrectable ECC error encountered")
