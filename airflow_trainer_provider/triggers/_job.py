"""The trigger's stored arguments. A triggerer imports this on its event loop, so all else comes later, in a thread."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_trainer_provider._airflow.importing import import_aside
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._stored import dump, without_later_fields

if TYPE_CHECKING:
    from airflow_trainer_provider._airflow.backend import Backend
    from airflow_trainer_provider._cluster.wait_types import Assignment
    from airflow_trainer_provider.triggers._following import Follower

_FORMAT = 1
_FOLLOWING = "airflow_trainer_provider.triggers._following"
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
        self._backend, self._assignment, self._not_before = backend, assignment, not_before

    @classmethod
    def of(cls, backend: "Backend", assignment: "Assignment") -> "_JobTrigger":
        from airflow_trainer_provider.triggers._following import handover_time

        return cls(dump(backend), replace(assignment, takes_later_fields=True).to_dict(), handover_time())

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {
            "backend": dump(self._follower.backend),
            "assignment": self._follower.assignment.to_dict(),
            "not_before": self._not_before,
            "format": _FORMAT,
        }
        return "airflow_trainer_provider.triggers._JobTrigger", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            await import_aside(_FOLLOWING)
            # `not_before` is by the worker's clock, so it says only whether to wait.
            outcome = await self._follower.wait(is_handed_over=bool(self._not_before))
        except asyncio.CancelledError:
            if not hasattr(BaseTrigger, "on_kill"):  # Before 3.3, this is all that a trigger is told.
                self._start_stopping()
            raise
        if not self._follower.assignment.takes_later_fields:
            outcome = without_later_fields(outcome)
        yield TriggerEvent(outcome.to_dict())

    async def on_kill(self) -> None:
        await asyncio.shield(self._start_stopping())

    def _start_stopping(self) -> asyncio.Task[None]:
        """Airflow cancels a killed trigger again every second, so the work goes on in a task of its own."""

        async def stop() -> None:
            await import_aside(_FOLLOWING)
            await self._follower.stop_if_ended()

        _stopping.add(task := asyncio.create_task(stop()))
        task.add_done_callback(_stopping.discard)
        return task

    @cached_property
    def _follower(self) -> "Follower":
        from airflow_trainer_provider.triggers._following import Follower

        return Follower(self._backend, self._assignment, self.log)
