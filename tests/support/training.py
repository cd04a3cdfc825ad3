"""A tiny random Llama and four rows, for tests that run a real framework. Mark those tests `training`."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_trainer_provider._local.environments import bin_dir_for
from airflow_trainer_provider._steps.engines.megatron import MEGATRON_IMAGE
from tests.support.steps import run_step

MAX_LENGTH = 128
CONVERSATIONS = [
    [("user", "Hi"), ("assistant", "Ahoy")],
    [("system", "Be brief."), ("user", "Where?"), ("assistant", "On the rock")],
    [("user", "Wind?"), ("assistant", "North"), ("user", "Tide?"), ("assistant", "Low")],
    [("user", "Say something longer"), ("assistant", "The lamp is lit at dusk")],
]


def write_dataset(folder, conversations=CONVERSATIONS):
    """As `prepare-dataset` leaves it, with no validation rows."""
    folder.mkdir()
    rows = [[{"role": role, "content": text} for role, text in turns] for turns in conversations]
    (folder / "train.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    (folder / "validation.jsonl").touch()


@pytest.fixture(scope="session")
def megatron_python():
    return str(bin_dir_for(MEGATRON_IMAGE) / "python")


@pytest.fixture(scope="session")
def tiny_llama(megatron_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    subprocess.run([megatron_python, Path(__file__).with_name("make_tiny_llama.py"), folder], check=True)
    return folder


@pytest.fixture(scope="session")
def megatron(megatron_python, tiny_llama, tmp_path_factory):
    """A workspace with `model` and `data`, made ready to train, and the losses of one unbroken training."""
    root = tmp_path_factory.mktemp("workspace")
    shutil.copytree(tiny_llama, root / "model")
    write_dataset(root / "data")

    def run(step, **settings):
        return run_step(step, root, settings, python=megatron_python)

    converted = run("megatron-convert", model="model").outputs["path"]
    tokens = run(
        "megatron-preprocess", model="model", dataset="data", max_length=MAX_LENGTH, global_batch_size=4
    ).outputs["path"]
    inputs = {"model": "model", "converted": converted, "tokens": tokens}
    options = {
        "learning_rate": 1e-3,
        "max_steps": 8,
        "global_batch_size": 4,
        "max_length": MAX_LENGTH,
        "warmup_ratio": 0.25,
    }
    unbroken = run("megatron-train", **inputs, **options, micro_batch_size=2)
    assert unbroken.outputs["step"] == 8
    return SimpleNamespace(root=root, run=run, inputs=inputs, options=options, unbroken=unbroken)


def tensors(folder):
    """Each tensor's type, shape and bytes."""
    found = {}
    for file in folder.glob("*.safetensors"):
        content = file.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        for name, entry in json.loads(content[8:start]).items():
            if name != "__metadata__":
                first, last = entry["data_offsets"]
                found[name] = entry["dtype"], entry["shape"], content[start + first : start + last]
    return found


def losses(log):
    """Each step's loss, from the progress lines anywhere in a log."""
    reports = map(json.loads, re.findall(r'\{"airflow_trainer": 1.*?\}', log))
    return {report["step"]: report["loss"] for report in reports if "loss" in report}
