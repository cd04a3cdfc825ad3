"""What users have stored, letter for letter. Never edit these: add the new format beside them."""

import json
from dataclasses import dataclass

import pytest

from airflow_trainer_provider._cluster.loglines import LineReader
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.wait_types import Outcome
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._stored import later

JOB = {"kind": "TrainJob", "namespace": "ml", "name": "nightly-train-142141-2", "uid": "4f1c"}
CLAIM = {
    "deployment": "https://airflow.example.com",
    "dag_id": "nightly",
    "run_id": "scheduled__2026-01-01T00:00:00+00:00",
    "task_id": "train",
    "map_index": -1,
    "try_number": 2,
    "max_tries": 3,
    "attempt": "019b76da-a800-7000-8000-000000000000",
    "deadline": 1767312000.0,
    "outlives_task": False,
}
LABELS = {
    "trainer.airflow.apache.org/format": "1",
    "trainer.airflow.apache.org/owner": "1421411262537077a316e7f54dd37f3d",
    "trainer.airflow.apache.org/dag": "nightly",
    "trainer.airflow.apache.org/task": "train",
}
TRIGGER = (
    "airflow_trainer_provider.triggers._JobTrigger",
    {
        "format": 1,
        "not_before": 1767225620.0,
        "backend": {"kubernetes_conn_id": "kubernetes_default", "local_home": None},
        "assignment": {
            "job": JOB,
            "limits": {
                "queue_timeout": None,
                "startup_timeout": 1800.0,
                "run_timeout": 86400.0,
                "deadline": 1767312000.0,
                "max_evictions": 5,
                "blocked_grace": None,
            },
            "until": "finished",
            "claim": CLAIM,
            "log_ranks": [0],
        },
    },
)
RESULT = {
    "format": 1,
    **JOB,
    "phase": "succeeded",
    "queued_seconds": 12.0,
    "run_seconds": 340.0,
    "evictions": 1,
    "outputs": {"loss": 0.25},
}
RESULT_SINCE = {"restarts": 0, "accelerator_seconds": 0.0, "lost_accelerator_seconds": 0.0}
EVENT = {
    "format": 1,
    "job": JOB,
    "phase": "succeeded",
    "reason": None,
    "queued_seconds": 12.0,
    "run_seconds": 340.0,
    "evictions": 1,
    "outputs": {"loss": 0.25},
    "error": None,
    "retryable": True,
    "replaceable": False,
    "deadline": 1767312000.0,
}
RECORD = (
    '{"clock":"run","cursors":{"4f1c/node":"2026-01-01T00:05:00Z 3"},"evictions":1,"format":1,'
    '"past_queued":12.0,"past_run":40.0,"since":1767225600.0}'
)


def load_trigger(classpath, arguments):
    module, _, name = classpath.rpartition(".")
    return getattr(__import__(module, fromlist=[name]), name)(**arguments)


def test_a_stored_trigger_loads():
    assert load_trigger(*TRIGGER).serialize() == TRIGGER


def test_a_trigger_from_a_newer_release_is_refused():
    with pytest.raises(TypeError, match="Upgrade the triggerer"):
        load_trigger(TRIGGER[0], TRIGGER[1] | {"format": 2})


def test_a_stored_event_gives_the_same_result():
    assert Outcome.from_dict(EVENT).result() == RESULT | RESULT_SINCE


def test_a_job_on_a_cluster_is_still_known_as_ours():
    annotations = {"trainer.airflow.apache.org/claim": json.dumps({"format": 1, **CLAIM})}
    claim = Claim.of({"metadata": {"labels": LABELS, "annotations": annotations}})
    assert claim == Claim(**CLAIM)
    assert claim.labels() == LABELS


def test_a_stored_record_keeps_its_clocks_and_its_place_in_the_log():
    history = JobHistory.of({"metadata": {"annotations": {"trainer.airflow.apache.org/record": RECORD}}})
    now = 1767225600.0 + 300
    assert (history.queued_seconds(now), history.run_seconds(now), history.evictions) == (12, 340, 1)
    assert LineReader(history.cursors["4f1c/node"]).since == "2026-01-01T00:05:00Z"


def test_fields_from_a_later_release_are_passed_over():
    extra = {"from_the_future": 1}
    assignment = TRIGGER[1]["assignment"]
    grown = assignment | extra | {part: assignment[part] | extra for part in ("job", "limits", "claim")}
    arguments = TRIGGER[1] | {"assignment": grown, "backend": TRIGGER[1]["backend"] | extra}

    assert load_trigger(TRIGGER[0], arguments).serialize() == TRIGGER
    assert Outcome.from_dict(EVENT | extra).result() == RESULT | RESULT_SINCE


def test_an_event_and_a_claim_are_written_as_the_first_release_wrote_them():
    assert Outcome.from_dict(EVENT).to_dict() == EVENT
    assert json.loads(*Claim(**CLAIM).annotations().values()) == {"format": 1, **CLAIM}


def test_a_claim_that_gains_a_field_still_owns_the_jobs_that_are_running():
    @dataclass(frozen=True)
    class Grown(Claim):
        restarts: int = later(0)

    job = {"metadata": {"labels": LABELS, "annotations": Claim(**CLAIM).annotations()}}
    assert Grown.of(job) == Grown(**CLAIM)
    assert Grown(**CLAIM).annotations() == Claim(**CLAIM).annotations()
    assert '"restarts":2' in str(Grown(**CLAIM, restarts=2).annotations())
