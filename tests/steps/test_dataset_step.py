"""Preparing a dataset as a command, and as a pipeline's step."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from airflow_trainer_provider._cli.main import app
from airflow_trainer_provider._local.environments import bin_dir_for
from airflow_trainer_provider._steps.data import step as dataset_step
from airflow_trainer_provider._steps.data.prepare import prepare
from airflow_trainer_provider._steps.engines.megatron import MEGATRON_IMAGE
from airflow_trainer_provider._steps.errors import StepError
from airflow_trainer_provider._steps.workspace import Workspace
from tests.support.datasets import jsonl, numbered
from tests.support.steps import read_files, run_step, write_files


def command(*arguments):
    return CliRunner().invoke(app, ["dataset", "prepare", *map(str, arguments)])


def test_the_command_does_not_read_its_own_output_or_lose_it_to_a_failed_run(tmp_path):
    out = write_files(tmp_path, {"rows.jsonl": jsonl(numbered(20)).encode()}) / "out"
    assert "For training: 19. For validation: 1." in command(tmp_path, "--out", out).output
    written = read_files(out)
    assert list(written) == ["report.json", "train.jsonl", "validation.jsonl"]
    assert command(tmp_path, "--out", out).exit_code == 0
    assert read_files(out) == written

    write_files(tmp_path, {"rows.jsonl": jsonl([*numbered(8), {}, {}]).encode()})
    assert "2 of 10 rows are bad, starting at rows.jsonl, line 9" in str(
        command(tmp_path, "--out", out).exception
    )
    after = read_files(out)
    assert json.loads(after.pop("refused.json"))["bad_rows"] == 2
    assert after == written


def test_the_command_does_not_overwrite_its_input(tmp_path):
    files = {"train.jsonl": jsonl(numbered(2)).encode()}
    write_files(tmp_path, files)
    for source in (tmp_path, tmp_path / "train.jsonl"):
        assert "Choose another --out" in str(command(source, "--out", tmp_path).exception)
    assert read_files(tmp_path) == files


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("[true]", "takes a JSON object"),
        ("{think", "takes a JSON object"),
        ('{"think": 1}', "Give --model too"),
    ],
)
def test_a_templates_arguments_are_an_object_and_need_a_model(tmp_path, arguments, error):
    write_files(tmp_path, {"rows.jsonl": jsonl(numbered(2)).encode()})
    ended = command(tmp_path, "--out", tmp_path / "out", "--chat-template-kwargs", arguments)
    assert error in str(ended.exception)


def test_the_sample_is_clean_and_needs_no_package(tmp_path):
    outputs = run_step(
        "prepare-dataset", tmp_path, {"source": "sample"}, python=[sys.executable, "-I", "-S"]
    ).outputs
    assert [outputs[key] for key in ("rows", "train_rows", "validation_rows")] == [40, 38, 2]


def test_the_step_follows_a_changed_file_and_skips_an_unchanged_one(tmp_path):
    def step(rows):
        write_files(tmp_path, {"data/rows.jsonl": jsonl(rows).encode()})
        return run_step("prepare-dataset", tmp_path, {"source": "pvc://data"})

    assert [step(numbered(count)).outputs["cached"] for count in (3, 3, 4)] == [False, True, False]
    refused = step([*numbered(1), {}])
    assert refused.result["bad_input"]
    report = refused.error.splitlines()[-1].split()[4]
    assert json.loads((tmp_path / report).read_text())["problems"][0]["line"] == 2


@pytest.mark.parametrize(("folders", "examples"), [(0, 3), (3, 2), (7, 0)])
def test_the_outputs_tell_the_first_bad_rows_as_far_as_they_have_room(tmp_path, folders, examples):
    name = "/".join(["data", *["é" * 100] * folders, "rows.jsonl"])
    write_files(tmp_path, {name: jsonl([*numbered(40), *[{}] * 4]).encode()})
    outputs = run_step("prepare-dataset", tmp_path, {"source": "pvc://data"}).outputs
    places = [each.partition(":")[0].rpartition("/")[2] for each in outputs.get("bad_examples", [])]
    assert (outputs["bad_rows"], places) == (4, [f"rows.jsonl, line {41 + n}" for n in range(examples)])


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, monkeypatch):
    def prepare_while_appending(files, *arguments):
        files["rows.jsonl"].write_text(jsonl(numbered(4)))
        return prepare(files, *arguments)

    write_files(tmp_path, {"rows.jsonl": jsonl(numbered(3)).encode()})
    monkeypatch.setattr(dataset_step, "prepare", prepare_while_appending)
    with pytest.raises(StepError, match="changed while it was being read"):
        dataset_step.PrepareDataset(source="pvc://rows.jsonl").run(Workspace(tmp_path))
    assert not list(tmp_path.rglob("train.jsonl"))


@pytest.mark.training
def test_rows_over_the_sequence_length_are_reported_and_kept(tmp_path):
    python = bin_dir_for(MEGATRON_IMAGE) / "python"
    subprocess.run(
        [python, Path(__file__).parents[1] / "support/make_tiny_llama.py", tmp_path / "model"], check=True
    )
    # A token for each byte, and the template adds 21.
    rows = [{"prompt": "Q", "completion": "A" * size} for size in (10, 11)]
    write_files(tmp_path, {"rows.jsonl": jsonl(rows).encode()})
    settings = {"source": "pvc://rows.jsonl", "validation_split": 0, "model": "model", "max_length": 32}
    ended = run_step("prepare-dataset", tmp_path, settings, python=python)
    assert (ended.outputs["train_rows"], ended.outputs["long_rows"]) == (2, 1)
    assert "rows.jsonl, line 2: 33 tokens, over the sequence length 32" in ended.log
