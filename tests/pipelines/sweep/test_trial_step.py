"""The step that trains and scores an engine's trial."""

import json
import shutil

import pytest
from airflow.sdk import DAG

from airflow_trainer_provider._steps.catalog import load_step
from airflow_trainer_provider._steps.step import SETTINGS_VARIABLE
from airflow_trainer_provider._sweeps.trials import Trial
from airflow_trainer_provider.pipelines import sweep
from tests.support.steps import run_step
from tests.support.training import MAX_LENGTH, write_dataset

SCORING = {"base_model": "model", "scored_on": "data", "max_rows": 4}
MEGATRON = {"train_step": "megatron-train", "export_step": "megatron-export", **SCORING}


@pytest.mark.parametrize("engine", ["llamafactory", "megatron"])
def test_a_trials_values_and_rung_reach_the_engines_train_step(engine):
    with DAG("dag") as dag:
        finetune = {"engine": engine, "model": "org/model", "dataset": "sample", "pvc": "work"}
        sweep(space={"learning_rate": [0.5]}, rungs=[2], finetune=finetune | {"training": {"seed": 7}})
    planned = Trial("sweep", 0, {"learning_rate": 0.5}, stop_at_step=2).to_dict()
    task = dag.get_task("sweep.trials_1").unmap({"planned": planned})
    task.inputs = {name: {"outputs": {"path": name}} for name in task.inputs}
    settings = json.loads(
        task._describe(task.check(lambda value: value), one_node=False)["env"][SETTINGS_VARIABLE]
    )
    del settings["force"], settings["look_only"]

    trial = load_step("trial", settings)
    job = load_step(trial.train_step, trial.train_settings)
    assert (job.learning_rate, job.stop_at_step, job.seed) == (0.5, 2, 7)


def test_a_trial_without_validation_rows_fails_before_it_trains(tmp_path):
    write_dataset(tmp_path / "data")
    result = run_step("trial", tmp_path, MEGATRON | {"train_settings": {}}).result
    assert result["bad_input"]
    assert "Raise validation_split" in result["error"]


@pytest.mark.training
@pytest.mark.soak
def test_a_megatron_trial_is_scored_and_leaves_no_export(megatron_python, tiny_llama, tmp_path):
    def run(step, **settings):
        return run_step(step, tmp_path, settings, python=megatron_python).outputs

    shutil.copytree(tiny_llama, tmp_path / "model")
    write_dataset(tmp_path / "data")
    shutil.copy(tmp_path / "data/train.jsonl", tmp_path / "data/validation.jsonl")
    inputs = {
        "model": "model",
        "converted": run("megatron-convert", model="model")["path"],
        "tokens": run(
            "megatron-preprocess", model="model", dataset="data", max_length=MAX_LENGTH, global_batch_size=4
        )["path"],
    }
    options = {"learning_rate": 1e-3, "global_batch_size": 4, "max_length": MAX_LENGTH, "max_steps": 8}
    trial = run("trial", **MEGATRON, train_settings={**inputs, **options, "stop_at_step": 2})
    assert (trial["step"], trial["total_steps"]) == (2, 8)
    # It is scored on the rows that it trained on, one update after `loss` was measured on them.
    assert 0.8 * trial["loss"] < trial["validation_loss"] < trial["loss"]
    assert not list(tmp_path.glob("airflow-trainer/**/*.safetensors"))

    export = run("megatron-export", model="model", checkpoint=trial["path"])["path"]
    evaluated = run("evaluate", base="model", tuned=export, dataset="data", max_length=MAX_LENGTH)
    assert trial["validation_loss"] == pytest.approx(evaluated["tuned"]["validation_loss"])
