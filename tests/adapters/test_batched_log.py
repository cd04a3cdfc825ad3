import asyncio

import pytest

from airflow_trainer_provider._airflow import batched_log
from airflow_trainer_provider._airflow.batched_log import BatchedLog
from airflow_trainer_provider._cluster.status_log import StatusLog


class Log:
    def __init__(self):
        self.records, self.written = [], asyncio.Event()

    def info(self, message, *args):
        self.records.append(message % args)
        self.written.set()

    warning = info


@pytest.fixture(autouse=True)
def _no_other_jobs(monkeypatch):
    monkeypatch.setattr(batched_log, "_printing", set())


async def test_a_few_jobs_lines_are_held_and_then_arrive_one_by_one():
    status = StatusLog(BatchedLog(log := Log()))
    status.job_output("99%")
    status.job_output("100%")
    assert not log.records
    await log.written.wait()
    assert log.records == ["99%", "100%"]


async def test_among_many_jobs_each_ones_lines_share_a_record():
    logs = [Log() for _ in range(300)]
    batched = list(map(BatchedLog, logs))
    for step in range(3):
        for job, each in enumerate(batched):
            each.hold(f"{job} {step}")
    for each in batched[:200]:
        each.close()
    assert [log.records for log in logs[:200]] == [[f"{job} 0\n{job} 1\n{job} 2"] for job in range(200)]


@pytest.mark.parametrize("blocked", [False, True])
async def test_our_own_words_are_not_held_and_do_not_overtake(blocked):
    status = StatusLog(BatchedLog(log := Log()))
    status.job_output("first")
    status.waiting("second", blocked=blocked)
    assert log.records == ["first", "second"]


async def test_a_flood_does_not_pile_up():
    batched, lines = BatchedLog(log := Log()), [f"{number:99}" for number in range(1000)]
    for line in lines:
        batched.hold(line)
    assert len(log.records) > 900
    batched.close()
    assert log.records == lines
