"""One look at a job with no watch, for a sensor that pokes."""

from dataclasses import replace

from airflow_trainer_provider._cluster.api import HIDDEN, Api, NotFoundError, UnavailableError
from airflow_trainer_provider._cluster.conclusion import conclude
from airflow_trainer_provider._cluster.informers import queue_positions
from airflow_trainer_provider._cluster.jobs import JobRef, read_snapshot, with_events
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._cluster.status_log import Log, StatusLog
from airflow_trainer_provider._cluster.wait_types import Assignment, Outcome
from airflow_trainer_provider._lifecycle.fields import each_at, latest, moment
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.policy import Wait
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import SIDECARS, JobState, Phase


class Poller:
    def __init__(self, assignment: Assignment, log: Log) -> None:
        self._assignment = assignment
        self._status_log = StatusLog(log)
        self._mask = Mask()
        self._history: JobHistory | None = None

    async def poll(self, api: Api) -> Outcome | None:
        ref = self._assignment.job
        if snapshot := await read_snapshot(api, ref):
            ref = JobRef.to(snapshot.job)
            await self._mask.learn(api, snapshot.job)
            snapshot = self._mask.snapshot(await with_events(api, snapshot))
            self._assignment = replace(self._assignment, job=ref)
        elif ref.uid is None:
            self._status_log.absent(ref)
            return None
        state, history, _, now = self._assignment.judge(snapshot, self._history, api.now())
        if self._history is None and snapshot and (since := _blocked_since(state, snapshot)):
            # A rescheduled sensor remembers nothing, and would grant the grace period anew at every poke.
            history = replace(history, blocked_since=min(since, history.blocked_since or since))
        judgement = self._assignment.judge(snapshot, history, now)
        self._history = judgement.history
        self._status_log.state(state, await _position(api, state))
        if isinstance(judgement.decision, Wait):
            return None
        return await conclude(api, self._assignment, judgement, self._mask, snapshot)


def _blocked_since(state: JobState, snapshot: Snapshot) -> float | None:
    """As far as the objects tell."""
    if state.reason in SIDECARS:
        ends = "status.containerStatuses.state.terminated.finishedAt"
        return latest(moment(at) for pod in snapshot.pods for at in each_at(pod, ends))
    return state.since or state.admitted_at if state.blocked and state.phase is Phase.STARTING else None


async def _position(api: Api, state: JobState) -> int | None:
    if state.phase is not Phase.QUEUED or not state.queue or not state.workload:
        return None
    try:
        return (await queue_positions(api, state.namespace, state.queue)).get(state.workload)
    except (*HIDDEN, NotFoundError, UnavailableError):
        return None
