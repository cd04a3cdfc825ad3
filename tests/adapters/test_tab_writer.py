"""The supervisor is a stand-in here, to count writes and to fail them. tests/plugin has the real one."""

import asyncio
import json
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import DeleteXCom, SetXCom, XComResult
from airflow.sdk.execution_time.context import set_current_context
from airflow.sdk.execution_time.xcom import XCom

from airflow_trainer_provider._airflow import tab
from airflow_trainer_provider._airflow.compat import AirflowSkipException, DownstreamTasksSkipped
from airflow_trainer_provider._airflow.tab import TabWriter
from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.wait_types import Outcome
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.progress_parsing import Reading
from airflow_trainer_provider._lifecycle.snapshot import gather
from airflow_trainer_provider._lifecycle.state import JobState, Phase
from airflow_trainer_provider.operators import TrainJobOperator
from tests.lifecycle.objects import exited, pod, running, trainjob

CLAIM = Claim("test", "dag", "run", "train", -1, try_number=1, max_tries=0, attempt="b")
TASK = {"dag_id": "dag", "run_id": "run", "task_id": "train", "map_index": -1}
QUEUED = JobState("TrainJob", "ml", "sft", Phase.QUEUED)
RUNNING = replace(QUEUED, phase=Phase.RUNNING)
SUCCESS = Outcome(JobRef("TrainJob", "ml", "sft"), "succeeded")


class Supervisor:
    def __init__(self):
        self.values, self.writes, self.threads, self.faults = {}, 0, set(), 0
        self.awake = threading.Event()
        self.awake.set()

    def send(self, message):
        self.awake.wait()
        self.threads.add(threading.current_thread())
        if self.faults:
            self.faults -= 1
            raise ConnectionError
        if isinstance(message, SetXCom):
            self.values[message.task_id, message.key] = json.loads(json.dumps(message.value, allow_nan=False))
            self.writes += 1
        if isinstance(message, DeleteXCom):
            del self.values[message.task_id, message.key]
        return XComResult(key=message.key, value=self.values.get((message.task_id, message.key)))

    @property
    def view(self):
        return self.values["train", "training"]

    @property
    def steps(self):
        return [point[0] for point in self.view["training"]["curves"]["loss"]]


@pytest.fixture
def supervisor(monkeypatch):
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", Supervisor(), raising=False)
    monkeypatch.setattr(tab, "_training", set())
    return task_runner.SUPERVISOR_COMMS


async def at_rest():
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


async def written(supervisor, count):
    while supervisor.writes < count:
        await asyncio.sleep(0.01)


def train(writer, *steps):
    writer.saw(RUNNING, JobHistory(), None, None)
    for step in steps:
        writer.heard(Reading("airflow_trainer", "step", step, metrics={"loss": 1}), "rank 0")


async def test_a_queue_that_moves_up_is_news_to_few_of_its_jobs(supervisor, monkeypatch):
    monkeypatch.setattr(tab, "_WRITE_SECONDS", 0)
    writers = [TabWriter(replace(CLAIM, task_id=f"t{index}")) for index in range(1000)]
    for ahead in (2, 2, 1):
        for position, writer in enumerate(writers, ahead):
            writer.saw(QUEUED, JobHistory(), None, position)
        await at_rest()
    assert supervisor.writes == 1000 + 16
    assert len(supervisor.threads) == 1
    assert threading.current_thread() not in supervisor.threads


async def test_news_waits_for_the_next_write_and_the_end_does_not(supervisor):
    writer = TabWriter(CLAIM)
    train(writer, 1)
    await written(supervisor, 1)
    for step in range(2, 12):
        train(writer, step)
        await asyncio.sleep(0.01)
    assert supervisor.writes == 1
    await writer.close(SUCCESS)
    assert (supervisor.writes, supervisor.steps[-1], supervisor.view["status"]["phase"]) == (
        2,
        11,
        "succeeded",
    )


async def test_another_waiter_carries_the_curve_on(supervisor):
    for steps in ((1, 2), (3, 4)):
        train(writer := TabWriter(CLAIM), *steps)
        await writer.close(None)
    assert supervisor.steps == [1, 2, 3, 4]


async def test_an_earlier_try_does_not_write_over_a_later_one(supervisor):
    for attempt, step in (("c", 1), ("b", 9)):
        train(writer := TabWriter(replace(CLAIM, attempt=attempt)), step)
        await writer.close(None)
    assert supervisor.steps == [1]


async def test_a_failed_write_is_tried_again_and_raises_nothing(supervisor, monkeypatch):
    monkeypatch.setattr(tab, "_WRITE_SECONDS", 0)
    supervisor.faults = 3
    train(writer := TabWriter(CLAIM), 1, 2)
    await at_rest()
    assert supervisor.steps == [1, 2]
    supervisor.faults = 1
    await writer.close(SUCCESS)


async def test_a_slow_last_write_holds_nobody_up_and_still_arrives(supervisor, monkeypatch):
    monkeypatch.setattr(tab, "_CLOSE_SECONDS", 0)
    supervisor.awake.clear()
    train(writer := TabWriter(CLAIM), 1, 2)
    await writer.close(SUCCESS)
    assert not supervisor.writes
    supervisor.awake.set()
    await at_rest()
    assert supervisor.steps == [1, 2]


