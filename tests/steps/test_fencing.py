"""A task's next job starts while the earlier one is frozen or cut off, and the earlier one then goes on."""

import signal
import sys

import psutil
import pytest

from airflow_trainer_provider._steps.generations import GENERATION_VARIABLE, RESTART_VARIABLE
from tests.support.conditions import wait_until
from tests.support.steps import model_files, read_files, start_step, write_files
from tests.support.storage import NO_LOCKS, run, start, training
from tests.support.training import write_dataset

TAKEN_OVER = "Another job took"
BRIEFLY = "from . import checkpoints as module; module._LOOKUP_SECONDS = 0"
UNWATCHED = "from . import fence; fence._WATCH_SECONDS = 600\n"  # So that only the fence stands in its way.
# Freezes the job just before it renames a path of which the condition holds.
FREEZING = """
def freeze(event, arguments, done=[]):
    if event == "os.rename" and not done:
        source, target = map(str, arguments[:2])
        if {condition}:
            done.append(print("frozen", flush=True))
            os.kill(os.getpid(), 19)
sys.addaudithook(freeze)
"""
BUILD = """
    def build(draft):
        (draft / "by").write_text(os.environ["AIRFLOW_TRAINER_GENERATION"])
        {then}
    return workspace.produce("things", {{}}, build, resuming={resuming}).outputs()
"""
SCRIPT = b"""
import os, pathlib, shutil, sys
saves, model, output = (pathlib.Path(os.environ[f"AIRFLOW_TRAINER_{n}"]) for n in ("CHECKPOINTS", "MODEL", "OUTPUT"))
print("found", sorted(os.listdir(saves)), "in", saves, flush=True)
(saves / os.environ["NAME"]).touch()
if os.environ["NAME"] == "old":
    print("frozen", flush=True)
    os.kill(os.getpid(), 19)
    os.makedirs(saves / "late")
shutil.copytree(model, output, dirs_exist_ok=True)
"""


def until_stopped(process):
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the freeze")
    return process


def thawed(step):
    until_stopped(psutil.Process(step.process.pid)).resume()
    return step.finish()


