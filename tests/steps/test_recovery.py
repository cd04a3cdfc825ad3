"""Real trainings that save by the clock, meet a frozen rank, and are taken over from."""

import re
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from airflow_trainer_provider._steps.checksums import Checksums
from airflow_trainer_provider._steps.generations import GENERATION_VARIABLE
from airflow_trainer_provider._steps.records import verified_record
from airflow_trainer_provider._steps.stacks import PREFIX
from tests.support.conditions import wait_until
from tests.support.steps import run_step, start_step
from tests.support.training import losses

pytestmark = [pytest.mark.training, pytest.mark.soak]

STEPS = 30


@pytest.mark.parametrize("engine", ["llamafactory", "megatron"])
def test_the_losses_are_those_of_an_unbroken_run(request, engine, tmp_path):
    ready, python = request.getfixturevalue(engine), request.getfixturevalue(f"{engine}_python")
    settings = ready.settings if engine == "llamafactory" else ready.inputs | ready.options
    settings = settings | {"max_steps": STEPS, "processes": 2, "micro_batch_size": 2}
    shutil.copytree(ready.root, tmp_path, dirs_exist_ok=True)
    unbroken = ready.run(f"{engine}-train", **settings, checkpoint_every="auto")

    def job(number):
        env = {GENERATION_VARIABLE: f"task-{number}", "GLOO_SOCKET_IFNAME": "lo"}
        return {"settings": settings | {"checkpoint_every": "0.05s"}, "python": python, "env": env}

    with start_step(f"{engine}-train", tmp_path, **job(1)) as old:
        for _ in range(2):
            old.wait_for_line("Saved the checkpoint")
        ranks = {each.environ().get("RANK"): each for each in psutil.Process(old.process.pid).children()}
        ranks["1"].suspend()
        old.process.send_signal(signal.SIGSTOP)
        try:
            new = run_step(f"{engine}-train", tmp_path, **job(2))
        finally:
            ranks["1"].resume()
            wait_until(lambda: ranks["0"].status() == psutil.STATUS_ZOMBIE, "the fence to end rank 0")
            old.process.send_signal(signal.SIGCONT)
        assert old.finish().error.startswith("Another job took"), old.log

    resumed_from = new.outputs["resumed_from"]
    assert 0 < resumed_from < STEPS
    early = {step: loss for step, loss in losses(old.log).items() if step <= resumed_from}
    assert early | losses(new.log) == pytest.approx(losses(unbroken.log), abs=1e-5)
    assert len(re.findall("Saved the checkpoint", unbroken.log)) == 1
    for step in re.findall(r"Saved the checkpoint of step (\d+)", new.log):
        assert re.search(rf'"step": {step},.*\n(?:(?!.*"step").*\n)*?.*"saving"', new.log)
    assert ('"evaluating"' in new.log) == (engine == "llamafactory")
    assert ready.run(f"{engine}-train", **settings, look_only=True).outputs["cached"]


def test_a_stalled_training_shows_its_stacks_and_a_kill_leaves_only_whole_checkpoints(
    llamafactory, llamafactory_python, tmp_path
):
    shutil.copytree(
        llamafactory.root, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("checkpoints")
    )
    settings = llamafactory.settings | {"max_steps": 100_000, "processes": 2, "checkpoint_every": 1}
    with start_step("llamafactory-train", tmp_path, settings, python=llamafactory_python) as pod:
        pod.wait_for_line('"step": 3,')
        ranks = {each.environ().get("RANK"): each for each in psutil.Process(pod.process.pid).children()}
        ranks["1"].suspend()
        try:
            due = Path(ranks["0"].environ()["AIRFLOW_TRAINER_STACKS"], "due")
            wait_until(lambda: due.stat().st_mtime < time.time(), "the next step to be late")
            pod.process.terminate()
            pod.wait_for_line("Rank 1 did not answer: its process is stopped.")
        finally:
            for process in (pod.process, *ranks.values()):
                process.kill()
        log = pod.finish().log
    assert re.search(rf"{re.escape(PREFIX)}  .* \(transformers/trainer.py:\d+\)", log)
    saved = list(tmp_path.glob("*/v1/checkpoints/[!.]*/*"))
    assert saved
    assert all(verified_record(each, Checksums(tmp_path / "sums"), thoroughly=True) for each in saved)
