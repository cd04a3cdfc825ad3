"""Runs that share a training: how long it is kept, who may replace it, and who waits."""

import json

import pytest

from airflow_trainer_provider._steps.deliver.prune import Prune
from airflow_trainer_provider._steps.workspace import Workspace
from tests.support.steps import in_process
from tests.support.storage import age, export, run, start, training

prune = in_process(Prune)

BRIEFLY = "from . import checkpoints as module; module._LOOKUP_SECONDS = 0"


def pruned(root, keep_days=1):
    return prune(Workspace(root), keep_days=keep_days)["removed"]


def checkpoints(root):
    return sorted(
        path.parent.as_posix().split("/checkpoints/")[1][21:] for path in root.rglob("step-*/weights")
    )


@pytest.mark.parametrize(("trainer", "reuser"), [(30, 1), (1, 30)])
def test_checkpoints_are_kept_for_the_longest_time_that_any_user_asked_for(tmp_path, trainer, reuser):
    run(tmp_path, training(tmp_path, keep_days=trainer))
    assert run(tmp_path, training(tmp_path, keep_days=reuser), look_only=True).outputs["cached"]
    age(tmp_path, 29)
    assert pruned(tmp_path) == 0
    age(tmp_path, 2)
    assert pruned(tmp_path) == 1
    assert [path.suffix for path in tmp_path.glob("*/v1/checkpoints/*")] == [".lock"]


def test_keep_days_0_keeps_them_for_ever(tmp_path, capsys):
    run(tmp_path, training(tmp_path, keep_days=0))
    run(tmp_path, training(tmp_path, keep_days=1))
    age(tmp_path, 3650)
    assert pruned(tmp_path) == 0
    assert "asked to keep it for ever" in capsys.readouterr().out


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_long_training_that_was_just_interrupted_is_not_old(tmp_path, how):
    saving = "step == 1 and wait(); step == 3 and (print('far', flush=True) or time.sleep(600))"
    with start(tmp_path, training(tmp_path, saving=saving)) as step:
        step.wait_for_line("at work")
        age(tmp_path, 20)
        (tmp_path / "go").touch()
        step.wait_for_line("far")
        getattr(step.process, how)()
        step.finish()
    assert pruned(tmp_path, 14) == (how == "kill")  # Only what it had half written.
    assert checkpoints(tmp_path) == ["step-1", "step-2"]
    age(tmp_path, 15)
    assert pruned(tmp_path, 14) == 1


def test_an_export_is_a_use_and_a_prune_is_not(tmp_path):
    checkpoint = run(tmp_path, training(tmp_path)).outputs["path"]
    age(tmp_path, 20)
    run(tmp_path, export(checkpoint))
    age(tmp_path, 10)
    assert pruned(tmp_path, 14) == 0
    age(tmp_path, 5)
    assert pruned(tmp_path, 14) == 1


def test_force_leaves_what_another_run_has_yet_to_export(tmp_path):
    def weights(path):
        return next((tmp_path / path).glob("[wm]*")).read_bytes()

    body = training(tmp_path)
    theirs = run(tmp_path, body, run="first").outputs["path"]
    before = weights(theirs)
    forced = run(tmp_path, body, run="second", force=True).outputs
    assert forced["resumed_from"] == 0
    assert weights(run(tmp_path, export(theirs), run="first").outputs["path"]) == before
    assert weights(forced["path"]) != before

    # The forced result is the one that is reused, and the other has had its day.
    assert run(tmp_path, body, run="third", look_only=True).outputs["path"] == forced["path"]
    assert checkpoints(tmp_path) == ["again-1/step-3"]


def test_force_waits_for_the_export_of_a_run_that_only_reused_it(tmp_path):
    body = training(tmp_path)
    path = run(tmp_path, body, run="first").outputs["path"]
    run(tmp_path, body, run="reuser", look_only=True)
    run(tmp_path, export(path), run="first")
    run(tmp_path, body, run="second", force=True)
    assert checkpoints(tmp_path) == ["again-1/step-3", "step-3"]


def test_force_takes_no_more_room_once_the_others_have_exported_or_given_up(tmp_path):
    body = training(tmp_path)
    run(tmp_path, body, run="failed")
    run(tmp_path, export(run(tmp_path, body, run="monday", force=True).outputs["path"]), run="monday")
    assert checkpoints(tmp_path) == ["again-1/step-3", "step-3"]
    age(tmp_path, 8)
    assert run(tmp_path, body, run="tuesday", force=True).outputs["resumed_from"] == 0
    assert checkpoints(tmp_path) == ["step-3"]


def test_a_forced_run_starts_afresh_once_though_another_is_forced_meanwhile(tmp_path):
    def resumed_from(name, step):
        return run(tmp_path, training(tmp_path, stop_at_step=step), run=name, force=True).outputs[
            "resumed_from"
        ]

    assert [resumed_from("a", 1), resumed_from("a", 2), resumed_from("b", 2), resumed_from("a", 3)] == [
        0,
        1,
        0,
        2,
    ]


def test_a_second_training_gives_its_accelerators_back_and_a_lookup_waits_for_the_first(tmp_path):
    body = training(tmp_path, saving="step == 2 and wait()")
    with start(tmp_path, body, run="first") as first:
        first.wait_for_line("at work")
        second = run(tmp_path, body, before=BRIEFLY, run="second", force=True)
        assert second.error.startswith("Another job is training with the same data and settings: the job on")
        assert checkpoints(tmp_path) == [".job.draft/saving/step-2", "step-1"]
        with start(tmp_path, body, before=BRIEFLY, run="second", look_only=True) as lookup:
            lookup.wait_for_line("Waiting for the job on")
            (tmp_path / "go").touch()
            assert lookup.finish().outputs["path"] == first.finish().outputs["path"]


def test_a_restarted_job_waits_for_its_own_pod_to_finish_saving(tmp_path):
    saving = "step == 2 and wait(); step == 3 and sys.exit(1)"
    with start(tmp_path, training(tmp_path, saving=saving)) as evicted:
        evicted.wait_for_line("at work")
        with start(tmp_path, training(tmp_path), before=BRIEFLY) as restarted:
            restarted.wait_for_line("Waiting for the job on")
            (tmp_path / "go").touch()
            assert restarted.finish().outputs["resumed_from"] == 2


@pytest.mark.parametrize("reused", ["training", "interrupted training", "export"])
def test_reusing_what_another_image_made_is_said(tmp_path, reused):
    body = training(tmp_path, stop_at_step=2)
    made = run(tmp_path, body, image="engine:1").outputs
    if reused == "export":
        made = run(tmp_path, body := export(made["path"]), image="engine:1").outputs
    assert "warning" not in made | run(tmp_path, body, image="engine:1").outputs

    again = run(tmp_path, training(tmp_path) if reused == "interrupted training" else body, image="engine:2")
    assert again.outputs["warning"] in again.log
    assert again.outputs["warning"].startswith(
        f"{made['path']} was made by the image engine:1, and is reused under engine:2."
    )


def test_an_older_checkpoint_names_its_image_in_its_origin(tmp_path):
    body = training(tmp_path, image="engine:1")
    path = run(tmp_path, body).outputs["path"]
    assert "image" not in json.loads((tmp_path / path / "airflow-trainer.json").read_text())
    assert "engine:1" in run(tmp_path, body, image="engine:2", look_only=True).outputs["warning"]
