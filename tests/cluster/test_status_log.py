from dataclasses import replace
from types import SimpleNamespace

import pytest

from airflow_trainer_provider._cluster import status_log
from airflow_trainer_provider._cluster.status_log import StatusLog
from airflow_trainer_provider._lifecycle.state import JobState, Phase

QUEUED = JobState("TrainJob", "ml", "sft", Phase.QUEUED, message="It waits.")


@pytest.fixture
def seen(monkeypatch):
    def say(message, *args):
        seen.lines.append(message % args)

    seen = SimpleNamespace(now=0.0, lines=[], info=say, warning=say, monotonic=lambda: seen.now)
    monkeypatch.setattr(status_log, "time", seen)
    return seen


@pytest.mark.parametrize("leaving_seconds", [1, 30, 120])
def test_a_queue_of_1000_drains_in_a_few_true_lines(seen, leaving_seconds):
    log = StatusLog(seen)
    for position in range(1000, 0, -1):
        said = len(seen.lines)
        log.state(QUEUED, position)
        assert all(line.endswith(f"queue: {position}.") for line in seen.lines[said:])
        seen.now += leaving_seconds
    assert 9 <= len(seen.lines) <= 20
    assert seen.lines[-1].endswith("queue: 1.")


def test_falling_far_back_is_told_and_trading_places_is_not(seen):
    log = StatusLog(seen)
    for position in (1, 2, 1, 2, None, 1, 50):
        log.state(QUEUED, position)
    assert [line.split()[-1] for line in seen.lines] == ["1.", "50."]


def test_reminders_grow_rarer_but_never_stop(seen):
    log = StatusLog(seen)
    for seen.now in range(0, 800 * 60, 600):
        log.state(QUEUED)
    assert [int(line.split()[1]) for line in seen.lines[1:]] == [10, 30, 70, 150, 310, 550, 790]


def test_a_restart_in_place_is_no_eviction(seen):
    log = StatusLog(seen)
    for by_the_cluster, by_the_history in ((0, 0), (1, 0), (2, 1)):
        log.state(replace(QUEUED, evictions=by_the_cluster), None, by_the_history)
    assert [line[:11] for line in seen.lines[1:]] == ["Eviction 1."]
