"""What a waiter makes of logs that are late, lost or out of reach. tests/faults has the real things."""

import asyncio
import json
from collections import defaultdict
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from airflow_trainer_provider._cluster import logs
from airflow_trainer_provider._cluster.api import ForbiddenError, NotFoundError, UnavailableError
from airflow_trainer_provider._cluster.job_log import JobLog
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._lifecycle.assess import assess
from airflow_trainer_provider._lifecycle.snapshot import gather
from tests.lifecycle.objects import T0, jobset, pod, running, trainjob


class Cluster:
    """Serves logs as a kubelet does, by a clock that a test moves."""

    def __init__(self):
        self.time, self.skew = T0, 0
        self.logs, self.following = defaultdict(list), []
        self.fault, self.silent, self.unreachable = None, False, ()
        self.ended = False
        self.shown, self.wakes, self.opened = [], [], []

    def now(self):
        return self.time

    async def log(self, namespace, pod, container, *, follow=False, since=None, tail=None):
        if pod in self.unreachable:
            raise UnavailableError(pod)
        if isinstance(self.fault, Exception):
            raise self.fault
        if self.fault:
            yield self.fault
            return
        lines = self.logs[pod]
        sent = max(len(lines) - tail, 0) if tail else sum(line[:19] < (since or "")[:19] for line in lines)
        self.following.append(pod)
        try:
            while True:
                if lines[sent:] and not (follow and self.silent):
                    chunk, sent = "".join(lines[sent:]).encode(), len(lines)
                    yield chunk
                if not follow or self.ended:
                    return
                await asyncio.sleep(0)
        finally:
            self.following.remove(pod)

    async def say(self, *texts, after=0, pod="a0"):
        self.time += after
        stamp = datetime.fromtimestamp(self.time + self.skew, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")
        self.logs[pod] += [f"{stamp} {text}\n" for text in texts]
        await self.settle()

    async def train(self, steps, seconds=10, pod="a0"):
        for number in steps:
            await self.say(step(number), after=seconds, pod=pod)

    async def settle(self):
        for _ in range(5):
            await asyncio.sleep(0)

    async def open(self, pods=("a0",), ranks=(0,), after=None):
        stored = (after.cursors, json.loads(json.dumps(after.pace))) if after else ({}, {})
        status = SimpleNamespace(job_output=self.shown.append)
        log = JobLog(self, "ml", ranks, *stored, Mask(), status, None, lambda: self.wakes.append(self.time))
        self.opened.append(log)
        await self.run(log, pods)
        return log

    async def run(self, log, pods):
        objects = [pod(rank, running(), name=name) for rank, name in enumerate(pods)]
        self.snapshot = gather(trainjob(nodes=len(pods)), [jobset(), *objects])
        log.follow(self.snapshot, assess(self.snapshot))
        await self.settle()

    async def is_stalled(self, log, timeout=60):
        """Asks as the waiter does."""

        def overdue():
            at = log.pulse(self.time).stalls_at(timeout)
            return at is not None and at <= self.time

        if overdue():
            await log.confirm()
            await self.settle()
        return overdue()


def step(number, loss=1.0):
    return json.dumps({"airflow_trainer": 1, "step": number, "total": 1000, "loss": loss})


@pytest.fixture
async def cluster():
    yield (made := Cluster())
    for log in made.opened:
        await log.close()


@pytest.mark.parametrize("skew", [0, -7200, 7200])
async def test_output_is_not_progress_whatever_the_nodes_clock_says(cluster, skew):
    cluster.skew, log = skew, await cluster.open()
    await cluster.train(range(1, 6))
    await cluster.say("Still waiting, attempt 1", step(5), after=59)
    assert not await cluster.is_stalled(log)
    await cluster.say("Still waiting, attempt 2", step(5), after=1)
    assert await cluster.is_stalled(log)
    assert log.pulse(cluster.time).describe(cluster.time) == "It has made no progress for 60 s since step 5."
    assert len(cluster.shown) == 9


@pytest.mark.parametrize(
    ("line", "goes_on"),
    [
        ("Evaluating iter {}/100", True),
        ('{{"airflow_trainer": 1, "activity": "saving"}}', True),
        ("03:00:0{} saving checkpoint at iteration 5 to /models", False),
    ],
)
async def test_a_pause_may_last_for_as_long_as_it_advances(cluster, line, goes_on):
    log = await cluster.open()
    await cluster.train(range(1, 6))
    await cluster.say(line.format(1))
    cluster.time += 599
    assert not await cluster.is_stalled(log)
    for number in range(2, 10):
        await cluster.say(line.format(number), after=500)
    assert await cluster.is_stalled(log) is not goes_on


async def test_new_output_stands_in_for_progress_that_cannot_be_read(cluster):
    log = await cluster.open()
    for number in range(3):
        await cluster.say(f"Fetched file {number}", after=500)
        assert not await cluster.is_stalled(log)
    for minute in range(11):
        await cluster.say(f"03:{minute:02}:00 Waiting for a lock", after=60)
    assert await cluster.is_stalled(log)
    cluster.time += 10**6
    assert not await cluster.is_stalled(log, "auto")


@pytest.mark.parametrize(
    "fault", [UnavailableError("away"), ForbiddenError("no"), b"failed to open log file: no such file"]
)
async def test_a_log_that_cannot_be_read_is_no_stall(cluster, fault):
    log = await cluster.open()
    await cluster.train(range(1, 6))
    cluster.fault = fault
    for _ in range(3):
        cluster.time += 600
        assert not await cluster.is_stalled(log)


@pytest.mark.parametrize("speaker", ["a0", "a1"])
async def test_only_the_log_that_has_the_progress_must_be_readable(cluster, speaker):
    log = await cluster.open(["a0", "a1"], "all")
    await cluster.train(range(1, 6), pod=speaker)
    cluster.unreachable = ["a1"]
    cluster.time += 60
    assert await cluster.is_stalled(log) is (speaker == "a0")


@pytest.mark.parametrize("ended", [True, False])
async def test_a_removed_container_is_worth_a_word_only_if_its_log_was_not_read_to_the_end(cluster, ended):
    log = await cluster.open()
    cluster.ended = ended
    await cluster.say("bye")
    cluster.fault = b"unable to retrieve container logs for containerd://1"
    await log.drain()
    assert any("cannot serve its log" in line for line in cluster.shown) is not ended
    assert log.cut_short == (set() if ended else {"rank 0"})


@pytest.mark.parametrize(
    "fault", [None, UnavailableError("away"), ForbiddenError("no"), NotFoundError("gone")]
)
async def test_a_log_whose_end_cannot_be_read_is_cut_short(cluster, fault, monkeypatch):
    monkeypatch.setattr(logs, "_DRAIN_SECONDS", 0.2)
    log = await cluster.open()
    await cluster.train(range(1, 6))
    cluster.fault = fault
    await log.drain()
    assert log.cut_short == ({"rank 0"} if fault else set())


async def test_a_connection_that_died_in_silence_is_no_stall(cluster):
    log = await cluster.open()
    await cluster.train(range(1, 6))
    cluster.silent = True
    await cluster.train(range(6, 20))
    assert not await cluster.is_stalled(log)
    assert cluster.shown == [f"[rank 0] {step(number)}" for number in range(1, 20)]


@pytest.mark.parametrize("since_then", [[], ["a warning"]])
async def test_rotation_excuses_the_time_that_it_hid_and_no_more(cluster, since_then):
    log = await cluster.open()
    await cluster.train(range(1, 6))
    cluster.silent = True
    await cluster.train(range(6, 20))
    cluster.logs["a0"].clear()
    await cluster.say(*since_then)
    assert not await cluster.is_stalled(log)
    cluster.time += 60
    assert await cluster.is_stalled(log)


async def test_a_flood_is_no_stall_and_hides_no_nan(cluster):
    log = await cluster.open()
    await cluster.train(range(1, 6))
    cluster.silent = True
    await cluster.say(*["x"] * 300_000, step(6, "nan"), "x", after=600)
    await log.drain()
    assert log.pulse(cluster.time).quiet_since == cluster.time
    assert "step 6" in log.pulse(cluster.time).diverged


async def test_a_new_triggerer_learns_the_pace_from_the_lines_that_it_missed(cluster):
    first = await cluster.open()
    await cluster.train(range(1, 6))
    await first.close()
    await cluster.train(range(6, 9), seconds=1000)
    second = await cluster.open(after=first)
    assert second.pulse(cluster.time).stalls_at("auto") == cluster.time + 4000
    await second.close()
    cluster.time += 4000
    assert await cluster.is_stalled(await cluster.open(after=second), "auto")


async def test_new_pods_start_up_and_the_old_ones_last_words_do_not_count(cluster):
    log = await cluster.open()
    await cluster.train(range(1, 6))
    await cluster.run(log, ["b0"])
    await cluster.say(step(6))
    assert log.pulse(cluster.time).stalls_at(60) == cluster.time + 600
    await cluster.train([3], pod="b0")
    pulse = log.pulse(cluster.time)
    assert (pulse.step, pulse.furthest, pulse.stalls_at(60)) == (3, 5, cluster.time + 60)


@pytest.mark.parametrize("ranks", [[], [0], [1]])
async def test_the_last_rank_is_heard_without_being_shown(cluster, ranks):
    log = await cluster.open(["a0", "a1", "a2", "a3"], ranks)
    await cluster.train(range(1, 6), pod="a3")
    assert (log.pulse(cluster.time).step, cluster.shown) == (5, [])
    assert sorted(cluster.following) == sorted({"a0", "a3", *(f"a{rank}" for rank in ranks)})


async def test_the_last_rank_is_left_once_rank_0_gives_the_loss(cluster):
    log = await cluster.open(["a0", "a1"])
    await cluster.train([1])
    await cluster.run(log, ["a0", "a1"])
    assert cluster.following == ["a0"]


async def test_every_rank_is_shown_while_it_is_stopped_but_not_its_past_or_its_successor(cluster):
    log = await cluster.open(["a0", "a1", "a2"])
    for _ in range(100):
        await cluster.say("past", after=1, pod="a1")
    log.hear_all(cluster.snapshot)
    await cluster.settle()
    for name in ("a0", "a1", "a2"):
        await cluster.say("stack", after=1, pod=name)
    await log.drain()
    await cluster.run(log, ["b0", "b1", "b2"])
    await cluster.say("afresh", pod="b1")
    assert sorted(line for line in cluster.shown if "past" not in line) == [
        f"[rank {n}] stack" for n in range(3)
    ]
    assert len(cluster.shown) < 50


async def test_the_waiter_is_woken_only_when_it_has_something_to_decide(cluster):
    log = await cluster.open()
    await cluster.train(range(1, 6))
    assert cluster.wakes[0] == T0 + 10
    cluster.wakes.clear()
    await cluster.train(range(6, 50))
    await cluster.say('{"airflow_trainer": 1, "step": 49, "activity": "saving"}', step(50))
    assert cluster.wakes == []
    cluster.time += 60
    assert await cluster.is_stalled(log)
    await cluster.train(range(51, 55))
    await cluster.say(step(55, "nan"), step(56, "nan"))
    assert cluster.wakes == [cluster.time - 30, cluster.time]
