import pytest

from airflow_trainer_provider._lifecycle.tries import (
    MAX_COUNTED,
    MAX_KEPT,
    tries_in,
    usage_of,
    with_try,
    with_usage,
)


def view(attempt, **status):
    return {"attempt": attempt, "status": {"clock": "stopped", "since": 900, "run_seconds": 100, **status}}


def test_only_the_last_tries_are_kept_each_with_both_its_parts():
    whole = usage = None
    for attempt in (f"{number:03}" for number in range(MAX_COUNTED + 5)):
        whole = with_try(with_try(whole, attempt, failure="why"), attempt, view=view(attempt))
        usage = with_usage(usage, view(attempt))
    assert (len(whole["tries"]), len(usage["tries"])) == (MAX_KEPT, MAX_COUNTED)
    assert whole["tries"][-1] == {"attempt": attempt, "failure": "why", "view": view(attempt)}


def test_a_job_that_a_retry_adopts_is_counted_once_also_if_it_is_then_replaced():
    usage = None
    for attempt, first, last, used in (("a", "x", "x", 5), ("b", "y", "y", 10), ("c", "y", "z", 30)):
        usage = with_usage(usage, view(attempt, first_uid=first, uid=last, accelerator_seconds=used))
    assert [each["used"] for each in usage["tries"]] == [5, 30]


@pytest.mark.parametrize(("clock", "still_running"), [("run", 8), ("queue", 0), ("stopped", 0)])
def test_a_view_of_an_earlier_release_is_counted_by_its_clock(clock, still_running):
    usage = usage_of(view("a", accelerators=8, clock=clock))
    assert (usage["used"], usage["began"], usage["at"], usage["accelerators"]) == (
        800,
        800,
        900,
        still_running,
    )


@pytest.mark.parametrize(
    "stored", [None, "text", [], {"format": 2, "tries": [{}]}, {"format": 1, "tries": [3]}]
)
def test_what_cannot_be_read_holds_no_tries(stored):
    assert tries_in(stored) == []
