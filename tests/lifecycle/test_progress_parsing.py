"""Whole logs, from the kubelet's bytes to the curve. See training_logs/README.md for where each came from."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_trainer_provider._cluster.loglines import LineReader, text_of
from airflow_trainer_provider._lifecycle.curve import TrainingProgress
from airflow_trainer_provider._lifecycle.log_formats import FORMATS
from airflow_trainer_provider._lifecycle.progress_parsing import Reader

LOGS = Path(__file__).with_name("training_logs")
STAMP = b"2026-01-01T00:00:00.123456789Z "


def recorded(name):
    (file,) = LOGS.glob(f"recorded/{name}.log")
    return file.read_bytes()


def readings(log, **options):
    """As the waiter gets them: stamped, and in chunks that end anywhere."""
    log = log.encode() if isinstance(log, str) else log
    data = b"".join(STAMP + line for line in re.findall(rb"[^\n]*\n|[^\n]+", log))
    lines, reader = LineReader(drawings=True), Reader(**options)
    pieces = [piece for start in range(0, len(data), 97) for piece in lines.feed(data[start : start + 97])]
    return [reading for piece in pieces + lines.finish() if (reading := reader.read(text_of(piece)))]


def progress(log):
    training = TrainingProgress()
    for reading in readings(log):
        training.add(reading, "rank 0", 0)
    return training


def places(training, name="loss"):
    return [point.at for point in training.curves[name].points] if name in training.curves else []


def steps(log, **options):
    return [each.at for each in readings(log, **options) if each.advanced and each.unit == "step"]


def bar(name, at, total, postfix="", rate="1.00it/s"):
    return f"\r{name}{100 * at // total:3}%|##  | {at}/{total} [00:01<00:10, {rate}{postfix}]"


def through_containerd(log, limit):
    """It passes on each stream by itself, and a line only once that has ended or has reached `limit` bytes."""
    passed = held = b""
    for piece in re.split(rb"(\{'.*\}\n)", log):
        if piece.startswith(b"{'"):  # Standard output.
            passed += piece
            continue
        held += piece
        while end := held.find(b"\n", 0, limit) + 1 or (len(held) >= limit and limit):
            passed, held = passed + held[:end], held[end:]
    return passed + held


@pytest.mark.parametrize(
    ("name", "source", "losses", "validated", "total"),
    [
        ("transformers-5.6.0", "Hugging Face", range(10, 117, 10), [50, 100, 117], 117),
        ("transformers-4.*", "Hugging Face", range(2, 21, 2), [10, 20], 20),
        ("trl-*", "Hugging Face", range(2, 13, 2), [6, 12], 12),
        ("lightning-*", "Lightning", range(1, 21), [10, 20], 20),
        ("torchtune-*", "torchtune", range(1, 13), [], 12),
        ("megatron-*", "Megatron", range(2, 9, 2), [], 8),
        ("deepspeed-*", "DeepSpeed", range(2, 13, 2), [], None),
    ],
)
def test_real_output_draws_its_curve_in_steps(name, source, losses, validated, total):
    training = progress(recorded(name))
    assert (training.source, training.unit, training.not_finite) == (source, "step", 0)
    assert (places(training), places(training, "validation_loss")) == (list(losses), validated)
    assert (training.total, training.fraction) == (total, total and 1)
    assert all(point.readings == 1 for curve in training.curves.values() for point in curve.points)


@pytest.mark.parametrize("file", sorted(LOGS.glob("model-written/*.log")), ids=lambda file: file.stem)
def test_every_framework_draws_a_curve(file):
    training = progress(file.read_bytes())
    assert places(training) == list(range(1, 21))
    assert training.metrics["loss"] < 1.01
    assert training.fraction == (1 if file.stem.startswith(("hf", "swift")) else None)


def test_lightning_gives_each_step_its_own_loss_and_not_the_one_still_on_the_bar():
    shown = dict(
        re.findall(r"Epoch 0: .*?\| (\d+)/10 [^\r]*train_loss=([\d.]+)", recorded("light*").decode())
    )
    points = progress(recorded("light*")).curves["loss"].points
    assert [point.mean for point in points[:10]] == [float(shown[str(step)]) for step in range(1, 11)]


@pytest.mark.parametrize("limit", [300, 1000, 16384])
@pytest.mark.parametrize(
    ("name", "losses"), [("transformers-5.6.0", 11), ("transformers-4.*", 10), ("trl-*", 6)]
)
def test_a_bar_that_containerd_holds_back_gives_no_loss_a_wrong_step(name, losses, limit):
    log = through_containerd(recorded(name), limit)
    logged = [each for each in readings(log) if "loss" in each.metrics]
    assert [(each.unit, each.advanced) for each in logged] == [("epoch", True)] * losses
    assert steps(log) == sorted(set(steps(log)))
    training = progress(log)
    assert (sum(point.readings for point in training.curves["loss"].points), training.fraction) == (losses, 1)


def test_max_steps_ends_within_an_epoch():
    header = recorded("transformers-4.*").partition(b"trainable")[0]
    assert progress(header + b"\n{'loss': '1.5', 'epoch': '0.005'}\n").fraction == 0.5


def test_a_bar_advances_without_a_newline():
    log = "".join(bar("Epoch 0: ", step, 100) for step in range(6))
    lines, reader = LineReader(drawings=True), Reader()
    seen = [reader.read(text_of(each)) for each in lines.feed(STAMP + log.encode())]
    assert [each.at for each in seen if each and each.advanced] == [1, 2, 3, 4]


def test_the_trainers_bar_is_believed_at_once_by_one_who_joins_midway():
    evaluation, training = bar("", 7, 8) + bar("", 8, 8), bar("", 51, 900) + bar("", 52, 900)
    assert steps(training, midway=True) == [51, 52]
    assert steps(f"{evaluation}\n{training}", midway=True)[-2:] == [51, 52]


def test_an_evaluation_as_long_as_the_training_is_not_taken_for_it():
    log = (
        bar("", 5, 9) + "\r  \r{'loss': 1.0, 'epoch': 0.5}\n" + bar("", 0, 9) + bar("", 2, 9) + bar("", 6, 9)
    )
    assert [each.activity or each.at for each in readings(log)] == [5, "evaluating", "evaluating", 6]


def test_steps_faster_than_the_bar_each_have_a_point():
    log = "".join(bar("", step - 1, 5) + f"\r  \r{{'loss': 1.0, 'epoch': {step}}}\n" for step in range(1, 6))
    assert places(progress(log)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("", "1.00it/s"),
        ("", "3.20MB/s"),
        ("model.safetensors: ", "320B/s"),
        ("Fetching 9 files: ", "1.00it/s"),
        ("Loading checkpoint shards: ", "2.00s/it"),
        ("Tokenizing train dataset: ", "25.1 examples/s"),
        ("Train: ", "25.1 examples/s"),
        ("Training data loader: ", "1.00it/s"),
    ],
)
def test_other_bars_are_not_training(name, rate):
    assert readings("".join(bar(name, at, 9, rate=rate) for at in range(10))) == []


@pytest.mark.parametrize("prefix", ["", "[default0]:", "\x1b[36m(TaskRunner pid=8)\x1b[0m ", "0: "])
def test_a_launchers_prefix_hides_no_bar(prefix):
    assert steps(bar(f"{prefix}Training Progress: ", 3, 9, rate="80.5s/it")) == [3]


@pytest.mark.parametrize(("names", "total"), [(["Epoch 1/2: ", "Epoch 2/2: "], 6), (["Train: "] * 2, None)])
def test_a_scripts_own_bar_is_summed_over_its_epochs(names, total):
    log = "".join(bar(name, at, 3, f", loss={at}") for name in names for at in range(4))
    assert (places(progress(log)), progress(log).total) == ([1, 2, 3, 4, 5, 6], total)


def test_a_bar_that_is_only_drawn_again_is_no_progress():
    assert steps(bar("Epoch 3: ", 5, 10, ", train_loss=1.5") * 9) == [35]


def test_nemo_is_not_finished_after_its_first_epoch():
    lines = (LOGS / "model-written/nemo-with-validation.log").read_text().splitlines(keepends=True)
    assert [progress("".join(lines[:count])).fraction for count in (5, 10, 11)] == [0.5, None, None]


def test_totals_come_from_other_lines():
    titan = "Trainer is initialized with sequence length 2048, total steps 40 (warmup 2)\n"
    assert progress(titan + (LOGS / "model-written/torchtitan.log").read_text()).fraction == 0.5
    verl = (
        bar("Training Progress: ", 1, 4)
        + "\nstep:1 - actor/pg_loss:np.float64(-0.25) - critic/score/mean:0.5"
    )
    training = progress(verl + "\n" + bar("Training Progress: ", 2, 4))
    assert (training.fraction, training.metrics) == (0.5, {"loss": -0.25, "critic/score/mean": 0.5})


def test_swift_gives_its_steps_in_every_line_and_in_its_summary():
    line = "{{'{}': 1.5, 'epoch': 0.5, 'global_step/max_steps': '{}/12', 'memory(GiB)': 4.2}}\n".format
    training = progress(bar("Train: ", 5, 12) + "\n" + line("loss", 5) + line("train_runtime", 12))
    assert (training.source, places(training), training.fraction) == ("ms-swift", [5], 1)


def megatron(step, loss="", norm="1.0", skipped=0, nan=0):
    return (
        f" iteration {step:8}/     100 | learning rate: 1.0E-05 |{loss and f' lm loss: {loss} |'} loss scale: 1.0 |"
        f" grad norm: {norm} | number of skipped iterations: {skipped:3} | number of nan iterations: {nan:3} |\n"
    )


@pytest.mark.parametrize(
    ("line", "shown", "counted"),
    [
        (megatron(2, norm="nan"), None, 1),
        (megatron(2, skipped=1, nan=1), None, 1),
        (megatron(2, "1.5E+00", skipped=1, nan=1), 1.5, 1),
        (megatron(2, norm="inf", skipped=1), "nothing", 0),
        (megatron(2, "0.000000E+00", skipped=1), "nothing", 0),
    ],
)
def test_megatron_tells_nan_from_an_overflow_and_shows_no_old_loss_for_either(line, shown, counted):
    training = progress(megatron(1, "2.5E+00") + line)
    assert (training.at, training.metrics.get("loss", "nothing"), training.not_finite) == (2, shown, counted)
    assert readings(line)[0].not_finite == (shown is None)


def test_a_step_that_two_sources_report_is_one_advance():
    ours = '{"airflow_trainer": 1, "step": 2}\n'
    assert steps(ours + megatron(2, "2.5E+00") + megatron(4, "2.5E+00")) == [2, 4]


def test_the_nan_that_transformers_prints_as_zero_is_counted_marked_and_stored():
    training = progress(recorded("*-nan"))
    training = TrainingProgress.from_dict(json.loads(json.dumps(training.to_dict(), allow_nan=False)))
    assert (places(training), training.not_finite, training.not_finite_at) == ([2, 4, 6], 3, [[8, 12]])


@pytest.mark.parametrize(
    ("line", "is_nan"),
    [
        ('{"airflow_trainer": 1, "step": 3, "loss": NaN}', True),
        ('{"airflow_trainer": 1, "step": 3, "loss": "inf"}', True),
        ("step:  3  loss:      nan  grad_norm:     nan  memory: 1.00GiB(1.00%)", True),
        ("Step 3 | loss:nan lr:2e-05 ", True),
        ("steps: 3 loss: nan iter time (s): 0.9 samples/sec: 35.1", True),
        ("step:3 - train/loss:nan - train/lr:0.1", True),
        ("Training epoch 0, iteration 2/9 | global_step: 2 | reduced_train_loss: nan", True),
        (bar("Epoch 0: ", 3, 9, ", train_loss=nan.0"), True),
        (bar("1|3|Loss: nan: ", 3, 9), True),
        ("{'loss': 2.5, 'grad_norm': nan, 'epoch': 0.1}", False),
        ("{'loss': 0.0, 'grad_norm': nan, 'reward': 0.5, 'epoch': 0.1}", False),
        ("{'eval_loss': nan, 'epoch': 0.1}", False),
        ("[Rank 0] step=3, skipped=3, lr=[1e-05], mom=[0.0]", False),
    ],
)
def test_only_a_training_loss_is_nan(line, is_nan):
    assert progress(f"{line}\n{line}\n").not_finite == is_nan  # The second is another process's.


@pytest.mark.parametrize(
    ("line", "activity"),
    [
        ('{"airflow_trainer": 1, "activity": "saving"}', "saving"),
        ('{"airflow_trainer": 1, "activity": ["saving"]}', None),
        ("saving checkpoint at iteration      10 to /mnt in torch_dist format", "saving"),
        ("[titan] 2026-03-02 04:11:01,101 - root - INFO - Saving the checkpoint.", "saving"),
        ("Saving checkpoint. This may take some time. Retrieving full model state dict...", "saving"),
        ("[Rank 0] [Torch] Checkpoint global_step6 is about to be saved!", "saving"),
        ("Evaluating iter 3/10", "evaluating"),
        ("Validation: iteration 1/10", "evaluating"),
        (bar("Validation DataLoader 0: ", 1, 3), "evaluating"),
        ("Saving checkpoint took 3.20 secs", None),
        ("  successfully saved checkpoint from iteration      10 to /mnt", None),
    ],
)
def test_a_save_or_an_evaluation_is_recognised_and_is_no_progress(line, activity):
    assert [(each.activity, each.advanced) for each in readings(line)] == [(activity, False)] * bool(activity)
    assert progress(line) == TrainingProgress()


@pytest.mark.parametrize("name", ["transformers-5.6.0", "transformers-4.*"])
def test_the_trainer_is_seen_to_evaluate_and_to_save(name):
    assert {each.activity for each in readings(recorded(name))} == {None, "evaluating", "saving"}


LINES = sorted(
    {line for file in LOGS.glob("*/*.log") for line in file.read_text().splitlines()[-30:] if line.strip()}
)
ODD = st.sampled_from(["", "0", "nan", "-1", "9" * 5000, "1e999", "\u0663", "|", "'", "]", *dict(FORMATS)])


@given(st.lists(st.tuples(st.sampled_from(LINES), st.integers(0, 200), st.integers(0, 4), ODD), max_size=12))
def test_damaged_lines_raise_nothing_and_leave_what_can_be_stored(damage):
    training = progress("\n".join(line[:at] + odd + line[at + cut :] for line, at, cut, odd in damage))
    json.dumps(training.to_dict(), allow_nan=False)
    assert 0 <= (training.fraction or 0) <= 1
