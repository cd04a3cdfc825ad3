import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_trainer_provider._lifecycle.curve import MAX_POINTS, TrainingProgress
from airflow_trainer_provider._lifecycle.progress_parsing import Reader, read_status
from airflow_trainer_provider._lifecycle.snapshot import slim
from tests.lifecycle.objects import trainjob

MEGATRON = (
    " [2026-01-05 10:00:01] iteration       10/    1000 | consumed samples:           80 | elapsed time per "
    "iteration (ms): 123.4 | learning rate: 1.000000E-05 | global batch size:     8 | lm loss: 2.500000E+00 |"
)


def read_line(text):
    return Reader().read(text)


def ours(step, loss, total=100, **more):
    return json.dumps({"airflow_trainer": 1, "step": step, "total": total, "loss": loss, **more})


def after(*lines, training=None, speaker="rank 0", apart=0):
    training, reader = training or TrainingProgress(), Reader()
    for index, line in enumerate(lines):
        training.add(reader.read(line), speaker, index * apart)
    return training


def losses(training, name="loss"):
    return [(point.at, point.mean) for point in training.curves[name].points]


@pytest.mark.parametrize(
    ("line", "unit", "at", "total", "metric"),
    [
        (ours(3, 1.5), "step", 3, 100, ("loss", 1.5)),
        (f"[default0]:{ours(3, 1.5)} and more", "step", 3, 100, ("loss", 1.5)),
        ("{'loss': 1.25, 'learning_rate': 5e-05, 'epoch': 0.5}", "epoch", 0.5, None, ("learning_rate", 5e-5)),
        ("{'loss': '1.25', 'grad_norm': '3.1', 'epoch': '0.5'}", "epoch", 0.5, None, ("loss", 1.25)),
        (
            "{'eval_loss': 0.75, 'eval_runtime': 2.0, 'epoch': 1.0}",
            "epoch",
            1,
            None,
            ("validation_loss", 0.75),
        ),
        ("{'loss': nan, 'epoch': 1.0}", "epoch", 1, None, ("loss", None)),
        (MEGATRON, "step", 10, 1000, ("loss", 2.5)),
        (
            " validation loss at iteration 20 | lm loss value: 2.0E+00 |",
            "step",
            20,
            None,
            ("validation_loss", 2),
        ),
    ],
)
def test_progress_is_read_from_ordinary_log_lines(line, unit, at, total, metric):
    reading = read_line(line)
    assert (reading.unit, reading.at, reading.total) == (unit, at, total)
    assert metric in reading.metrics.items()


@pytest.mark.parametrize(
    "line",
    [
        "{'train_loss': 1.0, 'epoch': 3.0}",
        "loading checkpoint at iteration 10 from /mnt",
        '{"airflow_trainer": 2, "step": 1}',
        '{"airflow_trainer": 1, "step": -1}',
        '{"airflow_trainer": 1, "step": NaN}',
        '{"airflow_trainer": 1, "step": 1',
        '"airflow_trainer"',
        '{"airflow_trainer": ' + "[" * 5000,
    ],
    ids=lambda line: line[:40],
)
def test_other_lines_say_nothing(line):
    assert read_line(line) is None


@given(
    st.lists(
        st.dictionaries(
            st.sampled_from(["step", "total", "loss", "__classname__"]),
            st.floats() | st.integers() | st.text(),
        )
    )
)
def test_whatever_a_job_reports_can_be_stored(reports):
    lines = [json.dumps({"airflow_trainer": 1, **report}) for report in reports]
    stored = json.dumps(after(*filter(read_line, lines), apart=5).to_dict(), allow_nan=False)
    assert "__classname__" not in stored  # Airflow's serializer refuses that key.


def test_a_long_training_stays_small_evenly_drawn_and_keeps_its_spike():
    training = after(
        *(ours(step, 50 if step == 7777 else 1, 20_000, **{f"m{step}": 1}) for step in range(1, 20_001))
    )
    points = training.curves["loss"].points
    assert MAX_POINTS // 2 <= len(points) <= MAX_POINTS
    assert len({point.readings for point in points[:-1]}) == 1
    assert (sum(point.readings for point in points), points[-1].at) == (20_000, 20_000)
    assert [point.high for point in points if point.high > 1] == [50]
    assert len(json.dumps(training.to_dict())) < 12_000


def test_a_job_that_resumes_from_a_checkpoint_redraws_the_steps_that_it_repeats():
    before = after(ours(1, 4), ours(2, 3), ours(3, 2, eval_loss=2), ours(4, 1))
    training = after(
        ours(2, 3.5), training=TrainingProgress.from_dict(json.loads(json.dumps(before.to_dict())))
    )
    assert losses(training) == [(1, 4), (2, 3.5)]
    assert losses(training, "validation_loss") == []


def test_a_count_of_something_else_erases_nothing():
    training = after(ours(8, 4), ours(9, 3), '{"airflow_trainer": 1, "step": 1, "total": 2}')
    assert (losses(training), training.fraction) == ([(8, 4), (9, 3)], 0.09)


def test_one_source_on_one_rank_draws_the_curve():
    training = after("{'loss': 9.0, 'epoch': 0.1}", ours(1, 4), MEGATRON, ours(2, 3))
    after(ours(1, 7), training=training, speaker="rank 1")
    assert losses(training) == [(1, 4), (2, 3)]


def test_hugging_face_has_a_total_when_it_logs_its_epochs():
    assert after("[INFO|trainer.py:2521] >>   Num Epochs = 4", "{'loss': 1.0, 'epoch': 1.0}").fraction == 0.25


def test_the_time_remaining_comes_from_the_pace_and_not_from_lines_read_late():
    training = after(*(ours(step, 1) for step in range(1, 51)))
    assert training.remaining_seconds is None
    training.add(read_line(ours(60, 1)), "rank 0", 20)
    assert training.remaining_seconds == 80


def test_trainer_status_gives_what_the_log_does_not():
    status = {
        "progressPercentage": 40,
        "estimatedRemainingSeconds": 90,
        "metrics": [{"name": "loss", "value": "0.5"}],
    }
    reading = read_status(slim(trainjob(trainerStatus=status)))
    alone, beside = TrainingProgress(), after("{'loss': 1.0, 'epoch': 1.0}")
    for training in (alone, beside):
        training.add(reading, "", 0)
        assert (training.fraction, training.remaining_seconds) == (0.4, 90)
    assert (losses(alone), losses(beside)) == ([(40, 0.5)], [(1, 1)])
