"""What the shipped DAGs do when their forms are left untouched."""

import pytest

from airflow_trainer_provider._airflow.compat import AirflowFailException
from airflow_trainer_provider._objects import QUEUE_LABEL, labels_of
from tests.pipelines.conftest import rendered


def test_a_step_goes_to_the_default_queue_and_keeps_what_its_key_is_made_of(
    shipped_dag, planned, monkeypatch
):
    def step(**form):
        made = planned(shipped_dag("megatron_finetune"), "train", **form)
        return labels_of(made.plan.job).get(QUEUE_LABEL), made.settings

    queue, settings = step()
    assert queue is None
    monkeypatch.setenv("AIRFLOW__TRAINER__QUEUE_NAME", "shared")
    assert step() == ("shared", settings)
    assert step(queue="own") == ("own", settings)


@pytest.mark.parametrize("first_task", ["fetch_model", "prepare_dataset"])
@pytest.mark.parametrize("form", [{}, {"image": "mine"}])
def test_mindspeed_says_what_it_needs_before_any_local_job(shipped_dag, monkeypatch, first_task, form):
    monkeypatch.setenv("AIRFLOW__TRAINER__BACKEND", "local")
    task = rendered(shipped_dag("mindspeed_finetune"), first_task, form)
    with pytest.raises(AirflowFailException, match=r"^Needs Ascend NPUs and your image.*on a cluster"):
        task.execute(task.context)
