"""What the run's page makes of steps' results. test_end_to_end.py and test_composed.py see it on real runs."""

from unittest.mock import Mock

import pytest

from airflow_trainer_provider._airflow.step_note import STEP_XCOM, StepNote
from airflow_trainer_provider._local.api import LocalApi
from airflow_trainer_provider._objects import dig
from airflow_trainer_provider._plugin import reuse
from airflow_trainer_provider._plugin.results import results
from airflow_trainer_provider._plugin.steps import DoneStep
from airflow_trainer_provider._steps.workspace import HOME
from airflow_trainer_provider._stored import load
from tests.pipelines.conftest import EVALUATION, rendered

MERGED, CHECKPOINT = f"{HOME}/models/merged", f"{HOME}/checkpoints/key/output-1"


def step(task_id, outputs, **inputs):
    return DoneStep({"task_id": task_id, "map_index": -1}, outputs, StepNote("work", None, inputs))


FETCHED = step("fetch", {"path": "tiny", "fingerprint": "f00d", "source": "pvc://tiny"})
EXPORTED = step("export", {"path": MERGED}, model="tiny")


def test_on_the_local_backend_a_model_is_shown_by_its_real_folder(pipeline, planned, tmp_path):
    ti, result = Mock(), {"namespace": "team", "outputs": {"path": MERGED}}
    rendered(pipeline(), "export")._noted({"ti": ti}, result)
    key, note = ti.xcom_push.call_args.args
    [model] = results(
        [DoneStep({"task_id": "export", "map_index": -1}, result["outputs"], load(StepNote, note))]
    )["models"]

    assert key == STEP_XCOM
    assert model["place"]["folder"] == str(LocalApi(tmp_path / "local").volume_path("team", "work") / MERGED)


def test_what_was_published_comes_first_whichever_export_ended_last():
    steps = [
        step("gguf", {"path": f"{HOME}/models/small", "file": "model.gguf"}, model=MERGED),
        step("publish", {"destination": "s3://models/a"}, model=f"{HOME}/models/lora"),
        step("adapter", {"path": f"{HOME}/models/lora", "base_model": "pvc://tiny"}, model="tiny"),
        *(EXPORTED, FETCHED),
    ]
    assert [
        (each["kind"], each["place"]["address"].removeprefix(f"pvc://{HOME}/"), "publications" in each)
        for each in results(steps)["models"]
    ] == [
        ("Adapter", "models/lora", True),
        ("GGUF file", "models/small/model.gguf", False),
        ("Model", "models/merged", False),
    ]


def test_a_checkpoint_stands_in_for_a_model_whatever_its_script_reports():
    reported = {"path": CHECKPOINT, "destination": 1, "tuned": 2, "file": 3, "fingerprint": 4}
    shown = results([step("train", reported, model="tiny"), FETCHED])
    [model] = shown["models"]
    assert (model["kind"], model["place"]["address"]) == ("Checkpoint", f"pvc://{CHECKPOINT}")
    assert (shown["comparisons"], "publications" in model) == ([], False)


def test_evaluations_share_a_table_only_if_they_measured_the_model_alike():
    def roles(**differences):
        against_base = step("one", EVALUATION, tuned=MERGED, base="tiny")
        against_other = step("two", EVALUATION | differences, tuned=MERGED, base="production")
        tables = results([against_other, against_base, EXPORTED, FETCHED])["comparisons"]
        return [[column["role"] for column in table["columns"]] for table in tables]

    apart = [["baseline", "tuned"], ["base", "tuned"]]
    assert roles() == [["base", "baseline", "tuned"]]
    assert roles(prompt="Wind?") == roles(tuned=EVALUATION["tuned"] | {"train_loss": 1}) == apart


@pytest.mark.parametrize(
    ("checkpoint", "drawn"),
    [
        ({"resumed_from": 8, "loss": 0.5}, 0.5),
        ({"resumed_from": 8, "loss": 0.7}, None),
        ({"loss": None}, 2.0),
    ],
)
def test_a_reused_checkpoint_gets_the_curve_of_the_try_that_ended_with_its_loss(
    monkeypatch, checkpoint, drawn
):
    tries = [
        {"view": {"training": {"metrics": {"loss": loss}, "curves": {"loss": [[8, loss]]}}}}
        for loss in (0.5, 2.0)
    ]
    monkeypatch.setattr(reuse, "earlier_tries", lambda *_: tries)
    training = reuse._training(Mock(jobs=lambda _: []), ("train", -1), checkpoint)
    assert dig(training, "metrics", "loss") == drawn
