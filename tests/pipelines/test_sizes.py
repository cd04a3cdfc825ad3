"""What a model's size makes of a pipeline's jobs. test_sizes_on_sandbox.py runs them."""

import json
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, Asset

from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider._cluster.wait_types import Outcome
from airflow_trainer_provider._manifests import structure
from airflow_trainer_provider._steps.fit import FIT_VARIABLE
from airflow_trainer_provider._steps.step import SETTINGS_VARIABLE, next_job
from airflow_trainer_provider._sweeps.trials import Trial
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines import Site, finetune, sweep
from tests.pipelines.conftest import rendered
from tests.pipelines.test_pipeline import DATA, MODEL, build, tuned

GIB = 2**30
GPUS, GRACE = "nvidia.com/gpu", "terminationGracePeriodSeconds"
SITE = Site(
    accelerators_per_node=8,
    gpu_memory="{{ 2 * 40 }}",
    queue_name="cpus",
    resources={"memory": "900Gi"},
    step_resources={"memory": "64Gi"},
)


def job_of(task, after=None, xcom=None):
    """The task's next job, `after` one with those outputs. `xcom` is what other tasks have returned."""
    if after is not None:
        ended = Outcome(JobRef("TrainJob", "team", "job"), "succeeded", outputs=after)
        assert task._to_replace(ended).evictions == -1
    ti = SimpleNamespace(map_index=-1, xcom_pull=lambda task_id, **_: (xcom or {}).get(task_id))
    task.look_ahead({"params": getattr(task, "context", {}).get("params", {}), "ti": ti})
    options = task._describe(task.check(lambda value: value), one_node=False)
    return SimpleNamespace(
        **options,
        pod=structure.pod_of(structure.replicated_jobs(options["runtime"])[0]),
        settings=json.loads(options["env"][SETTINGS_VARIABLE]),
        fit=json.loads(options["env"].get(FIT_VARIABLE, "null")),
    )


def test_a_large_model_is_measured_in_its_trainings_queue_with_a_device_pods_resources():
    dag = build(lambda p: p.evaluate(tuned(p, queue_name="gpus")), site=SITE)
    first = job_of(task := rendered(dag, "evaluate"))
    second = job_of(task, after=next_job(2, held=2))
    back = job_of(task, after=next_job(0, held=0))

    assert first.settings.items() >= {"spare": 8, "gpu_memory": 80 * GIB, "held": None}.items()
    assert (second.settings, second.num_nodes) == (first.settings | {"held": 2}, 1)
    assert (second.resources_per_node, second.queue_name) == ({"memory": "900Gi", GPUS: 2}, "gpus")
    assert "NVIDIA_VISIBLE_DEVICES" not in second.env
    for job in (first, back):
        assert (job.resources_per_node, job.queue_name) == ({"memory": "64Gi"}, "cpus")


