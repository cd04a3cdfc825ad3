"""What every operator that submits a job does: submit it once, wait for it, and leave nothing running."""

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from airflow.sdk import BaseOperator

from airflow_trainer_provider._airflow.arguments import (
    Duration,
    job_ref,
    result_of,
    seconds,
    spending_no_retries,
)
from airflow_trainer_provider._airflow.backend import Backend
from airflow_trainer_provider._airflow.compat import (
    AirflowRescheduleException,
    AirflowTaskTimeout,
)
from airflow_trainer_provider._airflow.erasure import keep_tries
from airflow_trainer_provider._airflow.failures import NotesFailures
from airflow_trainer_provider._airflow.metrics import emit
from airflow_trainer_provider._airflow.secrets import secrets_in
from airflow_trainer_provider._airflow.session import Interrupted, Session, namespace_for
from airflow_trainer_provider._airflow.settings import api_patience, defer_after, deferrable_by_default
from airflow_trainer_provider._airflow.supervisor import ask
from airflow_trainer_provider._airflow.tasks import ENDED, HANDOVER_SECONDS, claim_for, task_state
from airflow_trainer_provider._cluster.api import Api, QuotaFullError
from airflow_trainer_provider._cluster.jobs import JobRef, read_job
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.retries import retrying
from airflow_trainer_provider._lifecycle.kinds import KINDS
from airflow_trainer_provider._lifecycle.state import Reason
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider.exceptions import InvalidInputError, JobFailedError
from airflow_trainer_provider.operators._links import LINKS
from airflow_trainer_provider.operators._order import order_of
from airflow_trainer_provider.operators._templating import TextSafeTemplates

# Parsing a DAG needs none of the code that submits and waits, so the methods import that.
if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_trainer_provider._airflow.tab import TabWriter
    from airflow_trainer_provider._cluster.planning import JobPlan
    from airflow_trainer_provider._cluster.stopping import LostPods
    from airflow_trainer_provider._cluster.wait_types import Assignment, Outcome

JOB_XCOM = "job"
Cleanup = Literal["on_success", "always", "never"]

# Past its deadline by this much, a task is taken back from the triggerer.
_TRIGGER_LATENESS = timedelta(seconds=60)

keep_tries()


