import asyncio
import contextvars

from airflow_trainer_provider._airflow import batched_log
from airflow_trainer_provider._airflow.batched_log import BatchedLog

TRIGGER = contextvars.ContextVar("trigger")


class Log:
    """Like Airflow's, it tells from the context whose line it is given."""

    def __init__(self):
        self.lines, self.written = [], asyncio.Event()

    def info(self, message, *args):
        self.lines.append((TRIGGER.get(), message % args))
        self.written.set()

    warning = info


def log_of(trigger, log):
    TRIGGER.set(trigger)
    return BatchedLog(log)


async def test_lines_of_several_triggers_go_together_and_each_to_its_own_log(monkeypatch):
    monkeypatch.setattr(batched_log, "_HOLD_SECONDS", 0)
    log = Log()
    for trigger in "ab":
        log_of(trigger, log).info("%s", "100%")
    assert not log.lines
    await log.written.wait()
    assert log.lines == [("a", "100%"), ("b", "100%")]


async def test_a_warning_is_not_held_and_does_not_overtake():
    batched = log_of("a", log := Log())
    batched.info("first")
    batched.warning("second")
    assert [line for _, line in log.lines] == ["first", "second"]


async def test_a_flood_does_not_pile_up():
    batched = log_of("a", log := Log())
    for number in range(1050):
        batched.info("%d", number)
    assert len(log.lines) == 1000
    batched.flush()
    assert [line for _, line in log.lines] == list(map(str, range(1050)))