@pytest.mark.parametrize(
    ("placed", "settings"),
    [
        ({"resources": {GPUS: 1}}, {"spare": 0, "accelerators": None}),
        ({"queue_name": "slow"}, {"accelerators": 0}),
        ({"queue_name": "fast", "evaluation_accelerators": "{{ 1 + 1 }}"}, {"accelerators": 2}),
    ],
)
def test_an_evaluation_that_was_placed_by_hand_stays_there(placed, settings):
    dag = build(lambda p: p.evaluate(MODEL, DATA, **placed), site=SITE)
    assert job_of(rendered(dag, "evaluate")).settings.items() >= settings.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"evaluation_accelerators": 2}, "evaluation_accelerators is 2, and may be at most 1"),
        ({"evaluation_accelerators": 1, "site": Site(hardware="cpu")}, "may be at most 0"),
        ({"evaluation_accelerators": -1}, "evaluation_accelerators"),
        *(({"site": Site(gpu_memory=each)}, "gpu_memory") for each in ("lots", "80GB", 0, -1, 81920, 80e9)),
        *(({"check_fit": each}, "check_fit") for each in ("perhaps", "{{ ti.try_number > 1 }}")),
        ({"evaluate": "{{ params.evaluate }}"}, "evaluate: it shapes the DAG"),
        *(
            ({"evaluate": False, name: value}, f"{name}: needs the evaluation")
            for name, value in [
                ("max_validation_loss", 1),
                ("require_improvement", True),
                ("approval", "{{ params.ask }}"),
                ("mlflow_uri", "https://mlflow"),
                ("prompt", "Who?"),
                ("evaluation_rows", 50),
            ]
        ),
    ],
)
def test_a_mistake_fails_when_the_dag_is_parsed(pipeline, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        pipeline(**arguments)


def test_without_an_evaluation_the_export_goes_straight_out(pipeline):
    dag = pipeline(evaluate=False, form=True, destination="pvc://out", asset=Asset("model"))
    after = dag.get_task("finetune.export").downstream_task_ids
    assert after == {"finetune.publish", "finetune.announce", "finetune.prune"}
    assert not {"prompt", "approval", "mlflow_uri", "max_validation_loss"} & set(dag.params)


def test_a_dag_keeps_a_param_that_has_since_become_an_option():
    with DAG("tune", params={"method": "mine", "check_fit": "mine"}) as dag:
        finetune(engine="megatron", model=MODEL, dataset=DATA, pvc="work", form=True)
    assert (dag.params["method"], dag.params["check_fit"]) == ("mine", "mine")


@pytest.mark.parametrize(
    ("gigabytes", "pod_spec", "seconds"),
    [(None, {}, 120), (1.6, {}, 120), (115, {}, 540), (988, {}, 3600), (115, {GRACE: 45}, 45)],
)
def test_the_grace_period_follows_from_the_checkpoint_unless_it_is_set(
    pipeline, gigabytes, pod_spec, seconds
):
    task = rendered(pipeline(site=Site(pod_spec=pod_spec)), "train")
    asked = task._arguments()
    outputs = {"cached": False, **({"checkpoint_bytes": gigabytes * 1e9} if gigabytes else {})}
    assert job_of(task, xcom={"finetune.train_lookup": {"outputs": outputs}}).pod[GRACE] == seconds
    assert task._arguments() == asked  # Or a retry would not know its own job.


def test_both_lookups_know_the_training_and_what_each_step_may_take():
    def compose(p):
        training = {"tensor_parallel": "{{ params.ways }}", "global_batch_size": 64}
        converted = p.convert(MODEL, resources={"memory": "100Gi"})
        trained = p.train(
            "megatron", converted, DATA, training=training, num_nodes=2, check_fit="{{ 1 > 2 }}"
        )
        p.export(trained, resources={"memory": "200Gi"})

    dag = build(compose, {"ways": 4}, site=SITE)
    before, at = (job_of(rendered(dag, f"{step}_lookup")).fit for step in ("convert", "train"))
    [job] = at["jobs"]

    assert before == at | {"converted": None}
    assert (at["model"], at["exported"], at["enforced"]) == ("fetch_model", True, False)
    assert job["ram"] == {"convert": 100 * GIB, "train": 900 * GIB, "export": 200 * GIB}
    assert (job["training"]["tensor_parallel"], job["num_nodes"], job["gpu_memory"]) == (4, 2, 80 * GIB)
    assert [job_of(rendered(dag, task)).fit for task in ("train", "export_lookup")] == [None, None]


def test_an_adapter_is_not_held_to_what_a_merge_needs():
    dag = build(lambda p: p.export(p.train("llamafactory", MODEL, DATA), format="adapter"), site=SITE)
    fit = job_of(rendered(dag, "train_lookup")).fit
    assert (fit["exported"], list(fit["jobs"][0]["ram"])) == (False, ["train"])


@pytest.fixture
def swept():
    given = {"engine": "megatron", "model": MODEL, "dataset": DATA, "pvc": "work", "evaluate": False}
    given |= {"site": Site(accelerators_per_node=8), "num_nodes": 2, "training": {"global_batch_size": 32}}
    with DAG("dag") as dag:
        sweep(space={"learning_rate": [1e-5, 1e-4], "micro_batch_size": [1, 2, 3]}, finetune=given)
    return dag


def test_a_sweeps_conversion_waits_only_for_trials_that_differ_in_size(swept):
    values = [{"learning_rate": rate, "micro_batch_size": size} for rate in (0.1, 0.2) for size in (1, 2, 3)]
    plan = {"sweep.plan_1": [Trial("sweep", 0, each).to_dict() for each in values]}
    fit = job_of(rendered(swept, "sweep.convert_lookup"), xcom=plan).fit
    assert [job["training"]["micro_batch_size"] for job in fit["jobs"]] == [1, 2]
    assert [task.task_id for task in swept.leaves] == ["sweep.export"]


def test_a_trial_looks_then_trains_and_is_then_scored_on_less(swept):
    planned = Trial("sweep", 0, {"micro_batch_size": 2}).to_dict()
    task = swept.get_task("sweep.trials_1").unmap({"planned": planned})
    task.inputs = {name: {"outputs": {"path": name, "longest": 300}} for name in task.inputs}
    looking, training, scoring = (
        job_of(task, after)
        for after in (None, {"cached": False, "checkpoint_bytes": 115e9}, next_job(1, trained={"path": "it"}))
    )

    assert [
        (job.num_nodes, job.resources_per_node.get(GPUS, 0), job.pod[GRACE], job.settings["look_only"])
        for job in (looking, training, scoring)
    ] == [(1, 0, 120, True), (2, 8, 540, False), (1, 1, 120, False)]
    assert looking.fit["jobs"][0]["training"].items() >= {"micro_batch_size": 2, "max_length": 300}.items()
    assert scoring.settings["trained"] == {"path": "it"}
