"""Awaits the waiting loop in the triggerer."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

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
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.retries import retrying
from airflow_trainer_provider._cluster.stopping import stop_attempt
from airflow_trainer_provider._cluster.wait_types import Assignment
from airflow_trainer_provider._cluster.waiting import Waiter
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._stored import dump, load

_FORMAT = 1
_stopping: set[asyncio.Task[None]] = set()


class _JobTrigger(BaseTrigger):
    def __init__(
        self, backend: Object, assignment: Object, not_before: float = 0.0, format: int = _FORMAT
    ) -> None:
        super().__init__()
        if format != _FORMAT:
            raise TypeError(
                f"Trigger format {format} is from a newer airflow-trainer-provider. Upgrade the triggerer."
            )
        self._backend = load(Backend, backend)
        self._assignment = Assignment.from_dict(assignment)
        self._not_before = not_before

    @classmethod
    def of(cls, backend: Backend, assignment: Assignment) -> "_JobTrigger":
        return cls(
            dump(backend), assignment.to_dict(), time.time() + HANDOVER_SECONDS if is_supervised() else 0.0
        )

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {
            "backend": dump(self._backend),
            "assignment": self._assignment.to_dict(),
            "not_before": self._not_before,
            "format": _FORMAT,
        }
        return "airflow_trainer_provider.triggers._JobTrigger", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # `not_before` is by the worker's clock, so it says only whether to wait.
        handed_over_at = time.monotonic() + (HANDOVER_SECONDS if self._not_before else 0)
        writer = TabWriter(claim) if (claim := self._assignment.claim) else None
        log = BatchedLog(self.log)
        try:
            async with self._backend.shared_observer() as observer:
                outcome = await Waiter(observer, self._assignment, log, writer).wait()
        except asyncio.CancelledError:
            if claim and not hasattr(
                BaseTrigger, "on_kill"
            ):  # Before 3.3, this is all that a trigger is told.
                self._start_stopping(claim)
            raise
        finally:
            log.flush()
        await asyncio.sleep(handed_over_at - time.monotonic())
        yield TriggerEvent(outcome.to_dict())

    async def on_kill(self) -> None:
        if claim := self._assignment.claim:
            await asyncio.shield(self._start_stopping(claim))

    def _start_stopping(self, claim: Claim) -> asyncio.Task[None]:
        """Airflow cancels a killed trigger again every second, so the work goes on in a task of its own."""
        _stopping.add(task := asyncio.create_task(self._stop_if_ended(claim)))
        task.add_done_callback(_stopping.discard)
        return task

    async def _stop_if_ended(self, claim: Claim) -> None:
        """Airflow also kills a trigger that it has merely handed to another triggerer, so ask it why."""
        job = self._assignment.job
        state = await ask(task_state, claim)
        if state not in ENDED | {CLEARED}:
            self.log.info("Leaving %s alone, as its task is %s.", job, state)
            return
        async with self._backend.shared_observer() as observer:
            stop = partial(stop_attempt, observer.api, job.kind, job.namespace, claim)
            if await retrying(stop, api_patience()):
                self.log.info("Deleted %s, as its task has ended.", job)
