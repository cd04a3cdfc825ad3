"""Watches over a running job on a waiter's behalf: notices a fault, and restarts the job where it stands."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from airflow_trainer_provider._cluster.api import (
    Api,
    ApiError,
    ConflictError,
    NotFoundError,
    UnavailableError,
)
from airflow_trainer_provider._cluster.job_log import JobLog
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._cluster.postmortem import Postmortem, examine
from airflow_trainer_provider._cluster.status_log import StatusLog
from airflow_trainer_provider._lifecycle import recovery
from airflow_trainer_provider._lifecycle.fields import is_deleting, namespace_of, uid_of
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.pace import Pulse
from airflow_trainer_provider._lifecycle.pods import Pod, generation, holds_resources, ranked
from airflow_trainer_provider._lifecycle.policy import Judgement, Limits, Wait
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import Cause, JobState, Phase
from airflow_trainer_provider._objects import dig
from airflow_trainer_provider._steps.faults import Fault

# Ranks that hang cannot save, and would sit out the whole grace period. This is time to print their stacks.
LAST_WORDS_SECONDS = 2
_EVICTIONS_AT_ONCE = 16
_CATCHING_UP_SECONDS = 2.0  # How closely the ledger times a job's return to its furthest step.


class Supervisor:
    def __init__(self, api: Api, limits: Limits, mask: Mask, status_log: StatusLog) -> None:
        self._api, self._limits, self._mask, self._status_log = api, limits, mask, status_log
        self.log: JobLog | None = None
        self.stalled_since: float | None = None  # As of the last look, and whether or not it is acted on.
        self._examined: Cause | None = None
        self._warned_of_stall: float | None = None  # The one that began then.
        self._warned_of_nan = False
        self._evicted: set[str] = set()

    async def look(self, judgement: Judgement, snapshot: Snapshot) -> tuple[Judgement, Postmortem | None]:
        """At a job that its objects say to wait for. If a crash ends the wait, its postmortem comes too."""
        if ended := await self._after_crash(judgement, snapshot):
            return ended
        if self._evicted and any(
            uid_of(pod) in self._evicted and not is_deleting(pod) and holds_resources(pod)
            for pod in snapshot.pods
        ):
            return judgement, None  # The watch is yet to show it.
        state, timeout = judgement.state, self._limits.stall_timeout or "auto"
        pulse = self._pulse()
        stalls_at = recovery.stalls_at(state, pulse, timeout)
        is_news = self._limits.stall_timeout or pulse.quiet_since != self._warned_of_stall
        if self.log and stalls_at is not None and stalls_at <= judgement.at and is_news:
            await self.log.confirm()
            pulse = self._pulse()
            stalls_at = recovery.stalls_at(state, pulse, timeout)
        self.stalled_since = (
            pulse.quiet_since if stalls_at is not None and stalls_at <= judgement.at else None
        )
        judgement = recovery.supervise(self.accounted(judgement), pulse, self._limits)
        if not isinstance(decision := judgement.decision, Wait):
            return judgement, None
        sleeps = [decision.seconds, self._warn(state, pulse, judgement.at)]
        if judgement.history.ledger.run_at_cut is not None and state.phase is Phase.RUNNING:
            sleeps.append(_CATCHING_UP_SECONDS)
        soonest = min((seconds for seconds in sleeps if seconds is not None), default=None)
        return judgement._replace(decision=replace(decision, seconds=soonest)), None

    def review(self, judgement: Judgement) -> Judgement:
        """Of a job that has ended, once its whole log has been read."""
        state, pulse = judgement.state, self._pulse()
        if self._limits.fail_on_nan and pulse.diverged and state.phase is Phase.SUCCEEDED:
            failed = replace(state, phase=Phase.FAILED, outputs={})
            judgement = judgement._replace(state=failed, decision=recovery.divergence(state, pulse))
        elif not self._limits.fail_on_nan:
            self._warn(state, pulse, judgement.at)
        if self.log:
            judgement = judgement._replace(history=replace(judgement.history, pace=self.log.pace))
        return self.accounted(judgement)

    def accounted(self, judgement: Judgement) -> Judgement:
        pulse = self._pulse()
        if pulse.furthest is None or pulse.furthest_at is None:
            return judgement
        return judgement._replace(history=judgement.history.stepped(pulse.furthest, pulse.furthest_at))

    async def restart(
        self, state: JobState, restart: recovery.Restart, snapshot: Snapshot | None
    ) -> JobHistory | None:
        """Have the JobSet make new pods, so that Kueue's admission stands. None if it takes a new job."""
        if restart.avoid or state.terminal or not (snapshot and _restarts_when_evicted(snapshot)):
            return None
        history = restart.history
        evicted = generation(snapshot) == state.generation and await self.evict(snapshot)
        if state.generation in history.renewed:  # A pod's exit code has told the JobSet already.
            return history
        return replace(history, renewed=(*history.renewed, state.generation)) if evicted else None

    async def evict(self, snapshot: Snapshot) -> bool:
        """Stop the snapshot's pods within seconds, and none that has taken their place. Says whether it could."""

        async def evict(pod: Pod) -> None:
            with suppress(NotFoundError, ConflictError):
                namespace, uid = namespace_of(pod.obj), uid_of(pod.obj)
                await self._api.evict(namespace, pod.name, uid=uid, grace_seconds=LAST_WORDS_SECONDS)

        pods = [pod for pod in ranked(snapshot) if holds_resources(pod.obj) and not pod.is_lost]
        try:
            for start in range(0, len(pods), _EVICTIONS_AT_ONCE):
                await asyncio.gather(*map(evict, pods[start : start + _EVICTIONS_AT_ONCE]))
        except (
            ApiError,
            UnavailableError,
        ) as error:  # A PodDisruptionBudget answers as an overloaded server does.
            self._status_log.lack(f"pods cannot be evicted, so stopping them may take longer. {error}")
            return False
        self._evicted = {uid_of(pod.obj) for pod in pods}
        return True

    def _pulse(self) -> Pulse:
        return self.log.pulse(self._api.now()) if self.log else Pulse()

    async def _after_crash(
        self, judgement: Judgement, snapshot: Snapshot
    ) -> tuple[Judgement, Postmortem] | None:
        """Any other crash is left to the job's controller: the rank that caused it may not have ended yet."""
        crash, verdict = judgement.history.setback, recovery.crashed(judgement)
        if not (self._limits.max_restarts and verdict and crash != self._examined):
            return None
        found = await examine(self._api, verdict.state.namespace, verdict.state, snapshot, self._mask)
        self._examined, verdict = crash, self.accounted(verdict)
        remedy = recovery.remedy(verdict, self._limits, found.cause, found.node)
        must_move = found.cause is Fault.HARDWARE and isinstance(remedy, recovery.Restart)
        return (verdict, found) if must_move or verdict.state.generation in verdict.history.renewed else None

    def _warn(self, state: JobState, pulse: Pulse, now: float) -> float | None:
        """Of what the task did not ask to have acted on. Says in how long there may be more to say."""
        if pulse.diverged and not self._warned_of_nan:
            self._warned_of_nan = True
            self._status_log.warn(f"{state.title}: {pulse.diverged} Set fail_on_nan=True to stop such a job.")
        at = recovery.stalls_at(state, pulse, "auto")
        if self._limits.stall_timeout or at is None or pulse.quiet_since == self._warned_of_stall:
            return None
        if at > now:
            return at - now
        self._warned_of_stall = pulse.quiet_since
        advice = 'Set stall_timeout="auto" to stop such a job, and max_restarts to start it again.'
        self._status_log.warn(f"{state.title} seems to have stalled. {pulse.describe(now)} {advice}")
        return None


def _restarts_when_evicted(snapshot: Snapshot) -> bool:
    """As our generated runtimes do. A JobSet makes the new pods only once all the old ones are gone."""
    rules = dig(snapshot.any_jobset, "spec", "failurePolicy", "rules", default=())
    return any(
        rule.get("onJobFailureReasons") == ["PodFailurePolicy"] and rule.get("action") != "FailJobSet"
        for rule in rules
    )
