"""Frees what a job of ours still holds once the wait for it has ended."""

import asyncio
import time
from dataclasses import replace
from functools import partial

from airflow_trainer_provider._cluster.api import Api, ForbiddenError, RejectedError
from airflow_trainer_provider._cluster.jobs import JobRef, read_snapshot
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.status_log import StatusLog
from airflow_trainer_provider._cluster.stopping import claimed_by, delete_job
from airflow_trainer_provider._cluster.supervision import LAST_WORDS_SECONDS, Supervisor
from airflow_trainer_provider._cluster.wait_types import Outcome
from airflow_trainer_provider._lifecycle.pods import holds_resources
from airflow_trainer_provider._lifecycle.policy import GiveUp, Judgement
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import Phase, Reason
from airflow_trainer_provider._objects import Object, dig

_STRAGGLER_SECONDS = 60.0


class Teardown:
    def __init__(
        self, api: Api, ref: JobRef, claim: Claim, supervisor: Supervisor, status_log: StatusLog
    ) -> None:
        self._api, self._ref, self._claim = api, ref, claim
        self._supervisor, self._status_log = supervisor, status_log

    async def is_due(self, judgement: Judgement, snapshot: Snapshot | None) -> bool:
        """A job that we give up on goes. So does a finished one whose pods run on, as they hold accelerators."""
        if isinstance(judgement.decision, GiveUp):
            return True
        if self._claim.outlives_task and judgement.state.phase is Phase.SUCCEEDED:
            return False
        # No controller stops the pods of a job that it does not know to have ended.
        patience = _STRAGGLER_SECONDS if snapshot and snapshot.kind.ending(snapshot.job) else 0.0
        give_up_at = time.monotonic() + patience
        while snapshot and any(map(_runs_on, snapshot.pods)):
            if time.monotonic() >= give_up_at:
                return True
            self._status_log.waiting(f"Waiting for the remaining pods of {self._ref} to be stopped.")
            await asyncio.sleep(1)
            snapshot = await read_snapshot(self._api, self._ref)
        return False

    async def stop(self, outcome: Outcome, snapshot: Snapshot, *, at_once: bool) -> Outcome:
        try:
            if not await delete_job(self._api, self._ref, partial(claimed_by, attempt=self._claim.attempt)):
                return outcome
        except (ForbiddenError, RejectedError) as error:
            self._status_log.waiting(leak := f"{self._ref} could not be stopped: {error}", blocked=True)
            return replace(outcome, error=outcome.error and f"{outcome.error}\n{leak}")
        self._status_log.waiting(f"Deleted {self._ref} to free what it holds.")
        if at_once:
            await self._supervisor.evict(snapshot)
        if outcome.reason == Reason.STALLED:
            await asyncio.sleep(LAST_WORDS_SECONDS)  # Their stacks are still being relayed.
        return outcome


def _runs_on(pod: Object) -> bool:
    return holds_resources(pod) and not dig(pod, "metadata", "deletionTimestamp")
