"""A param's number may come as text, and is bounded. tests/plugin/test_form.py types some in a browser."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from airflow.sdk import DAG
from airflow.serialization.serialized_objects import LazyDeserializedDAG

from airflow_trainer_provider._airflow.compat import AirflowFailException
from airflow_trainer_provider.exceptions import InvalidInputError

FILES = sorted(
    file
    for file in (Path(__file__).parents[2] / "dags").rglob("*.py")
    if file.parent.name not in ("grpo", "quickstart")
)


@pytest.fixture
def dags_in(monkeypatch):
    dags, enter = {}, DAG.__enter__
    monkeypatch.setattr(DAG, "__enter__", lambda dag: enter(dags.setdefault(dag.dag_id, dag)))
    monkeypatch.syspath_prepend(FILES[0].parent)

    def load(*files):
        for file in files:
            runpy.run_path(file)
        return dags

    return load


def triggered(dag, **conf):
    """The params of a run, once Airflow has checked them."""
    for name, value in conf.items():
        dag.params[name] = value
    return dag.params.dump()


def test_the_dag_processor_can_send_every_shipped_dag(dags_in):
    """It sends them as msgpack, which takes no subclass of str. `airflow dags reserialize` would not notice."""
    dags = dags_in(*FILES)
    assert "post_training" in dags
    for dag in dags.values():
        msgspec.msgpack.encode(LazyDeserializedDAG.from_dag(dag).data)


def test_every_shipped_number_has_a_plain_text_field(dags_in):
    numbers = {
        f"{dag_id}.{name}": param.schema
        for dag_id, dag in dags_in(*FILES).items()
        for name in dag.params
        if type((param := dag.params.get_param(name)).value) in (int, float)
        or {"integer", "number"} & set(param.schema.get("type", ()))
    }
    assert {"megatron_finetune.learning_rate", "hyperparameter_sweep.validation_split"} <= numbers.keys()
    assert [
        name
        for name, schema in numbers.items()
        if "enum" not in schema and (schema.get("type", [None])[0] != "string" or "examples" not in schema)
    ] == []


@pytest.mark.parametrize("spelt", [str, lambda number: number, "{:e}".format, " {} ".format])
def test_text_and_numbers_train_alike(shipped_dag, planned, spelt):
    numbers = {"learning_rate": 2e-5, "weight_decay": 0.001, "max_steps": 1000, "max_length": 512, "seed": 7}
    dag = shipped_dag("llamafactory_finetune")
    job = planned(dag, "train", **triggered(dag, **{name: spelt(each) for name, each in numbers.items()}))
    assert {name: repr(job.settings[name]) for name in numbers} == {
        name: repr(number) for name, number in numbers.items()
    }


@pytest.mark.parametrize(("given", "meant"), [("2", 2), (2, 2), ('{"a": 1}', {"a": 1}), ({"a": 1}, {"a": 1})])
def test_deepspeed_is_a_stage_or_a_config_in_either_form(shipped_dag, planned, given, meant):
    dag = shipped_dag("llamafactory_finetune")
    job = planned(dag, "train", **triggered(dag, deepspeed=given, hardware="nvidia"))
    assert job.settings["deepspeed"] == meant


@pytest.mark.parametrize("value", [25, "2,5e-5", "2e", "nan", True])
def test_the_trigger_refuses_what_is_no_learning_rate(shipped_dag, value):
    with pytest.raises(Exception, match="Invalid input for param learning_rate"):
        triggered(shipped_dag("megatron_finetune"), learning_rate=value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("learning_rate", "25"),
        ("learning_rate", "1e-999"),
        ("weight_decay", "12"),
        ("epochs", "1e9"),
        ("max_steps", "1e10"),
        ("max_steps", "2.5"),
        ("lora_rank", "1e999"),
        ("max_validation_loss", "1e9"),
        ("accelerators_per_node", "9999"),
    ],
)
def test_text_out_of_bounds_fails_the_first_task(shipped_dag, planned, name, text):
    dag = shipped_dag("llamafactory_finetune")
    with pytest.raises(InvalidInputError, match=f"Invalid argument: {name}"):
        planned(dag, "fetch_model", **dag.params.dump() | {"hardware": "nvidia", name: text})


def first_trials(dags_in, **conf):
    dag = dags_in(*(file for file in FILES if file.stem == "hyperparameter_sweep"))["hyperparameter_sweep"]
    task = dag.get_task("sweep.plan_1")
    context = {"params": triggered(dag, **conf), "ti": SimpleNamespace(id=1, xcom_push=lambda *_: None)}
    task.render_template_fields(context)
    return [trial["values"] for trial in task.execute(context)]


def test_a_sweep_takes_its_numbers_as_text(dags_in):
    space = {"learning_rate": {"min": "1e-5", "max": "2e-5"}}
    trials = first_trials(dags_in, space=space, search="random", trials="1e1", validation_split="2e-1")
    assert [1e-5 <= trial["learning_rate"] <= 2e-5 for trial in trials] == [True] * 10


@pytest.mark.parametrize("rates", [[1e-5, 25], ["1e-5", "25"], {"min": 1e-5, "max": 25, "log": True}])
def test_a_sweeps_space_has_the_same_bounds(dags_in, rates):
    with pytest.raises(AirflowFailException, match=r'No trial can run with learning_rate="?25'):
        first_trials(dags_in, space={"learning_rate": rates}, search="random")
