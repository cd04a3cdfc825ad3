"""The whole trigger, on a clock that skips every pause."""

from benchmarks.crowds import MOST_LINES, draining_queue, replay


def test_a_job_at_the_back_of_a_long_queue_logs_few_lines():
    lines = replay(draining_queue())["lines"]
    assert len(lines) <= MOST_LINES
    assert [line.rpartition(". ")[2] for line in (lines[1], lines[-3])] == [
        "Position in the queue: 1000.",
        "Position in the queue: 1.",
    ]
    assert lines[-1].endswith("is running.")
