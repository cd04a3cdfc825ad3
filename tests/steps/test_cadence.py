"""When a training saves, and what it says meanwhile."""

import json
import threading

import pytest

from airflow_trainer_provider._steps import activity
from airflow_trainer_provider._steps.engines.cadence import Cadence, best_interval, check_cadence
from airflow_trainer_provider._steps.errors import BadInput


def saves(every, *, steps, step_seconds, save_seconds, devices=8):
    now, saved = 1000.0, []
    cadence = Cadence(every, devices, clock=lambda: now)
    for step in range(1, steps + 1):
        now += step_seconds
        if cadence.is_due(step):
            cadence.saving()
            saved.append(step)
            now += save_seconds
    return saved


@pytest.mark.parametrize("every", [4, "4", " 4 ", "4.0"])
def test_a_number_counts_steps(every):
    assert saves(every, steps=13, step_seconds=1e6, save_seconds=1) == [4, 8, 12]


@pytest.mark.parametrize("every", ["90m", "1h30m", "1h 30m", "1.5h", "5400s"])
def test_a_duration_counts_training_however_slow_a_save_is(every):
    assert saves(every, steps=300, step_seconds=60, save_seconds=9000) == [91, 181, 271]


@pytest.mark.parametrize(("save_seconds", "steps_apart"), [(0, 6), (2, 76), (200, 759)])
def test_auto_measures_an_early_save_and_spaces_the_others_by_its_cost(save_seconds, steps_apart):
    first, second, third, *_ = saves("auto", steps=2000, step_seconds=10, save_seconds=save_seconds)
    assert (first, second - first, third - second) == (31, steps_apart, steps_apart)


@pytest.mark.parametrize(("devices", "hours_between_interruptions"), [(1, 40), (1024, 40), (4096, 10)])
def test_no_other_interval_loses_less(devices, hours_between_interruptions):
    def lost(interval):
        return 30 / interval + interval / 2 / (3600 * hours_between_interruptions)

    assert best_interval(30, devices) == pytest.approx(min(range(1, 10_000), key=lost), abs=1)


@pytest.mark.parametrize(
    "every", [0, -1, 2**31, "0", "0m", "", "1.5", "30x", "m", "-5m", "Auto", "nan", "1h30"]
)
def test_anything_else_is_refused(every):
    with pytest.raises(BadInput, match="is no interval"):
        check_cadence(every)


def test_an_activity_is_repeated_only_when_it_has_advanced(monkeypatch, capsys):
    monkeypatch.setattr(activity, "_REPEAT_SECONDS", 0.001)
    sizes, hung = [0, 5, 5, 5, 9], threading.Event()

    def written():
        return sizes.pop(0) if sizes else hung.set() or 9

    with activity.announcing("saving", written):
        hung.wait()
    said = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert said == 3 * [{"airflow_trainer": 1, "activity": "saving"}]


def test_only_the_first_rank_announces(monkeypatch, capsys):
    monkeypatch.setattr(activity, "_REPEAT_SECONDS", 0)
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert list(activity.announcing_each("evaluating", "abc")) == ["a", "b", "c"]
    assert capsys.readouterr().out.count("evaluating") == 3
