"""What the trigger does: it awaits the waiting loop, and stops the job of a task that has ended."""

import asyncio
import time
from functools import partial

from airflow_trainer_provider._airflow.backend import Backend
from airflow_trainer_provider._airflow.batched_log import BatchedLog
from airflow_trainer_provider._airflow.settings import api_patience
from airflow_trainer_provider._airflow.supervisor import ask
from airflow_trainer_provider._airflow.tab import TabWriter
from airflow_trainer_provider._airflow.tasks import (
    CLEARED,
    ENDED,
    HANDOVER_SECONDS,
    is_supervised,
    task_state,
)
from airflow_trainer_provider._airflow.tries import note_failure
from airflow_trainer_provider._cluster.retries import retrying
from airflow_trainer_provider._cluster.status_log import Log
from airflow_trainer_provider._cluster.stopping import stop_attempt
from airflow_trainer_provider._cluster.wait_types import Assignment, Outcome
from airflow_trainer_provider._cluster.waiting import Waiter
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._stored import load, prepare

# With this import, and so off the event loop.
prepare(Backend, Assignment, JobHistory)


def handover_time() -> float:
    return time.time() + HANDOVER_SECONDS if is_supervised() else 0.0


class Follower:
    def __init__(self, backend: Object, assignment: Object, log: Log) -> None:
        self.backend, self.assignment = load(Backend, backend), Assignment.from_dict(assignment)
        self._log = log

    async def wait(self, *, is_handed_over: bool) -> Outcome:
        not_before = time.monotonic() + (HANDOVER_SECONDS if is_handed_over else 0)
        writer = TabWriter(claim) if (claim := self.assignment.claim) else None
        if writer:
            await writer.warm_up()
        log = BatchedLog(self._log)
        try:
            async with self.backend.shared_observer() as observer:
                outcome = await Waiter(observer, self.assignment, log, writer).wait()
        finally:
            log.close()
        await asyncio.sleep(not_before - time.monotonic())
        return outcome

    async def stop_if_ended(self) -> None:
        """Airflow also kills a trigger that it has merely handed to another triggerer, so ask it why."""
        job, claim = self.assignment.job, self.assignment.claim
        if not claim:
            return
        state = await ask(task_state, claim)
        if state not in ENDED | {CLEARED}:
            self._log.info("Leaving %s alone, as its task is %s.", job, state)
            return
        async with self.backend.shared_observer() as observer:
            stop = partial(stop_attempt, observer.api, job.kind, job.namespace, claim)
            if not await retrying(stop, api_patience()):
                return
            self._log.info("Deleted %s, as its task has ended.", job)
        if state in ENDED - {"removed"}:  # After a clear, the XCom may be the next try's by now.
            await ask(note_failure, claim, f"The task was marked {state}, so its job was stopped.")