def everything(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("locks", ["", NO_LOCKS], ids=["locks", "no locks"])
@pytest.mark.parametrize(
    ("condition", "resumed_from"),
    [
        ("target.endswith('step-2/airflow-trainer.json')", 1),
        ("source.endswith('saving/step-2')", 1),
        ("target.endswith('step-2')", 1),
        ("source.endswith('step-1') and 'saving' not in source", 3),
    ],
    ids=["recording", "entering the gate", "leaving the gate", "pruning"],
)
def test_a_training_that_was_frozen_at_any_moment_changes_nothing(tmp_path, locks, condition, resumed_from):
    with start(
        tmp_path,
        training(tmp_path),
        job="task-9",
        before=locks + UNWATCHED + FREEZING.format(condition=condition),
    ) as old:
        old.wait_for_line("frozen")
        new = run(tmp_path, training(tmp_path, keep_checkpoints=3), job="task-10", before=locks)
        assert new.outputs["resumed_from"] == resumed_from
        assert "Waiting" not in new.log
        before = everything(home := (tmp_path / new.outputs["path"]).parent)
        assert run(tmp_path, training(tmp_path), job="other-1", look_only=True, before=locks).outputs[
            "cached"
        ]
        assert thawed(old).error.startswith(TAKEN_OVER)
    assert everything(home) == before
    assert sorted(path.name for path in home.iterdir()) == ["step-1", "step-2", "step-3"]


@pytest.mark.parametrize("node", ["0", "1"])
def test_a_node_that_was_cut_off_ends_with_all_that_it_started(tmp_path, node, monkeypatch):
    body = training(tmp_path).replace(
        "def run():", "def run():\n    process.run_program(['sh', '-c', 'echo at work; exec sleep 600'])"
    )
    with start(tmp_path, body, job="task-1", before=f"os.environ['PET_NODE_RANK'] = '{node}'") as old:
        old.wait_for_line("at work")
        [program] = psutil.Process(old.process.pid).children()
        monkeypatch.setenv(RESTART_VARIABLE, "1")
        with start(tmp_path, training(tmp_path, saving="wait()"), job="task-1") as new:
            assert old.finish().error.startswith(TAKEN_OVER)
            (tmp_path / "go").touch()
            assert new.finish().outputs["step"] == 3
    assert not program.is_running() or program.status() == psutil.STATUS_ZOMBIE


def test_only_a_later_job_of_the_same_task_takes_over(tmp_path):
    body = training(tmp_path, saving="step == 2 and wait()")
    with start(tmp_path, body, job="task-5") as holder:
        holder.wait_for_line("at work")
        assert run(tmp_path, body, job="task-4").error.startswith(TAKEN_OVER)
        for other in ("other-6", ""):
            assert run(tmp_path, body, job=other, before=BRIEFLY).error.startswith("Another job is training")
        (tmp_path / "go").touch()
        assert holder.finish().outputs["resumed_from"] == 0


@pytest.mark.parametrize("resuming", [False, True])
@pytest.mark.parametrize("condition", ["target.endswith('.json')", "target.endswith('replaced')"])
def test_an_output_stays_the_later_jobs(tmp_path, resuming, condition):
    body = BUILD.format(then="", resuming=resuming)
    run(tmp_path, body, job="earlier-1")
    with start(tmp_path, body, job="task-1", force=True, before=FREEZING.format(condition=condition)) as old:
        old.wait_for_line("frozen")
        path = run(tmp_path, body, job="task-2", force=True).outputs["path"]
        assert thawed(old).error.startswith(TAKEN_OVER)
    assert read_files(tmp_path / path) == {"by": b"task-2"}


def test_a_later_job_carries_a_transfer_on(tmp_path):
    run(tmp_path, BUILD.format(then="(draft / 'part').touch(); os._exit(1)", resuming=True), job="task-1")
    path = run(tmp_path, BUILD.format(then="", resuming=True), job="task-2").outputs["path"]
    assert read_files(tmp_path / path) == {"by": b"task-2", "part": b""}


@pytest.fixture
def script(tmp_path):
    write_files(tmp_path / "model", model_files())
    write_dataset(tmp_path / "data")
    settings = {"model": "model", "dataset": "data", "command": [sys.executable, "-c", SCRIPT.decode()]}

    def start_script(name, job, node=0, **more):
        env = {"NAME": name, GENERATION_VARIABLE: job, "PET_NODE_RANK": str(node)}
        return start_step("script-train", tmp_path, settings | more, env=env)

    return start_script


def test_a_script_finds_its_checkpoints_where_the_frozen_one_cannot_write(script, tmp_path):
    with script("released", "", stop_at_step=1) as released:
        assert released.finish().log.count("/saves\n") == 1
    with script("old", "task-1") as old:
        old.wait_for_line("frozen")
        [program] = psutil.Process(old.process.pid).children()
        old.process.send_signal(signal.SIGSTOP)
        with script("new", "task-2") as new:
            ended = new.finish()
        until_stopped(program).resume()
        wait_until(lambda: program.status() == psutil.STATUS_ZOMBIE, "the script's end")
        assert thawed(old).error.startswith(TAKEN_OVER)
    assert "found ['old', 'released']" in ended.log
    assert not ended.outputs["cached"]
    assert not list(tmp_path.rglob("late"))


def test_a_scripts_other_nodes_wait_for_its_checkpoints_and_skip_what_is_done(script):
    with script("first", "task-1", stop_at_step=1) as earlier:
        earlier.finish()
    with script("second", "task-2", node=1) as second:
        second.wait_for_line("Waiting for the first node")
        with script("old", "task-2") as first:
            first.wait_for_line("frozen")
            [program] = psutil.Process(first.process.pid).children()
            assert "found ['first'" in second.finish().log
            until_stopped(program).resume()
            assert first.finish().code == 0
    with script("third", "task-3", node=1) as late:
        ended = late.finish()
    assert (ended.code, "found" in ended.log) == (0, False)
