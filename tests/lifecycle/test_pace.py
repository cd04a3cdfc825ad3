"""How long a job may go without progress. Times are seconds since its pods began."""

import json
import random

import pytest

from airflow_trainer_provider._lifecycle.pace import HOUR, MINUTE, Pace, Stage
from airflow_trainer_provider._lifecycle.progress_parsing import Reading

OURS, THEIRS = "airflow_trainer", "Megatron"


class Job:
    """Tells a pace what it prints. It notes each time that a waiter would have stopped it first."""

    def __init__(self, source=THEIRS, total=None, timeout="auto"):
        self.source, self.total, self.timeout = source, total, timeout
        self.pace, self.now, self.moved_at, self.at, self.stopped = Pace(), 0.0, 0.0, 0, []
        self.pace.begin("first", 0.0)

    @property
    def pulse(self):
        return self.pace.pulse(watched=True)

    @property
    def patience(self):
        at = self.pulse.stalls_at(self.timeout)
        return at and at - self.now

    def wait(self, seconds):
        if self.patience is not None and self.patience <= seconds:
            self.stopped.append((self.at, self.pulse))
        self.now += seconds

    def step(self, seconds, by=1, loss=1.0):
        self.wait(seconds)
        self.at += by
        metrics = {} if loss == "unsaid" else {"loss": loss}
        reading = Reading(self.source, "step", self.at, self.total, metrics, advanced=True)
        self.pace.hear(reading, self.now, self.now - self.moved_at)
        self.moved_at = self.now

    def train(self, steps=5, seconds=10):
        for _ in range(steps):
            self.step(seconds)
        return self

    def announce(self, activity):
        self.pace.hear(Reading(self.source, "step", activity=activity), self.now)

    def restart(self, at):
        self.pace.begin(f"after {self.now}", self.now)
        self.at = at

    def change_triggerer(self):
        self.pace = Pace.from_dict(json.loads(json.dumps(self.pace.to_dict())))


def healthy_life(job, rng):
    """Steps of 0.1 s to 10 minutes that vary threefold, among saves, evaluations and preemptions."""
    pace, announces = 0.1 * 6000 ** rng.random(), job.source == OURS or rng.random() < 0.5
    held_back = rng.choice([1, 1, max(1, min(100, int(HOUR / pace)))])  # Steps that a buffer takes to fill.
    job.wait(rng.uniform(0, HOUR))
    for _ in range(60):
        job.step(held_back * pace * rng.uniform(0.5, 1.5))
        for _ in range(held_back - 1):
            job.step(0)
        luck = rng.random()
        if luck < 0.15 and announces:
            job.announce(rng.choice(["saving", "evaluating"]))
            job.wait(rng.uniform(0, 25 * MINUTE if held_back > 1 else 1.5 * HOUR))
        elif luck < 0.15:
            job.wait(rng.uniform(0, 14 * MINUTE))
        elif luck < 0.2:
            job.restart(rng.randint(0, job.at))
            job.wait(rng.uniform(0, 25 * MINUTE))
        yield


def test_a_healthy_job_is_never_stopped_and_a_new_triggerer_changes_nothing():
    for seed in range(30):
        source = (OURS, THEIRS)[seed % 2]
        job, twin = Job(source), Job(source)
        for _ in zip(*(healthy_life(each, random.Random(seed)) for each in (job, twin)), strict=True):
            twin.change_triggerer()
            assert twin.pulse == job.pulse
        assert job.stopped == [], seed


def test_a_hang_is_noticed_though_the_job_repeats_its_step():
    for seed in range(100):
        rng = random.Random(seed)
        job = Job(rng.choice([OURS, THEIRS]), timeout=rng.choice(["auto", 60, HOUR]))
        job.train(rng.randint(5, 30), seconds=rng.uniform(1, 60))
        if activity := rng.choice([None, "saving", "evaluating"]):
            job.announce(activity)
        hung_at = job.now
        while job.patience > 0:
            assert job.now - hung_at < 5 * HOUR, seed
            job.now += 5 * MINUTE
            job.pace.hear(Reading(job.source, "step", job.at, metrics={"loss": 1.0}), job.now)


@pytest.mark.parametrize(
    ("seconds", "allowed"), [(1, 30 * MINUTE), (5 * MINUTE, 30 * MINUTE), (20 * MINUTE, 80 * MINUTE)]
)
def test_auto_follows_the_pace(seconds, allowed):
    assert Job().train(seconds=seconds).patience == allowed


def test_a_job_that_announces_its_pauses_is_watched_more_closely_between_them():
    job = Job(OURS).train()
    job.announce("saving")
    assert job.patience == 2 * HOUR
    job.step(HOUR)
    assert job.patience == 10 * MINUTE
    job.announce("evaluating")
    assert job.patience == 4 * HOUR


def test_an_announcement_outlasts_the_step_that_another_rank_printed_just_before():
    job = Job().train()
    job.announce("saving")
    job.step(0)
    assert job.pulse.stage is Stage.SAVING
    job.step(HOUR)
    assert job.patience == 30 * MINUTE


def test_a_burst_of_steps_says_nothing_of_the_pace():
    job = Job().train(200, seconds=0.001)
    assert job.patience == 4 * HOUR


@pytest.mark.parametrize("by", [1, 10])
def test_there_is_time_to_export_even_if_the_last_step_is_not_logged(by):
    job = Job(total=95)
    while job.at + by <= 95:
        job.step(10, by)
    assert job.patience == 6 * HOUR


def test_a_silence_that_comes_back_at_the_same_step_gets_longer():
    job = Job().train(10)
    for allowed in (30 * MINUTE, 2 * HOUR, 8 * HOUR):
        assert job.patience == allowed
        job.restart(at=5)
        job.train(5)
    job.step(10)
    assert job.patience == 30 * MINUTE


def test_a_job_that_prints_no_progress_is_stopped_only_by_a_duration():
    assert Job().patience is None
    assert Job(timeout=60).patience == 600


def test_our_own_line_for_step_0_says_that_progress_will_follow_but_an_activity_does_not():
    job = Job(OURS)
    job.announce("evaluating")
    assert job.patience is None
    job.pace.hear(Reading(OURS, "step", 0), 0)
    assert job.patience == 4 * HOUR


@pytest.mark.parametrize(("timeout", "stretched"), [(60, 600), (HOUR, 2 * HOUR), (9 * HOUR, 9 * HOUR)])
def test_a_duration_is_exact_in_training_and_stretched_for_pauses(timeout, stretched):
    job = Job(timeout=timeout).train()
    assert job.patience == timeout
    job.announce("evaluating")
    assert job.patience == stretched
    job.restart(at=2)
    assert job.patience == stretched


def test_start_up_lasts_beyond_the_count_at_which_a_job_resumes():
    job = Job().train(10)
    job.restart(at=3)
    job.step(60, loss="unsaid")
    assert (job.pulse.stage, job.pulse.step, job.pulse.furthest) == (Stage.STARTING, 4, 10)
    job.step(60, loss="unsaid")
    assert (job.pulse.stage, job.pulse.furthest_at) == (Stage.TRAINING, 100)


def test_one_loss_that_is_not_finite_is_remembered():
    job = Job().train(6)
    job.step(1, loss=None)
    job.train().change_triggerer()
    assert job.pulse.diverged == "The loss became NaN or infinite at step 7."


@pytest.mark.parametrize("stored", [{"quiet_since": "noon"}, {"longest_gap": float("nan")}, {"activity": 3}])
def test_a_damaged_pace_stops_nothing(stored):
    assert Pace.from_dict({"readable": True} | stored).pulse(watched=True).stalls_at("auto") is None
