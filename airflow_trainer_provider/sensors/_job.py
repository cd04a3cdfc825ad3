"""Sensors on a job's admission and on its end."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from airflow.sdk import BaseSensorOperator, PokeReturnValue, XComArg

from airflow_trainer_provider._airflow.arguments import (
    Duration,
    job_ref,
    result_of,
    seconds,
    spending_no_retries,
)
from airflow_trainer_provider._airflow.backend import Backend
from airflow_trainer_provider._airflow.session import Session
from airflow_trainer_provider._airflow.settings import deferrable_by_default
from airflow_trainer_provider._cluster.api import UnauthorizedError, UnavailableError
from airflow_trainer_provider._cluster.polling import Poller
from airflow_trainer_provider._cluster.wait_types import Assignment, Outcome
from airflow_trainer_provider._lifecycle.policy import Limits, Until
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider.operators._templating import TextSafeTemplates
from airflow_trainer_provider.triggers import _JobTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context


class _JobSensor(TextSafeTemplates, BaseSensorOperator):
    template_fields: Sequence[str] = ("job", "namespace", "kubernetes_conn_id")
    _until: ClassVar[Until]

    def __init__(
        self,
        *,
        job: str | Mapping[str, Any] | XComArg,
        kind: str = "TrainJob",
        namespace: str | None = None,
        kubernetes_conn_id: str | None = "kubernetes_default",
        backend: Literal["kubernetes", "local"] | None = None,
        deferrable: bool | None = None,
        blocked_grace: Duration = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job = job
        self.kind = kind
        self.namespace = namespace
        self.kubernetes_conn_id = kubernetes_conn_id
        self.backend = backend
        self.deferrable = deferrable_by_default() if deferrable is None else deferrable
        self.blocked_grace = seconds("blocked_grace", blocked_grace)
        self._poller: Poller | None = None

    def execute(self, context: "Context") -> Any:
        if not self.deferrable:
            return super().execute(context)
        if (now := self.poke(context)).is_done:
            return now.xcom_value
        with spending_no_retries(), self._session() as session:
            trigger = _JobTrigger.of(session.backend, self._assignment(session))
        timeout = min(timedelta(seconds=self.timeout), self.execution_timeout or timedelta.max)
        return self.defer(trigger=trigger, method_name="execute_complete", timeout=timeout)

    def execute_complete(self, context: "Context", event: Object) -> Object:
        return _result(Outcome.from_dict(event))

    def poke(self, context: "Context") -> PokeReturnValue:
        with spending_no_retries(), self._session() as session:
            self._poller = self._poller or Poller(self._assignment(session), self.log)
            try:
                outcome = session.run(self._poller.poll(session.api))
            except UnauthorizedError:
                raise
            except UnavailableError as error:
                self.log.warning("%s The next poke will try again.", error)
                outcome = None
        return PokeReturnValue(outcome is not None, outcome and _result(outcome))

    def _session(self) -> Session:
        return Session(Backend.choose(self.backend, self.kubernetes_conn_id))

    def _assignment(self, session: Session) -> Assignment:
        limits = Limits(startup_timeout=None, blocked_grace=self.blocked_grace)
        return Assignment(job_ref(session, self.job, self.kind, self.namespace), limits, self._until)


def _result(outcome: Outcome) -> Object:
    return result_of(outcome, may_retry=False)  # A retry would only look at the same job again.


class KueueAdmissionSensor(_JobSensor):
    """Wait until Kueue admits a job, and fail if it never can.

    :param job: The job's name, or the output of the task that submitted it.
    :param kind: The kind of a job that is given by name.
    :param blocked_grace: How long the job may stay in a state that needs a person.
    """

    _until = "admitted"


class TrainJobSensor(_JobSensor):
    """Wait until a job succeeds, and fail with the cause if it does not. Arguments as for KueueAdmissionSensor."""

    _until = "finished"
