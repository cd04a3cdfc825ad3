"""Which of a pipeline's jobs are watched and restarted, and in which queues."""

from datetime import timedelta

import pytest
from airflow.sdk import DAG

from airflow_trainer_provider._airflow.session import Session
from airflow_trainer_provider._objects import QUEUE_LABEL, labels_of
from airflow_trainer_provider._steps.generations import GENERATION_VARIABLE, Generation, follows
from airflow_trainer_provider._steps.step import next_job
from airflow_trainer_provider._sweeps.trials import Trial
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines import Site, selftest
from airflow_trainer_provider.pipelines._step import StepOperator
from tests.pipelines.conftest import rendered
from tests.pipelines.sweep import test_group
from tests.pipelines.test_form import triggered
from tests.pipelines.test_pipeline import DATA, MODEL, SCRIPT, build, tuned
from tests.pipelines.test_sizes import job_of

OFF = {"stall_timeout": None, "fail_on_nan": False, "max_restarts": 0}


def watching(task):
    return task.stall_timeout, task.fail_on_nan, task.max_restarts


def steps_of(dag):
    return {task.task_id: watching(task) for task in dag.tasks if isinstance(task, StepOperator)}


@pytest.mark.parametrize("engine", ["megatron", "llamafactory", SCRIPT])
def test_every_step_restarts_and_a_training_is_watched(engine):
    steps = steps_of(build(lambda p: p.evaluate(tuned(p, engine))))
    assert steps.pop("train") == ("auto", True, 10)
    assert set(steps.values()) == {(None, False, 3)}


def test_default_args_set_them_for_trainings_and_keywords_for_any_step(pipeline):
    steps = steps_of(pipeline(default_args={"stall_timeout": timedelta(minutes=5), "max_restarts": 1}))
    assert steps.pop("finetune.train") == (300, True, 1)
    assert set(steps.values()) == {(None, False, 1)}

    steps = steps_of(build(lambda p: p.evaluate(tuned(p, **OFF), stall_timeout=60)))
    assert (steps["train"], steps["evaluate"]) == ((None, False, 0), (60, False, 3))


def test_they_are_no_part_of_what_a_task_asked_for(pipeline, planned):
    dags = pipeline(), pipeline(default_args=OFF)
    usual, unwatched = (rendered(dag, "train")._arguments() for dag in dags)
    assert usual == unwatched
    assert planned(dags[0], "train").settings == planned(dags[1], "train").settings


def test_a_self_tests_checks_report_a_fault_and_do_not_restart():
    with DAG("dag") as dag:
        selftest(engine="megatron", pvc="work")
    once = {name for name, (_, _, restarts) in steps_of(dag).items() if not restarts}
    assert once == {"selftest.interrupt", "selftest.check_volume", "selftest.check_network"}


@pytest.mark.parametrize(("default_args", "timeout", "restarts"), [({}, "auto", 10), (OFF, None, 0)])
def test_only_the_job_in_which_a_trial_trains_can_stall(planned, default_args, timeout, restarts):
    dag = test_group.build(finetune=test_group.FINETUNE, default_args=default_args)
    task = dag.get_task("sweep.trials_1").unmap({"planned": Trial("s", 0, {}).to_dict()})
    task.inputs = {name: {"outputs": {"path": name}} for name in task.inputs}
    task.outlooks, first_turn = [], task._turn

    def limits_after(outputs):
        job_of(task, after=outputs)
        with Session(task._backend()) as session:
            job = session.run(task._plan(session.api, "default")).job
        job["metadata"] |= {"name": "job", "namespace": "default", "uid": "1"}
        task._turn = first_turn  # As after a worker's restart, when the job is adopted.
        return task._assignment(job).limits

    turns = [limits_after(each) for each in (None, {"cached": False}, next_job(1, trained={"path": "p"}))]
    assert [limits.stall_timeout for limits in turns] == [None, timeout, None]
    assert {limits.max_restarts for limits in turns} == {restarts}


def test_a_later_job_of_a_task_fences_off_the_earlier_one(pipeline, planned):
    dag = pipeline(destination="s3://models")
    first, second = (Generation.parse(f"{planned(dag, 'train').env[GENERATION_VARIABLE]}-0") for _ in "ab")
    assert follows(second, first)
    assert [dag.get_task(f"finetune.{name}")._is_fenced() for name in ("train", "publish")] == [True, False]


def test_a_step_tries_its_own_queues_or_the_sites(planned):
    site = Site(queue_name=["cpus", "{{ params.more }}"])
    dag = build(lambda p: p.evaluate(tuned(p, queue_name=["gpus", "spot"])), {"more": "spare"}, site=site)

    assert labels_of(planned(dag, "train").plan.job)[QUEUE_LABEL] == "gpus"
    assert rendered(dag, "train")._queues() == ["gpus", "spot"]
    evaluation = rendered(dag, "evaluate")
    assert evaluation._queues() == ["cpus", "spare"]
    job_of(evaluation, after=next_job(1, held=1))
    assert evaluation._queues() == ["gpus", "spot"]
    with pytest.raises(InvalidInputError, match='lists "a" twice'):
        build(lambda p: p.train("megatron", MODEL, DATA, queue_name=["a", "a"]))


def test_the_form_offers_a_list_of_queues_as_text(pipeline):
    dag = pipeline(site=Site(queue_name=["reserved", "spot"]), form=True)
    assert dag.params["queue"] == "reserved, spot"
    assert rendered(dag, "train", triggered(dag, queue="a,b"))._queues() == ["a", "b"]


@pytest.mark.parametrize("form", [False, True])
@pytest.mark.parametrize(
    ("given", "sent"),
    [(50, 50), ("1e3", 1000), ("30m", "30m"), ("auto", "auto"), (timedelta(hours=1.5), "5400s")],
)
def test_checkpoint_every_takes_steps_a_duration_or_auto(pipeline, planned, form, given, sent):
    dag = pipeline(training={"checkpoint_every": given}, form=form)
    assert repr(planned(dag, "train", **triggered(dag)).settings["checkpoint_every"]) == repr(sent)


@pytest.mark.parametrize("given", [0, -5, 1.5, "soon", "30 parsecs", timedelta(0), 2**31, ["30m"], "nan"])
def test_any_other_interval_fails_when_the_dag_is_parsed(pipeline, given):
    with pytest.raises(InvalidInputError, match="checkpoint_every"):
        pipeline(training={"checkpoint_every": given})


def test_a_sweep_may_vary_the_interval():
    space = {"checkpoint_every": [50, "auto", timedelta(minutes=1)]}
    plan = test_group.first_plan(test_group.build(finetune=test_group.FINETUNE, space=space))
    assert [values["checkpoint_every"] for values, _ in plan] == [50, "auto", "60s"]
