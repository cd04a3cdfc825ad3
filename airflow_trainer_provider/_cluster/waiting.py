"""The one waiting loop. A trigger awaits it, and so does a worker."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import replace

from airflow_trainer_provider._cluster.api import (
    HIDDEN,
    ConflictError,
    ForbiddenError,
    NotFoundError,
    RejectedError,
    UnauthorizedError,
    UnavailableError,
)
from airflow_trainer_provider._cluster.conclusion import conclude, look_into, outcome_of
from airflow_trainer_provider._cluster.informers import DENIALS
from airflow_trainer_provider._cluster.job_log import JobLog
from airflow_trainer_provider._cluster.jobs import JobRef, read_snapshot, with_events
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._cluster.observer import JobWatch, Observer
from airflow_trainer_provider._cluster.postmortem import Postmortem
from airflow_trainer_provider._cluster.prerequisites import FILES_DELETED, lacks_files
from airflow_trainer_provider._cluster.recorder import Recorder
from airflow_trainer_provider._cluster.retries import DENIED_PAUSE, pauses
from airflow_trainer_provider._cluster.status_log import REMINDER_SECONDS, Log, Spectator, StatusLog
from airflow_trainer_provider._cluster.stopping import claimed_by
from airflow_trainer_provider._cluster.supervision import Supervisor
from airflow_trainer_provider._cluster.teardown import Teardown
from airflow_trainer_provider._cluster.wait_types import Assignment, Outcome
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.pods import current
from airflow_trainer_provider._lifecycle.policy import Judgement, Wait
from airflow_trainer_provider._lifecycle.recovery import Restart, remedy
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import PASSING, Phase, Reason
from airflow_trainer_provider._objects import QUEUE_LABEL, Object

_SETTLE_SECONDS = 5.0  # A job that sits before running for this long may have events that say why.
_EVENTS_SECONDS = 60.0
_REREAD_SECONDS = 15.0  # While the watches cannot be relied on.
_LAG_SECONDS = 1.0  # For them to show what we have just done.
_ADMISSION_SECONDS = 2.0  # Kueue has admitted a job by then, if it has room for it.
_FAULTS_KEPT, _FAULT_LENGTH = 10, 400  # They go into an annotation.
_DENIED_SECONDS = 600.0  # A restarting API server denies everything, but only for a moment.


class Waiter:
    """Follows one job to its outcome. Once the job has been seen, no outage ends the wait."""

    def __init__(
        self, observer: Observer, assignment: Assignment, log: Log, spectator: Spectator | None = None
    ) -> None:
        self._observer, self._api, self._assignment = observer, observer.api, assignment
        self._ref, self._claim = assignment.job, assignment.claim
        self._status_log, self._spectator = StatusLog(log), spectator
        self._mask = Mask()
        self._history: JobHistory | None = None
        self._busy_at = 0.0
        self._denied_since: float | None = None
        self._recorder: Recorder | None = None
        self._supervisor = Supervisor(self._api, assignment.limits, self._mask, self._status_log)
        self._is_queued = False
        self._events: tuple[Object, ...] = ()
        self._stalled_since: float | None = None
        self._events_due = 0.0
        self._ending: tuple[Judgement, Snapshot | None, Postmortem | None] | None = None

    async def wait(self) -> Outcome:
        outcome = await self.wait_for(math.inf)
        assert outcome
        return outcome

    async def wait_for(self, seconds: float) -> Outcome | None:
        """None if the job takes longer, or is sure to. Another waiter can then go on from here."""
        outcome = None
        try:
            with JobWatch(self._observer, self._ref) as watch:
                outcome = await self._loop(watch, seconds)
            if not outcome:
                await self._save_place()
            return outcome
        except asyncio.CancelledError:
            await self._save_place()
            raise
        finally:
            if self._supervisor.log:
                await self._supervisor.log.close()
            if self._spectator:
                await self._spectator.close(outcome)

    async def _loop(self, watch: JobWatch, seconds: float) -> Outcome | None:
        backoff, began = pauses(), time.monotonic()
        while True:
            try:
                step = await self._step(watch)
                backoff, self._denied_since = pauses(), None
            except (UnavailableError, *HIDDEN) as error:
                step = max(next(backoff), getattr(error, "retry_after", 0))
                if isinstance(error, DENIALS):
                    step = max(step, self._bear(error))
                self._status_log.trouble(error)
            if isinstance(step, Outcome):
                return step
            patience = min(seconds, _ADMISSION_SECONDS) if self._is_queued and seconds < math.inf else seconds
            if (left := math.inf if self._ending else began + patience - time.monotonic()) <= 0:
                return None
            with suppress(TimeoutError):
                async with asyncio.timeout(min(step, left)):
                    await watch.changed.wait()

    def _bear(self, denial: Exception) -> float:
        """Say how long to keep away, unless it is clear by now that we will not be let in again."""
        if self._history is None:
            raise denial
        self._denied_since = self._denied_since or time.monotonic()
        if (lasted := time.monotonic() - self._denied_since) < _DENIED_SECONDS:
            return min(lasted, DENIED_PAUSE, _DENIED_SECONDS - lasted)
        kind = UnauthorizedError if isinstance(denial, UnauthorizedError) else ForbiddenError
        raise kind(
            f"Gave up on {self._ref}, which may still be running, after {lasted / 60:.0f} minutes of refusals. "
            f"{denial} Check that the service account and its namespace still exist."
        )

    async def _step(self, watch: JobWatch) -> Outcome | float:
        """Look once. Answers with the outcome, or with how long to sleep if nothing changes."""
        await self._observer.take_turn()
        loaded = watch.refresh()
        if self._ending:
            return await self._end(*self._ending)
        if type(watch.error) is UnavailableError:
            self._status_log.trouble(watch.error)  # The shared watch keeps trying, for all waiters.
            return REMINDER_SECONDS
        if not loaded and not watch.error:
            return REMINDER_SECONDS

        snapshot = await self._with_secrets_known(watch.snapshot(self._events))
        judgement = self._judge(snapshot)
        lost = not snapshot or self._taken_over(snapshot)
        ends_badly = not isinstance(judgement.decision, Wait) and not _plainly_succeeded(judgement, snapshot)
        if confirmed := lost or ends_badly or bool(watch.error):
            # A watch may lag or be down, so bad news needs a direct read.
            snapshot = await self._read(watch)
            judgement = self._judge(snapshot)
        if snapshot is None and self._ref.uid is None:
            self._status_log.absent(self._ref)
            return REMINDER_SECONDS
        if snapshot and self._taken_over(snapshot):
            return Outcome(
                self._ref, str(judgement.state.phase), error=f"A later try has taken over {self._ref}."
            )
        watch.forget(snapshot)
        if passing := _seconds_to_pass(judgement):
            self._history = judgement.history
            return passing

        self._take_in(judgement, snapshot, watch)
        found = None
        if snapshot and isinstance(judgement.decision, Wait):
            judgement, found = await self._supervisor.look(judgement, snapshot)
            self._history = judgement.history
            self._show_stall()
        if not isinstance(judgement.decision, Wait):
            self._ending = judgement, snapshot, found
            return await self._end(*self._ending)
        assert snapshot  # A job that is gone has ended.
        if judgement.decision.move_to:
            return await self._move(judgement.decision.move_to, judgement, snapshot)
        if (
            self._claim
            and judgement.state.reason is Reason.VOLUME
            and await lacks_files(self._api, self._ref)
        ):
            await self._save(now=True)
            outcome = await conclude(self._api, replace(self._assignment, job=self._ref), judgement)
            return replace(outcome, reason=FILES_DELETED, error=judgement.state.message, replaceable=True)
        sleeps = [judgement.decision.seconds, await self._save(), await self._ask_why(judgement, snapshot)]
        sleeps += [REMINDER_SECONDS, _REREAD_SECONDS if confirmed else None]
        return min(seconds for seconds in sleeps if seconds is not None)

    def _taken_over(self, snapshot: Snapshot) -> bool:
        return self._claim is not None and not claimed_by(snapshot.job, self._claim.attempt)

    def _judge(self, snapshot: Snapshot | None) -> Judgement:
        return self._assignment.judge(
            self._mask.snapshot(snapshot), self._history, self._api.now(), self._busy_at
        )

    async def _with_secrets_known(self, snapshot: Snapshot | None) -> Snapshot | None:
        if snapshot:
            await self._mask.learn(self._api, snapshot.job)
        return snapshot

    async def _read(self, watch: JobWatch) -> Snapshot | None:
        if snapshot := await self._with_secrets_known(await read_snapshot(self._api, self._ref)):
            watched = watch.snapshot()
            snapshot = replace(snapshot, glimpses=watched.glimpses if watched else ())
            succeeded = self._judge(snapshot).state.phase is Phase.SUCCEEDED
            return snapshot if succeeded else await with_events(self._api, snapshot)
        # A job that finished and was then removed, by a TTL for instance, has still finished.
        last_seen = watch.snapshot(departed=True)
        return last_seen if last_seen and self._judge(last_seen).state.terminal else None

    def _take_in(self, judgement: Judgement, snapshot: Snapshot | None, watch: JobWatch) -> None:
        state, self._history = judgement.state, judgement.history
        if state.overdue_since is None:
            self._busy_at = judgement.at
        self._status_log.trouble(None)
        self._is_queued = state.phase is Phase.QUEUED
        queued = self._is_queued and not state.blocked
        position = watch.position(state.queue, state.workload if queued else None)
        if isinstance(judgement.decision, Wait):
            self._status_log.state(state, position, self._history.evictions)
        if self._spectator:
            ahead = self._seconds_ahead()
            history = replace(self._history, since=self._history.since + ahead)
            self._spectator.saw(state.shifted(ahead), history, snapshot, position)
        for error in watch.lesser_errors():
            if isinstance(error, ForbiddenError):
                self._status_log.lack(str(error))
        if snapshot is None:
            return
        self._ref = JobRef.to(snapshot.job)
        if self._claim and not self._recorder:
            self._recorder = Recorder(self._api, snapshot.job, self._status_log)
        ranks, limits = self._assignment.log_ranks, self._assignment.limits
        if not self._supervisor.log and (ranks or limits.stall_timeout or limits.fail_on_nan):
            self._supervisor.log = JobLog(
                self._api,
                self._ref.namespace,
                ranks,
                self._history.cursors,
                self._history.pace,
                self._mask,
                self._status_log,
                self._spectator,
                wake=watch.changed.set,
            )
        if self._supervisor.log:
            self._supervisor.log.follow(snapshot, state)

    def _show_stall(self) -> None:
        if self._spectator:
            since = self._supervisor.stalled_since
            self._spectator.stalled(since and since + self._seconds_ahead())

    def _seconds_ahead(self) -> int:
        """Of this machine's clock, which a spectator goes by, over the cluster's."""
        return round(time.time() - self._api.now())

    async def _move(self, queue: str, judgement: Judgement, snapshot: Snapshot) -> float:
        """The same job waits on in another queue, so it cannot run twice. Kueue refuses once it has started."""
        assert self._recorder
        history = replace(judgement.history, moves=judgement.history.moves + 1, moved_at=judgement.at)
        try:
            await self._recorder.relabel(history, {QUEUE_LABEL: queue}, snapshot.job)
            self._status_log.warn(f'{judgement.state.message}\nIt goes on to queue "{queue}".')
        except (ConflictError, NotFoundError):
            return _LAG_SECONDS
        except RejectedError as error:
            self._status_log.warn(f'{self._ref} could not go on to queue "{queue}": {error}')
        self._history = history
        return 0.0

    async def _ask_why(self, judgement: Judgement, snapshot: Snapshot) -> float | None:
        """Fetch the events of a stalled job, less often as it stays so. Says when to look again."""
        now = time.monotonic()
        if judgement.state.phase not in (Phase.PENDING, Phase.STARTING):
            self._stalled_since, self._events = None, ()
            return None
        if self._stalled_since is None:
            self._stalled_since, self._events_due = now, now + _SETTLE_SECONDS
        if now < self._events_due:
            return self._events_due - now
        self._events_due = now + min(now - self._stalled_since, _EVENTS_SECONDS)
        snapshot = await with_events(self._api, snapshot)
        if "Event" in snapshot.unseen:
            self._status_log.lack("events cannot be listed, so a stalled job may go unexplained.")
        self._events = tuple(snapshot.events)
        return 0.0

    async def _save(self, *, now: bool = False) -> float | None:
        """Write the history on the job, if that is ours. Says when to look again."""
        if not (self._recorder and self._history):
            return None
        if log := self._supervisor.log:
            self._status_log.flush()  # A stored cursor must not be ahead of the task's log.
            self._history = replace(self._history, cursors=log.cursors, pace=log.pace)
        return await self._recorder.save(self._history, now=now)

    async def _save_place(self) -> None:
        """Let whoever waits next pick the log up exactly where this waiter leaves it."""
        if log := self._supervisor.log:
            await log.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._save(now=True), 2)

    async def _end(
        self, judgement: Judgement, snapshot: Snapshot | None, found: Postmortem | None
    ) -> Outcome | float:
        """Safe to repeat, so that an outage at this point loses neither the verdict nor the log.

        It does not end the wait after all if the job can be restarted where it stands.
        """
        assignment, log = replace(self._assignment, job=self._ref), self._supervisor.log
        hangs = judgement.reason in (Reason.STALLED, Reason.NODE_LOST)
        if log and snapshot and judgement.reason == Reason.STALLED:
            log.hear_all(snapshot)
        if log and not hangs and not found:
            await log.drain()
        judgement = self._supervisor.review(judgement)
        found = found or await look_into(self._api, assignment, judgement, self._mask, snapshot)
        cure = remedy(judgement, assignment.limits, found.cause, found.node)
        judgement = judgement._replace(history=cure.history) if cure else judgement
        outcome, self._history = outcome_of(assignment, judgement, found, cure), judgement.history

        if isinstance(cure, Restart):
            renewed = await self._supervisor.restart(judgement.state, cure, snapshot)
            count = f"Restart {outcome.restarts} of at most {assignment.limits.max_restarts}."
            how = (
                "The job gets new pods, and keeps its admission."
                if renewed
                else "A new job takes this one's place."
            )
            self._status_log.warn(f"{count} {how}\n{outcome.error}")
            headline = str(outcome.error).partition("\n")[0][:_FAULT_LENGTH]
            if self._spectator:
                self._spectator.restarted(outcome.restarts, headline)
            if renewed:
                faults = *renewed.faults[1 - _FAULTS_KEPT :], f"Restart {outcome.restarts}: {headline}"
                self._history, self._ending = replace(renewed, faults=faults), None
                await self._save(now=True)
                return _LAG_SECONDS
        elif outcome.error:
            self._status_log.waiting(outcome.error.partition("\n")[0], blocked=True)
        else:
            self._status_log.waiting(judgement.state.message)

        if self._spectator and log and not outcome.replaceable:
            self._spectator.missed(log.cut_short)
        if _plainly_succeeded(judgement, snapshot):
            # The job itself says as much, so this can trail.
            self._observer.see_through(self._save(now=True))
        else:
            await self._save(now=True)
        if self._claim and snapshot:
            teardown = Teardown(self._api, self._ref, self._claim, self._supervisor, self._status_log)
            if await teardown.is_due(judgement, snapshot):
                return await teardown.stop(outcome, snapshot, at_once=hangs or isinstance(cure, Restart))
        return outcome


def _plainly_succeeded(judgement: Judgement, snapshot: Snapshot | None) -> bool:
    """Whether the watches agree on a success, down to rank 0's result."""
    if not snapshot or judgement.state.phase is not Phase.SUCCEEDED:
        return False
    pods = current(snapshot)
    return any(pod.rank == 0 for pod in pods) and all(pod.phase == "Succeeded" for pod in pods)


def _seconds_to_pass(judgement: Judgement) -> float:
    """Every healthy job is briefly in these states, so they get a moment before they are reported."""
    state, history, decision, now = judgement
    if isinstance(decision, Wait) and state.reason in PASSING:
        return max(0.0, (history.blocked_since or 0) + _SETTLE_SECONDS - now)
    return 0.0
