"""Keeps a job's history in an annotation on it, with few writes, as each one wakes the controllers."""

import time

from airflow_trainer_provider._cluster.api import (
    Api,
    ApiError,
    ConflictError,
    NotFoundError,
    UnavailableError,
)
from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider._cluster.status_log import StatusLog
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._objects import RECORD_ANNOTATION, Object

# How stale the place in the log may be. A waiter that crashes makes the next repeat as much of it.
ROUTINE_SECONDS = 300.0
_RETRY_SECONDS = 15.0


class Recorder:
    def __init__(self, api: Api, job: Object, status_log: StatusLog) -> None:
        self._api, self._ref, self._status_log = api, JobRef.to(job), status_log
        self._stored, self._stored_at = JobHistory.of(job), time.monotonic()

    async def save(self, history: JobHistory, *, now: bool = False) -> float:
        """Write news at once, and the rest when it is due. Says in how long to come again."""
        due_in = self._stored_at + ROUTINE_SECONDS - time.monotonic()
        if not (now or due_in <= 0 or history.differs_from(self._stored)):
            return due_in
        try:
            if history != self._stored:
                await self._patch(history, {"uid": self._ref.uid})
        except UnavailableError:
            return _RETRY_SECONDS
        except (NotFoundError, ConflictError):
            pass  # The job has just gone, and the next look will say so.
        except ApiError as error:
            self._status_log.lack(f"the job's clocks and log position will not survive a restart. {error}")
        self._stored, self._stored_at = history, time.monotonic()
        return ROUTINE_SECONDS

    async def relabel(self, history: JobHistory, labels: Object, job: Object) -> None:
        """Both or neither, and only if `job` has not changed since it was judged."""
        await self._patch(history, {"resourceVersion": job["metadata"]["resourceVersion"], "labels": labels})
        self._stored = history

    async def _patch(self, history: JobHistory, metadata: Object) -> None:
        changes = {"metadata": metadata | {"annotations": {RECORD_ANNOTATION: history.dumps()}}}
        await self._api.patch(self._ref.resource, self._ref.namespace, self._ref.name, changes)
