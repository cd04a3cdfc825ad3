import pytest

from airflow_trainer_provider._steps.checkpoints import RUN_VARIABLE, Checkpoints
from airflow_trainer_provider._steps.checksums import Checksums


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path / "training", "step-{}")
    with checkpoints.claimed(idling=False):
        yield checkpoints


def save(checkpoints, *steps, whole=True):
    for step in steps:
        folder = (
            checkpoints.draft(step) if whole else checkpoints.path(step)
        )  # As an earlier release left it.
        folder.mkdir(parents=True)
        (folder / "weights").write_text("1234")
        if whole:
            checkpoints.seal(step, {})


def kept(checkpoints):
    return sorted(int(path.name.removeprefix("step-")) for path in checkpoints.folder.glob("step-*"))


def test_only_a_whole_checkpoint_is_resumed_from(checkpoints, tmp_path):
    save(checkpoints, 2, 10, 11)
    save(checkpoints, 12, whole=False)
    (checkpoints.path(11) / "weights").write_text("12")

    assert [checkpoints.latest(up_to) for up_to in (1, 9, 99)] == [0, 2, 10]
    checkpoints.remove_unsound(Checksums(tmp_path / "checksums"))
    assert kept(checkpoints) == [2, 10]


def test_pruning_spares_what_a_job_ended_with_and_what_lies_ahead(checkpoints):
    save(checkpoints, 1, 2)
    checkpoints.finish(2)
    save(checkpoints, 3, 4, 5, 9)
    checkpoints.prune(5, keep=2)
    assert kept(checkpoints) == [2, 4, 5, 9]


def test_force_starts_afresh_once_in_each_run(checkpoints, monkeypatch):
    seen = []
    for step, run in enumerate(["monday", "monday", "tuesday"], start=1):
        save(checkpoints, step)
        monkeypatch.setenv(RUN_VARIABLE, run)
        checkpoints.start_afresh()
        seen.append(kept(checkpoints))
    assert seen == [[], [2], []]
