"""What has been damaged on the PVC is not reused, trained on, exported from or published."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest

from airflow_trainer_provider._steps.checkpoints import Checkpoints
from airflow_trainer_provider._steps.deliver.publish import Publish
from airflow_trainer_provider._steps.errors import BadInput
from airflow_trainer_provider._steps.files import RECORD
from airflow_trainer_provider._steps.workspace import Workspace
from tests.support.steps import in_process, read_files, run_step, write_files
from tests.support.storage import MEGABYTE, counting_reads, export, produce, rot, run, tokens, training, zero

publish = in_process(Publish)

SMALL, LARGE = b"x" * 64, b"x" * (33 * MEGABYTE)
sizes = pytest.mark.parametrize("content", [SMALL, LARGE], ids=["small", "large"])
# As if every checkpoint were too large to be read while it is sealed.
HUGE = "from . import checkpoints as module; module._HASHED_AT_SEAL_BYTES = 0"


def test_a_dataset_with_zeroed_bytes_is_prepared_again(tmp_path):
    rows = (
        tmp_path / run_step("prepare-dataset", tmp_path, {"source": "sample"}).outputs["path"] / "train.jsonl"
    )
    whole = rows.read_bytes()
    zero(rows)
    with pytest.raises(BadInput, match="is not whole any more"):
        Workspace(tmp_path).fingerprint(rows)
    assert not run_step("prepare-dataset", tmp_path, {"source": "sample"}).outputs["cached"]
    assert rows.read_bytes() == whole


@sizes
def test_an_export_with_zeroed_bytes_is_not_reused(tmp_path, content):
    zero(produce(tmp_path, "models", {"weights": content}).folder / "weights")
    assert not produce(tmp_path, "models", {"weights": content}).cached


@sizes
def test_an_export_that_has_rotted_is_not_published_and_is_then_made_again(tmp_path, content):
    made = produce(tmp_path, "models", {"weights": content})
    rot(tmp_path, made.folder / "weights")
    with pytest.raises(BadInput, match="not a whole export"):
        publish(Workspace(tmp_path), model=made.path, destination="pvc://tuned")
    assert not (tmp_path / "tuned").exists()
    assert not produce(tmp_path, "models", {"weights": content}).cached


def test_a_checkpoint_that_has_rotted_is_not_exported_and_is_then_trained_again(tmp_path):
    body = training(tmp_path, size=len(LARGE), stop_at_step=1)
    checkpoint = run(tmp_path, body, before=HUGE).outputs["path"]
    rot(tmp_path, tmp_path / checkpoint / "weights")
    assert f"{checkpoint} is not whole any more" in run(tmp_path, export(checkpoint)).error
    assert run(tmp_path, body, look_only=True).outputs == {"cached": False}


@pytest.mark.parametrize("size", [len(SMALL), len(LARGE)])
def test_a_training_resumes_from_before_a_checkpoint_that_has_rotted(tmp_path, size):
    run(tmp_path, training(tmp_path, stop_at_step=1))
    second = run(tmp_path, training(tmp_path, size=size, stop_at_step=2)).outputs["path"]
    rot(tmp_path, tmp_path / second / "weights")
    assert run(tmp_path, training(tmp_path)).outputs["resumed_from"] == 1


def test_the_hidden_index_of_a_distributed_checkpoint_is_checked_too(tmp_path):
    body = training(tmp_path, saving="weights.with_name('.metadata').write_text('index' * 9)")
    zero(tmp_path / run(tmp_path, body).outputs["path"] / ".metadata")
    assert run(tmp_path, body, look_only=True).outputs == {"cached": False}


@pytest.mark.parametrize("rotten", ["tokens", "model"])
def test_nothing_that_has_rotted_is_trained_on(tmp_path, rotten):
    inputs = {"tokens": tokens(tmp_path, LARGE), "model": produce(tmp_path, "downloads", {"rows": LARGE})}
    rot(tmp_path, inputs[rotten].folder / "rows")
    ended = run(tmp_path, training(tmp_path, **{name: each.path for name, each in inputs.items()}))
    assert ended.error.startswith(f"{inputs[rotten].path} is not whole any more")
    assert ended.result["bad_input"]


@pytest.mark.parametrize("engine", ["llamafactory", "megatron", "mindspeed"])
def test_an_export_copies_nothing_from_a_base_model_that_has_rotted(tmp_path, engine):
    base = produce(tmp_path, "downloads", {"chat_template.jinja": SMALL})
    checkpoint = run(tmp_path, training(tmp_path, model=base.path)).outputs["path"]
    rot(tmp_path, base.folder / "chat_template.jinja")
    ended = run_step(f"{engine}-export", tmp_path, {"model": base.path, "checkpoint": checkpoint})
    assert ended.error.startswith(f"{base.path} is not whole any more")


def test_a_lookup_reads_no_more_of_a_larger_output(tmp_path):
    many = {f"part-{number}": LARGE[: 4 * MEGABYTE] for number in range(24)}
    produce(tmp_path, "models", {"weights": LARGE, **many})
    body = 'return workspace.produce("models", {}, None).outputs()'
    found = run(tmp_path, counting_reads(body), look_only=True).outputs
    assert found["cached"]
    assert found["read"] < 33 * MEGABYTE


def test_a_finished_training_and_its_export_are_found_without_reading_them(tmp_path):
    body = training(tmp_path, size=len(LARGE), stop_at_step=1)
    checkpoint = run(tmp_path, body, before=HUGE).outputs["path"]
    run(tmp_path, export(checkpoint))
    for lookup in (body, export(checkpoint)):
        found = run(tmp_path, counting_reads(lookup), look_only=True).outputs
        assert found["cached"]
        assert found["read"] < 4 * MEGABYTE


def test_sealing_a_terabyte_reads_less_than_a_megabyte(tmp_path):
    body = """
        from .checkpoints import Checkpoints
        checkpoints = Checkpoints(workspace.root / "training", "step-{}")
        with checkpoints.claimed(idling=False):
            checkpoints.draft(1).mkdir(parents=True)
            with open(checkpoints.draft(1) / "weights", "wb") as sparse:
                sparse.truncate(1 << 40)
            checkpoints.seal(1, {})
        return {"latest": checkpoints.latest(1)}
    """
    sealed = run(tmp_path, counting_reads(body)).outputs
    assert sealed["latest"] == 1
    assert sealed["read"] < MEGABYTE


@pytest.mark.parametrize(("change", "resumed_from"), [("copied", 2), ("written to", 1), ("lost its end", 1)])
def test_a_checkpoint_that_was_too_large_to_read_is_still_checked(tmp_path, change, resumed_from):
    root = tmp_path / "pvc"
    root.mkdir()
    run(root, training(root, size=MEGABYTE, saving="step == 3 and sys.exit(1)"), before=HUGE)
    if change != "written to":
        root = shutil.copytree(root, tmp_path / "restored", copy_function=shutil.copy)
    (weights,) = root.rglob("step-2/weights")
    if change != "copied":
        with weights.open("r+b") as stream:
            stream.seek(20_000 if change == "written to" else MEGABYTE - 16)
            stream.write(bytes(16))
    assert run(root, training(root)).outputs["resumed_from"] == resumed_from


def test_a_record_without_checksums_is_reused_and_published(tmp_path, capsys):
    made = produce(tmp_path, "models", {"weights": SMALL})
    record = {"format": 1, "kind": "models", "inputs": {}, "facts": {}, "files": {"weights": len(SMALL)}}
    (made.folder / RECORD).write_text(json.dumps(record))
    assert produce(tmp_path, "models", {}).cached
    publish(Workspace(tmp_path), model=made.path, destination="pvc://tuned")
    assert read_files(tmp_path / "tuned") == {"weights": SMALL}
    assert "recorded no checksums" in capsys.readouterr().out


def test_a_model_that_was_published_to_the_pvc_may_be_edited_and_trained_on(tmp_path):
    made = produce(tmp_path, "models", {"config.json": SMALL})
    publish(Workspace(tmp_path), model=made.path, destination="pvc://base")
    write_files(tmp_path / "base", {"config.json": b"{}"})
    assert run(tmp_path, training(tmp_path, model="base")).outputs["step"] == 3


@pytest.fixture
def flushed(monkeypatch):
    """The name that each file had when it was first flushed, by inode."""
    names, fsync = {}, os.fsync

    def note(descriptor):
        names.setdefault(os.fstat(descriptor).st_ino, Path(f"/proc/self/fd/{descriptor}").readlink())
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    return names


def test_files_are_on_the_disk_before_they_have_their_names(tmp_path, flushed):
    made = produce(tmp_path, "models", {"a/weights": random.randbytes(64)})
    publish(Workspace(tmp_path), model=made.path, destination="pvc://tuned")
    for folder in (made.folder, tmp_path / "tuned"):
        for name in ("a/weights", RECORD):
            assert re.search(r"\.(draft|partial)/", str(flushed[(folder / name).stat().st_ino]))


def test_a_checkpoint_is_on_the_disk_before_its_record(tmp_path, flushed):
    checkpoints = Checkpoints(tmp_path / "training", "step-{}")
    with checkpoints.claimed(idling=False):
        write_files(checkpoints.draft(1), {"weights": SMALL})
        checkpoints.seal(1, {})
    folder, order = checkpoints.path(1), list(flushed)
    assert order.index((folder / "weights").stat().st_ino) < order.index((folder / RECORD).stat().st_ino)
