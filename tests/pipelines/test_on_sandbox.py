import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines import Site
from tests.support.preemption import find_worker, held_until_sigterm, urgent_job
from tests.support.sandbox import condition, wait_until
from tests.support.training import losses

pytestmark = pytest.mark.cluster

ONLY_TRAINING = """
from airflow.sdk import DAG
from airflow_trainer_provider._steps.engines.megatron import ENGINE
from airflow_trainer_provider.pipelines import Pipeline, Site
from airflow_trainer_provider.pipelines._request import Work
from airflow_trainer_provider.pipelines._step import StepOperator

with DAG("only_training"):
    site = Site(hardware="cpu", queue_name="queue", resources={{"cpu": 1}})
    task = Pipeline(pvc="work", site=site)._task("train", {{}}, image=ENGINE.image, num_nodes=2)
    StepOperator(task_id="train", **task.operator_arguments(Work(ENGINE.train, ENGINE), {{}}, {inputs}, {training}))
"""


@pytest.fixture
def two_nodes(connected, megatron, tmp_path):
    """Starts the training task in an Airflow of its own, on a queue that holds nothing more."""
    connected.queue("queue", {"cpu": 2}, preemption=True)
    shutil.copytree(megatron.root, connected.pvc("work"), dirs_exist_ok=True)

    @contextmanager
    def start(**training):
        dag, log = tmp_path / "dags" / "only_training.py", tmp_path / "airflow.log"
        dag.parent.mkdir()
        inputs = {name: {"outputs": {"path": path}} for name, path in megatron.inputs.items()}
        dag.write_text(ONLY_TRAINING.format(training=megatron.options | training, inputs=inputs))
        command = [sys.executable, "-m", "airflow_trainer_provider.pipelines._demo", dag, "{}"]
        env = os.environ | {"AIRFLOW_HOME": str(tmp_path), "PYTHONUNBUFFERED": "1"}
        with log.open("w") as file, subprocess.Popen(command, env=env, stdout=file, stderr=file) as airflow:
            try:
                yield airflow, log
            finally:
                airflow.kill()

    return start


def outputs(airflow, log):
    assert airflow.wait(800) == 0, log.read_text()[-8000:]
    events = [json.loads(line) for line in log.read_text().splitlines() if line.startswith('{"demo_task"')]
    return events[-1]["outputs"]


@pytest.mark.training
def test_two_nodes_share_each_layer_and_learn_as_one_does(two_nodes, megatron):
    with two_nodes(tensor_parallel=2) as (airflow, log):
        assert outputs(airflow, log)["world_size"] == 2
    assert losses(log.read_text()) == pytest.approx(losses(megatron.unbroken.log), abs=1e-3)


@pytest.mark.training
@pytest.mark.soak
def test_training_outlasts_a_preemption_and_a_drain_and_repeats_no_step(two_nodes, connected, megatron):
    steps = 300
    with two_nodes(max_steps=steps, checkpoint_every=10 * steps, micro_batch_size=2) as (airflow, log):

        def starts():
            assert airflow.poll() is None, log.read_text()[-8000:]
            return log.read_text().split("Training from step ")[1:]

        @contextmanager
        def caught_training(start):
            wait_until(lambda: len(starts()) > start, "the workers to start", 600)
            worker = find_worker(connected, rank=1)
            wait_until(lambda: losses(starts()[start]), "a step", 600)
            with held_until_sigterm(worker):
                yield worker.environ()["HOSTNAME"]

        with caught_training(0):
            connected.apply(urgent_job(connected.priority_class(100)))
        with caught_training(1) as host:
            [pod] = [pod for pod in connected.list("Pod") if pod["spec"].get("hostname") == host]
            connected.evict(pod["metadata"]["name"])
        result = outputs(airflow, log)

    text = log.read_text()
    assert "preempted" in text.lower()
    assert text.count("Training from step ") == 3
    assert 0 < result["resumed_from"] < steps
    assert (result["step"], result["world_size"]) == (steps, 2)
    assert list(losses(text)) == list(range(1, steps + 1))
    assert text.count('"grad_norm"') == steps
    assert losses(text)[1] == pytest.approx(losses(megatron.unbroken.log)[1], abs=1e-4)


def test_a_pvc_for_one_node_keeps_the_steps_together_and_refuses_two_nodes(connected, pipeline, planned):
    connected.pvc("work", "ReadWriteOnce")
    connected.pvc("shared")
    job = planned(pipeline(), "convert")
    [term] = job.pod["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]

    assert term["labelSelector"]["matchLabels"].items() <= job.pod_metadata["labels"].items()
    assert "affinity" not in planned(pipeline(pvc="shared", num_nodes=2), "convert").pod
    with pytest.raises(InvalidInputError, match="is ReadWriteOnce, so 2 nodes cannot"):
        planned(pipeline(num_nodes=2), "fetch_model")
    with pytest.raises(InvalidInputError, match="There is no PVC"):
        planned(pipeline(pvc="absent"), "fetch_model")


def test_a_step_runs_with_a_sites_settings_beside_a_one_node_pvc(connected, pipeline, planned):
    folder = connected.pvc("work", "ReadWriteOnce")
    made = planned(pipeline(site=Site(uid=500, tools_image="tools")), "prepare_dataset").plan
    made.job["metadata"]["name"] = "prepare"
    for obj in (*made.prerequisites, made.job):
        connected.apply(obj)
    wait_until(lambda: condition(connected.get("TrainJob", "prepare"), "Complete"), "the step to end")
    assert len(list(folder.glob("airflow-trainer/v1/datasets/*/train.jsonl"))) == 1