class JobOperator(NotesFailures, TextSafeTemplates, BaseOperator):
    """A subclass says what to submit, in `_target` and `_plan`. The arguments are in docs/operators.md."""

    template_fields: Sequence[str] = ("namespace", "kubernetes_conn_id")
    operator_extra_links = LINKS
    ui_color = "#d9e8fb"
    reschedule = True  # Without it, Airflow 3.1 ignores the time that a task asks to be rescheduled for.

    @classmethod
    def get_serialized_fields(cls) -> frozenset[str]:
        return frozenset({*super().get_serialized_fields(), "reschedule"})

    def __init__(
        self,
        *,
        namespace: str | None = None,
        kubernetes_conn_id: str | None = "kubernetes_default",
        backend: Literal["kubernetes", "local"] | None = None,
        wait: bool = True,
        deferrable: bool | None = None,
        queue_timeout: Duration = None,
        startup_timeout: Duration = timedelta(minutes=30),
        run_timeout: Duration = None,
        blocked_grace: Duration = None,
        max_evictions: int | None = None,
        stall_timeout: Duration | Literal["auto"] = None,
        fail_on_nan: bool = False,
        max_restarts: int = 0,
        force_delete_lost_pods: bool = False,
        cleanup: Cleanup = "on_success",
        log_ranks: Collection[int] | Literal["all"] = (0,),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if cleanup not in ("on_success", "always", "never"):
            raise InvalidInputError(f'cleanup is {cleanup!r}. Use "on_success", "always" or "never".')
        if log_ranks != "all" and not (isinstance(log_ranks, Collection) and all(map(_is_count, log_ranks))):
            raise InvalidInputError(f'log_ranks is {log_ranks!r}. Give it a list of node ranks, or "all".')
        if max_evictions is not None and not _is_count(max_evictions):
            raise InvalidInputError(f"max_evictions is {max_evictions!r}. Give it a whole number, or None.")
        if not _is_count(max_restarts):
            raise InvalidInputError(f"max_restarts is {max_restarts!r}. Give it a whole number, 0 for none.")
        if stall_timeout != "auto" and (
            isinstance(stall_timeout, str) or seconds("stall_timeout", stall_timeout) == 0
        ):
            raise InvalidInputError(
                f'stall_timeout is {stall_timeout!r}. Give it "auto", a timedelta, seconds above 0, or None.'
            )
        for name, flag in (("fail_on_nan", fail_on_nan), ("force_delete_lost_pods", force_delete_lost_pods)):
            if not isinstance(flag, bool):
                raise InvalidInputError(f"{name} is {flag!r}. Give it True or False.")
        if not wait and (stall_timeout or fail_on_nan or max_restarts):
            raise InvalidInputError(
                "stall_timeout, fail_on_nan and max_restarts need the task to watch its job. Leave wait=False out."
            )
        self.namespace = namespace
        self.kubernetes_conn_id = kubernetes_conn_id
        self.backend = backend
        self.wait = wait
        self.deferrable = deferrable_by_default() if deferrable is None else deferrable
        self.queue_timeout = seconds("queue_timeout", queue_timeout)
        self.startup_timeout = seconds("startup_timeout", startup_timeout)
        self.run_timeout = seconds("run_timeout", run_timeout)
        self.blocked_grace = seconds("blocked_grace", blocked_grace)
        self.max_evictions = max_evictions
        self.stall_timeout: float | Literal["auto"] | None = (
            "auto" if stall_timeout == "auto" else seconds("stall_timeout", stall_timeout)
        )
        self.fail_on_nan = fail_on_nan
        self.max_restarts = max_restarts
        self.force_delete_lost_pods = force_delete_lost_pods
        self.cleanup = cleanup
        self.log_ranks = log_ranks
        self._session: Session | None = None
        self._killed = False

    def _target(self) -> tuple[str, str | None]:
        """The job's kind, and the namespace that its manifest names."""
        raise NotImplementedError

    async def _plan(self, api: Api, namespace: str) -> "JobPlan":
        raise NotImplementedError

    async def _look_back(self, api: Api, namespace: str, claim: Claim) -> None:
        """Before anything is submitted, while the jobs of earlier tries are still there."""

    def _queues(self) -> Sequence[str]:
        """Those to try in turn. The plan names the first."""
        return ()

    def _is_fenced(self) -> bool:
        """Whether the job itself keeps an earlier one's pods from writing its files."""
        return False

    def _runs_own_code(self) -> bool:
        """Whether the job is the user's program, so that they can make it print its progress."""
        return True

    def _outlives_task(self, kind: str) -> bool:
        return not self.wait or kind == "RayCluster"

    def execute(self, context: "Context") -> Object:
        if context.get("task_reschedule_count"):
            from airflow_trainer_provider._airflow.tries import restore_view

            restore_view(claim_for(context))
        return self._run(context, defer=self.deferrable)

    def execute_complete(self, context: "Context", event: Object) -> Object:
        from airflow_trainer_provider._cluster.wait_types import Outcome

        outcome = Outcome.from_dict(event)
        if outcome.replaceable:
            # A triggerer writes over a task's log file each time that the task is deferred to it.
            for fault in (*outcome.sequel.faults, outcome.error):
                self.log.warning("%s", fault)
        return self._run(context, defer=True, outcome=outcome)

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: "Context"
    ) -> Any:
        if next_method != "__fail__":
            return super().resume_execution(next_method, next_kwargs, context)
        # The job is none the worse for a broken or missing triggerer, and its clocks are stored on it.
        failure = next_kwargs or {}
        cause = "".join(failure.get("traceback") or ()) or failure.get("error")
        self.log.warning("The trigger did not finish, so this worker takes over: %s", cause)
        ti = context["ti"]
        with Session(self._backend()) as session:
            ref = job_ref(session, ti.xcom_pull(ti.task_id, key=JOB_XCOM, map_indexes=ti.map_index), "", None)
            if not session.persist(lambda api: read_job(api, ref)):
                raise JobFailedError(
                    f"{ref} is gone. If it was given up on, the trigger's log says why.",
                    reason=str(Reason.DELETED),
                    job=ref.name,
                )
        return self._run(context, defer=False)

    def on_kill(self) -> None:
        self._killed = True
        if self._session:
            self._session.interrupt()

    def _run(self, context: "Context", *, defer: bool, outcome: "Outcome | None" = None) -> Object:
        """Run one job after another until one ends for good. A trigger has brought the first `outcome`, if any."""
        outcome = outcome or self._run_job(context, defer=defer)
        while replacing := self._to_replace(outcome):
            outcome = self._run_job(context, defer=defer, replacing=replacing)
        return self._finish(context, outcome) if self.wait else outcome.result()

    def _run_job(self, context: "Context", *, defer: bool, replacing: "Outcome | None" = None) -> "Outcome":
        from airflow_trainer_provider._airflow.tab import TabWriter
        from airflow_trainer_provider._cluster.submission import submit
        from airflow_trainer_provider._cluster.wait_types import Outcome

        with spending_no_retries(), Session(self._backend()) as self._session:
            session = self._session
            if self._killed:
                session.interrupt()
            kind, manifest_namespace = self._target()
            claim = claim_for(context, outlives_task=self._outlives_task(kind))
            wanted_namespace = self.namespace or manifest_namespace
            stop = partial(self._stop, session.api, kind, wanted_namespace, claim)
            try:
                namespace = session.namespace(wanted_namespace)
                session.persist(lambda api: self._look_back(api, namespace, claim))
                plan = partial(self._plan, session.api, namespace)
                order = order_of(context, self._arguments(), self._as_written or {})
                submitting = partial(
                    submit, order=order, find_secrets=secrets_in, lost_pods=self._lost_pods()
                )
                job = session.persist(lambda api: submitting(api, kind, namespace, claim, plan, replacing))
                assignment = self._assignment(job)
                context["ti"].xcom_push(JOB_XCOM, {"format": 1, **asdict(assignment.job)})
                TabWriter(claim).submitted(job, is_own_code=self._runs_own_code())
                if not self.wait:
                    return Outcome(assignment.job, "pending")
                patience = defer_after() if defer and not KINDS[kind].ending(job) else math.inf
                waiting = partial(self._wait, session.api, assignment, TabWriter(claim), patience)
                outcome = (patience and session.follow(waiting())) or self._defer(session, assignment, claim)
            except QuotaFullError as error:
                self._wait_for_quota(context, error)
            except AirflowTaskTimeout:
                session.insist(stop())
                raise
            except Interrupted:
                # SIGTERM comes both when the task is ended and when only its worker is.
                # In the first case SIGKILL follows in 5 seconds, so nothing else is done before the stop.
                if (state := session.insist(ask(task_state, claim))) in ENDED | {"restarting"}:
                    session.insist(stop())
                    how = "cleared" if state == "restarting" else f"marked {state}"
                    raise JobFailedError(f"The task was {how}, so its job was stopped.") from None
                self.log.info(
                    "This worker is stopping. The job carries on, and another worker will wait for it."
                )
                _reschedule()
        return outcome

    async def _stop(self, api: Api, kind: str, wanted_namespace: str | None, claim: Claim) -> None:
        from airflow_trainer_provider._cluster.stopping import stop_attempt

        namespace = await namespace_for(api, wanted_namespace)
        for job in await retrying(partial(stop_attempt, api, kind, namespace, claim), api_patience()):
            self.log.info("Deleted %s, as its task has ended.", job)

    def _wait_for_quota(self, context: "Context", error: QuotaFullError) -> NoReturn:
        """Off the worker, whose slot the task that will free the quota may need."""
        waited = context.get("task_reschedule_count", 0) * HANDOVER_SECONDS
        limits = self.queue_timeout, seconds("execution_timeout", self.execution_timeout)
        advice = f"Finished jobs count until they are deleted: run `airflow-trainer gc`, or have it raised.\n{error}"
        if any(limit is not None and waited >= limit for limit in limits):
            raise JobFailedError(
                f"The namespace's quota had no room for the job in time. {advice}",
                reason=str(Reason.NAMESPACE_QUOTA),
            ) from None
        self.log.warning("Waiting for room in the namespace's quota. %s", advice)
        _reschedule()

    def _arguments(self) -> Object:
        """All that decides what the job does."""
        return {name: getattr(self, name) for name in self.template_fields}

    def _lost_pods(self) -> "LostPods | None":
        if self.force_delete_lost_pods:
            return "delete"
        return "leave" if self._is_fenced() else "wait" if self.max_restarts else None

    def _backend(self) -> Backend:
        return Backend.choose(self.backend, self.kubernetes_conn_id)

    def _assignment(self, job: Object) -> "Assignment":
        from airflow_trainer_provider._cluster.wait_types import Assignment
        from airflow_trainer_provider._lifecycle.policy import Limits

        claim = Claim.of(job)  # As stored, since a try that starts over keeps its deadline.
        limits = Limits(
            queue_timeout=self.queue_timeout,
            startup_timeout=self.startup_timeout,
            run_timeout=self.run_timeout,
            deadline=claim.deadline if claim else None,
            max_evictions=self.max_evictions,
            blocked_grace=self.blocked_grace,
            stall_timeout=self.stall_timeout,
            fail_on_nan=self.fail_on_nan,
            max_restarts=self.max_restarts,
            queues=tuple(queues) if len(queues := self._queues()) > 1 else (),
        )
        ranks: list[int] | Literal["all"] = "all" if isinstance(self.log_ranks, str) else list(self.log_ranks)
        return Assignment(JobRef.to(job), limits, claim=claim, log_ranks=ranks)

    def _defer(self, session: Session, assignment: "Assignment", claim: Claim) -> NoReturn:
        from airflow_trainer_provider.triggers import _JobTrigger

        # A task that was ended while it submitted gets no trigger, so nobody else would stop its job.
        if task_state(claim) in ENDED | {"restarting"}:
            raise Interrupted
        deadline = assignment.limits.deadline
        timeout = (
            timedelta(seconds=max(deadline - session.api.now(), 0)) + _TRIGGER_LATENESS if deadline else None
        )
        self.defer(
            trigger=_JobTrigger.of(session.backend, assignment),
            method_name="execute_complete",
            timeout=timeout,
        )

    async def _wait(
        self, api: Api, assignment: "Assignment", writer: "TabWriter", seconds: float
    ) -> "Outcome | None":
        from airflow_trainer_provider._cluster.observer import Observer
        from airflow_trainer_provider._cluster.waiting import Waiter

        observer = Observer(api)
        try:
            return await Waiter(observer, assignment, self.log, writer).wait_for(seconds)
        finally:
            await observer.close()

    def _to_replace(self, outcome: "Outcome") -> "Outcome | None":
        """What the next job inherits, if another is to take this one's place."""
        from airflow_trainer_provider._cluster.prerequisites import FILES_DELETED

        if not outcome.replaceable:
            return None
        if outcome.reason != FILES_DELETED and not outcome.sequel.is_restart:
            self.log.warning(
                "Eviction %d. It is not a failure: the job will start again.", outcome.evictions + 1
            )
        return outcome

    def _finish(self, context: "Context", outcome: "Outcome") -> Object:
        from airflow_trainer_provider._airflow.tab import TabWriter
        from airflow_trainer_provider._airflow.tries import note_usage
        from airflow_trainer_provider._cluster.stopping import claimed_by, delete_job

        claim = claim_for(context)

        def clean_up(_: object = None) -> None:
            if not outcome.error and task_state(claim) not in ENDED:
                return  # A retry is coming, and will take this success.
            with Session(self._backend()) as session:
                if session.run(
                    delete_job(session.api, outcome.job, lambda job: claimed_by(job, claim.attempt))
                ):
                    self.log.info("Deleted %s (cleanup=%r).", outcome.job, self.cleanup)

        # Callbacks run once Airflow has stored the verdict. Any sooner, a crash would make a retry train again.
        if self.cleanup != "never" and not self._outlives_task(outcome.job.kind):
            self.on_success_callback = [*self.on_success_callback, clean_up]
        if self.cleanup == "always":
            self.on_failure_callback = [*self.on_failure_callback, clean_up]
            self.on_retry_callback = [*self.on_retry_callback, clean_up]
        if view := TabWriter(claim).ended(outcome):
            note_usage(claim, view)
        emit(claim, outcome)
        return result_of(outcome)


def _reschedule() -> NoReturn:
    raise AirflowRescheduleException(datetime.now(UTC) + timedelta(seconds=HANDOVER_SECONDS)) from None


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0
