"""Reads the arguments that operators and sensors share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_trainer_provider._airflow.compat import AirflowFailException
from airflow_trainer_provider._airflow.session import Session
from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider._lifecycle.kinds import KINDS
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider.exceptions import InvalidInputError, JobFailedError

if TYPE_CHECKING:
    from airflow_trainer_provider._cluster.wait_types import Outcome

Duration = float | timedelta | None


class FinalJobFailedError(JobFailedError, AirflowFailException):
    """One that no retry could mend, so Airflow makes none."""


def seconds(name: str, duration: Duration) -> float | None:
    if duration is None:
        return None
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < float("inf"):
        raise InvalidInputError(f"{name} is {duration!r}. Give it a timedelta, a number of seconds, or None.")
    return float(value)


def job_ref(session: Session, job: Any, kind: str, namespace: str | None) -> JobRef:
    """`job` is a name, or what the task that submitted it returned."""
    if isinstance(job, Mapping) and job.keys() >= {"kind", "namespace", "name"}:
        ref = JobRef(job["kind"], job["namespace"], job["name"], job.get("uid"))
    elif isinstance(job, str) and job.strip():
        ref = JobRef(kind, session.namespace(namespace), job.strip())
    else:
        raise InvalidInputError(
            f"job is {job!r}. Give it a job's name, or the output of the task that submitted it."
        )
    if ref.kind not in KINDS:
        raise InvalidInputError(f'"{ref.kind}" is no kind of job. Use one of {", ".join(KINDS)}.')
    return ref


def result_of(outcome: "Outcome", *, may_retry: bool = True) -> Object:
    """The task's return value, unless it has to fail."""
    if outcome.error:
        raise (JobFailedError if may_retry and outcome.retryable else FinalJobFailedError)(
            outcome.error,
            reason=outcome.reason and str(outcome.reason),
            cause=outcome.cause and str(outcome.cause),
            job=outcome.job.name,
            node=outcome.node,
            rank=outcome.rank,
            exit_code=outcome.exit_code,
        )
    return outcome.result()


@contextmanager
def spending_no_retries() -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise AirflowFailException(str(error)) from None