async def test_the_worker_ends_a_view_that_its_waiter_could_not(supervisor):
    train(writer := TabWriter(CLAIM), 1, 2)
    await writer.close(None)
    for _ in range(2):
        TabWriter(CLAIM).ended(SUCCESS)
    assert (supervisor.writes, supervisor.steps, supervisor.view["status"]["phase"]) == (
        2,
        [1, 2],
        "succeeded",
    )
    assert supervisor.view["status"]["is_cut_short"]


async def test_with_no_supervisor_nothing_is_started(monkeypatch):
    monkeypatch.delattr(task_runner, "SUPERVISOR_COMMS", raising=False)
    train(TabWriter(CLAIM), 1)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_huge_error_keeps_its_start_and_its_end(supervisor):
    train(writer := TabWriter(CLAIM))
    await writer.close(replace(SUCCESS, phase="failed", error="cause\0\n" + "x" * 10**6 + "last"))
    error = supervisor.view["status"]["error"]
    assert (error[:6], error[-4:]) == ("cause\n", "last")
    assert len(error) < 7000


async def test_among_many_trainings_progress_waits_and_a_new_state_does_not(supervisor, monkeypatch):
    monkeypatch.setattr(tab, "_WRITE_SECONDS", 1)
    writers = [TabWriter(replace(CLAIM, task_id=f"t{index}")) for index in range(299)] + [TabWriter(CLAIM)]
    for writer in writers:
        train(writer, 1)
    await written(supervisor, 300)
    for writer in writers:
        train(writer, 2, 3)
    writers[-1].saw(QUEUED, JobHistory(), None, None)
    await written(supervisor, 301)
    assert (supervisor.writes, supervisor.steps) == (301, [1, 2, 3])

    monkeypatch.setattr(tab, "_MOST_PROGRESS_SECONDS", 0)
    await at_rest()
    assert supervisor.writes == 600


async def test_pods_are_listed_as_last_seen_and_written_only_when_their_rows_change(supervisor, monkeypatch):
    monkeypatch.setattr(tab, "_WRITE_SECONDS", 0)
    writer = TabWriter(CLAIM)
    for container in (running(), running(ready=False), running(restartCount=1)):
        writer.saw(RUNNING, JobHistory(), gather(trainjob(), [pod(0, container)]), None)
        await at_rest()
    assert supervisor.writes == 2
    writer.saw(RUNNING, JobHistory(), gather(trainjob(), [pod(0, exited(0, at=9))]), None)
    await writer.close(SUCCESS)
    assert [row["phase"] for row in supervisor.view["status"]["pods"]] == ["Succeeded"]


async def test_all_wait_for_the_supervisors_first_answer_even_if_it_is_a_failure(supervisor):
    supervisor.awake.clear()
    supervisor.faults = 2
    warming = [asyncio.create_task(TabWriter(CLAIM).warm_up()) for _ in range(3)]
    done, _ = await asyncio.wait(warming, timeout=0.05)
    supervisor.awake.set()
    await asyncio.gather(*warming)
    assert (done, supervisor.faults) == (set(), 1)


def begin_a_try(supervisor):
    for _, key in list(supervisor.values):
        XCom.delete(key=key, **TASK)
    return {key for _, key in supervisor.values}


async def test_a_view_is_saved_from_erasure_and_nothing_else_is(supervisor):
    train(writer := TabWriter(CLAIM), 1, 2)
    await writer.close(SUCCESS)
    view = supervisor.view
    supervisor.values["train", "training_set"] = "the user's"
    for _ in range(2):
        assert begin_a_try(supervisor) == {"training_tries", "training_usage"}
    assert supervisor.values["train", "training_tries"]["tries"] == [{"attempt": "b", "view": view}]


@pytest.mark.parametrize("key", ["training", "training_usage"])
@pytest.mark.parametrize("faults", [0, 1])
def test_a_users_own_value_under_our_key_is_erased_even_if_it_cannot_be_read(supervisor, key, faults):
    supervisor.values["train", key], supervisor.faults = {"format": 1, "rows": 5}, faults
    assert begin_a_try(supervisor) == set()


@pytest.mark.parametrize(
    ("error", "noted"),
    [
        (KeyError("lr"), ["KeyError: 'lr'"]),
        (AirflowSkipException("no need"), []),
        (DownstreamTasksSkipped(tasks=["publish"]), []),
    ],
)
def test_only_what_a_subclass_lets_out_is_why_the_try_failed(supervisor, error, noted):
    class Failing(TrainJobOperator):
        def execute(self, context):
            raise ValueError("caught")

    class Catching(Failing):
        def execute(self, context):
            try:
                super().execute(context)
            except ValueError:
                raise error from None

    task = Catching(task_id="train", image="shell")
    context = {"task": task, "ti": SimpleNamespace(**TASK, id="b", try_number=1, max_tries=0)}
    with set_current_context(context), pytest.raises(type(error)):
        task.execute(context)
    assert [value["error"] for value in supervisor.values.values()] == noted
    assert supervisor.writes == len(noted)
