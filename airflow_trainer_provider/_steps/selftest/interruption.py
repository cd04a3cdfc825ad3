"""Runs an engine's own train step, and sends it SIGTERM as a preemption would."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import BadInput, StepError
from ..files import read_json
from ..reporting import RESULT_VARIABLE, read_progress, say
from ..step import SETTINGS_VARIABLE, Checkpoint, Step
from ..torchrun import OTHER_NODE_STOPPED, is_first_node
from ..workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Interrupt(Step[Checkpoint], name="selftest-interrupt"):
    train_step: str
    train_settings: dict[str, Any]

    def run(self, workspace: Workspace) -> Checkpoint:
        return Checkpoint(_interrupt(self.train_step, self.train_settings))


def _interrupt(train_step: str, training: dict[str, Any]) -> dict[str, Any]:
    """The signal comes after a first checkpoint, as that starts processes that the last save needs."""
    losses: dict[int, float] = {}
    has_saved = False

    def is_time(line: str) -> bool:
        nonlocal has_saved
        has_saved = has_saved or "Saved the checkpoint" in line
        if "loss" in (progress := read_progress(line) or {}):
            is_new = progress["step"] not in losses
            losses[progress["step"]] = progress["loss"]
            return has_saved and is_new
        return OTHER_NODE_STOPPED in line

    code, result = _run(train_step, training, is_time)
    if code != 143:
        kind = BadInput if result.get("bad_input") else StepError
        raise kind(
            result.get("error", f"The training ended with code {code} before it could be interrupted.")
        )
    if not is_first_node():
        return {}
    if 1 not in losses:
        raise StepError("The cluster itself interrupted this check, which spoils it. Clear the task.")
    step = max(losses)
    _, found = _run(train_step, training | {"stop_at_step": step, "look_only": True})
    if not found.get("outputs", {}).get("cached"):
        raise StepError(
            f"The training did not save step {step} when it was told to stop.\n{result.get('error')}"
        )
    return {**found["outputs"], "cached": False, "first_loss": losses[1], "seed": training["seed"]}


def _run(
    step: str, settings: dict[str, Any], stop_at: Callable[[str], bool] = lambda _: False
) -> tuple[int, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        result, signalled = Path(folder, "result"), False
        env = {**os.environ, SETTINGS_VARIABLE: json.dumps(settings), RESULT_VARIABLE: str(result)}
        output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        with subprocess.Popen([sys.executable, sys.argv[0], step], env=env, **output) as child:
            try:
                for line in child.stdout or ():
                    say(line.rstrip())
                    if stop_at(line) and not signalled:
                        say("The self-test now sends SIGTERM, so the step's error about that is expected.")
                        child.terminate()
                        signalled = True
                child.wait()
            finally:
                child.terminate()
        return child.returncode, read_json(result) or {}
