"""`[trainer] queue_name`. Real Kueue admits a job by it in tests/test_first_hour.py."""

import asyncio
from types import SimpleNamespace

import pytest

from airflow_trainer_provider._objects import QUEUE_LABEL, labels_of
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.operators import KueueJobOperator
from airflow_trainer_provider.operators._order import order_of
from airflow_trainer_provider.pipelines import Site
from tests.manifests import samples
from tests.support.cli import batch_job, trainjob

SETTING = "AIRFLOW__TRAINER__QUEUE_NAME"


@pytest.fixture(autouse=True)
def default_queue(monkeypatch):
    monkeypatch.setenv(SETTING, "shared")


def labelled(job):
    return job | {"metadata": job["metadata"] | {"labels": {QUEUE_LABEL: "own"}}}


def queue_of(planned):
    return labels_of(planned.job).get(QUEUE_LABEL)


@pytest.mark.parametrize(
    ("arguments", "queue"),
    [
        ({}, "shared"),
        ({"queue_name": "{{ params.queue or '' }}"}, "shared"),
        ({"site": Site()}, "shared"),
        ({"manifest": trainjob("job")}, "shared"),
        ({"code": "git+https://example.com/code@main"}, "shared"),  # The job that resolves the branch.
        ({"queue_name": "own"}, "own"),
        ({"queue_name": ["own", "other"]}, "own"),
        ({"site": Site(queue_name="own")}, "own"),
        ({"labels": {QUEUE_LABEL: "own"}}, "own"),
        ({"manifest": labelled(trainjob("job"))}, "own"),
        ({"manifest": labelled(trainjob("job")), "site": Site()}, "own"),
    ],
)
def test_it_is_for_a_trainjob_that_names_no_queue(plan, arguments, queue):
    assert queue_of(plan(params={"queue": None}, **arguments)[0]) == queue


def test_it_is_for_other_kinds_that_name_none_and_that_kueue_would_admit():
    def queue(manifest):
        return queue_of(asyncio.run(KueueJobOperator(task_id="job", manifest=manifest)._plan(None, "ml")))

    on_a_cluster = samples.workload("RayJob") | {
        "spec": {"entrypoint": "true", "clusterSelector": {"a": "b"}}
    }
    assert queue(batch_job("job")) == "shared"
    assert queue(labelled(batch_job("job"))) == "own"
    assert queue(on_a_cluster) is None


def test_setting_it_changes_nothing_by_which_a_running_job_would_be_replaced(plan, monkeypatch):
    def asked_for():
        planned, _, _ = plan()
        order = order_of({"dag_run": SimpleNamespace(clear_number=1)}, plan.task._arguments(), {})
        return queue_of(planned), (order.digest, planned.job["spec"], planned.runtime)

    queue, with_it = asked_for()
    monkeypatch.delenv(SETTING)
    assert (queue, asked_for()) == ("shared", (None, with_it))


@pytest.mark.parametrize("wrong", ["a, b", "Training", '"training"'])
def test_a_wrong_name_is_blamed_on_the_setting_and_spares_a_task_with_its_own(plan, monkeypatch, wrong):
    monkeypatch.setenv(SETTING, wrong)
    with pytest.raises(InvalidInputError, match=r"^\[trainer\] queue_name is .* one LocalQueue"):
        plan()
    assert queue_of(plan(queue_name="own")[0]) == "own"
