"""The tasks that `sweep` makes, and what its first task refuses."""

import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG

from airflow_trainer_provider._airflow.compat import AirflowFailException
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines import sweep

EXAMPLE = Path(__file__).parents[3] / "dags" / "hyperparameter_sweep.py"
JOB = {"image": "shell", "command": ["true"]}
FINETUNE = {"engine": "megatron", "model": "org/model", "dataset": "sample", "pvc": "work"}


def build(**arguments):
    with DAG("dag") as dag:
        sweep(**{"space": {"learning_rate": [0.1]}, **arguments})
    return dag


def first_plan(dag, **conf):
    task = dag.get_task("sweep.plan_1")
    context = {"params": dag.params.dump() | conf, "ti": SimpleNamespace(id=1, xcom_push=lambda *_: None)}
    task.render_template_fields(context)
    return [(trial["values"], trial["stop_at_step"]) for trial in task.execute(context)]


@pytest.fixture
def example(monkeypatch):
    """The DAG as it is shipped."""
    dags, enter = [], DAG.__enter__
    monkeypatch.setattr(DAG, "__enter__", lambda dag: dags.append(dag) or enter(dag))
    runpy.run_path(str(EXAMPLE))
    return dags[0]


@pytest.mark.parametrize(
    ("arguments", "rounds"),
    [({}, 1), ({"rungs": [2, 4]}, 3), ({"search": "tpe"}, 4), ({"rungs": "{{ x }}"}, 4), ({"rounds": 2}, 2)],
)
def test_each_round_is_a_plan_and_its_trials(arguments, rounds):
    order = [task.task_id.removeprefix("sweep.") for task in build(job=JOB, **arguments).topological_sort()]
    first, *others = (f"{kind}_{n + 1}" for n in range(rounds) for kind in ("plan", "trials"))
    working = [task for task in order if not task.startswith(("ran_", "ended_"))]
    assert working == [first, "trials_start", *others, "leaderboard"]


def test_the_sweep_is_checked_first_and_the_model_converted_once():
    dag = build(finetune=FINETUNE, rungs=[2])
    assert [task.task_id for task in dag.roots + dag.leaves] == ["sweep.plan_1", "sweep.evaluate"]
    assert [task.task_id for task in dag.tasks if task.is_mapped] == ["sweep.trials_1", "sweep.trials_2"]
    waiting = dag.get_task("sweep.convert").downstream_task_ids
    assert waiting == {"sweep.trials_start", "sweep.trials_1", "sweep.trials_2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either finetune"),
        ({"job": JOB, "finetune": FINETUNE}, "either finetune"),
        ({"job": JOB | {"wait": False}}, "Drop wait=False"),
        ({"job": JOB, "max_in_flight": "{{ params.cap }}"}, "plain number"),
        ({"job": JOB, "rounds": 33}, "from 1 to 32"),
        ({"finetune": FINETUNE, "mode": "max"}, "ranked by validation_loss"),
        ({"finetune": FINETUNE | {"engine": "megatorn"}}, "Did you mean megatron"),
        ({"finetune": FINETUNE | {"validation_split": 0}}, "Set validation_split above 0"),
        ({"finetune": FINETUNE | {"modle": "x"}}, "modle: unknown"),
    ],
)
def test_arguments_that_shape_the_dag_are_checked_when_it_is_parsed(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        build(**arguments)


@pytest.mark.parametrize(
    ("space", "changes", "message"),
    [
        ({"learning_rat": [0.1]}, {}, "Did you mean learning_rate"),
        ({"max_length": [64, 128]}, {}, "share one max_length"),
        ({"stop_at_step": [1]}, {}, "sets stop_at_step itself"),
        ({"epochs": [1, 2], "learning_rate": [0.1, -1]}, {}, "No trial can run with learning_rate=-1"),
        ({"warmup_ratio": {"min": 0, "max": 1}}, {}, "No trial can run with warmup_ratio=1.0"),
        ({"epochs": [1]}, {"validation_split": "{{ 0 }}"}, "Set validation_split above 0"),
        ({"epochs": [1]}, {"evaluation_rows": "{{ 0 }}"}, "evaluation_rows"),
    ],
)
def test_what_an_engine_cannot_train_fails_the_first_task_without_a_retry(space, changes, message):
    with pytest.raises(AirflowFailException, match=message):
        first_plan(build(space=space, search="random", trials=4, finetune=FINETUNE | changes))


def test_a_rung_at_the_end_of_training_is_refused():
    with pytest.raises(AirflowFailException, match="Put the rungs before max_steps"):
        first_plan(build(rungs=[2, 8], finetune=FINETUNE | {"training": {"max_steps": 8}}))


def test_values_that_work_only_beside_certain_others_are_accepted():
    space = {"global_batch_size": [8, 32], "micro_batch_size": [1, 16]}
    assert len(first_plan(build(space=space, finetune=FINETUNE))) == 4


def test_a_round_larger_than_airflow_can_map_is_refused(monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__MAX_MAP_LENGTH", "2")
    with pytest.raises(AirflowFailException, match="max_map_length"):
        first_plan(build(space={"x": [1, 2, 3]}, job=JOB))


def test_the_example_plans_six_trials_to_its_first_rung(example):
    expected = [{"learning_rate": rate, "lora_rank": rank} for rate in (1e-4, 5e-4, 2e-3) for rank in (4, 16)]
    assert first_plan(example) == [(values, 3) for values in expected]


def test_the_examples_form_can_ask_for_tpe(example):
    space = {"learning_rate": {"min": 1e-5, "max": 1e-3, "log": True}}
    assert [stop for _, stop in first_plan(example, space=space, search="tpe")] == [0, 0]


def test_what_make_ui_installs_can_run_the_forms_tpe():
    root = EXAMPLE.parents[1]
    (extras,) = re.findall(r'for-users:(?:.*\n)+?.*--editable "\.\[(.*)\]"', (root / "Makefile").read_text())
    offered = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(offered["tpe"]) <= {each for extra in extras.split(",") for each in offered[extra]}


def test_parsing_the_example_imports_no_optuna():
    code = f"import runpy, sys; runpy.run_path({str(EXAMPLE)!r}); sys.exit('optuna' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
