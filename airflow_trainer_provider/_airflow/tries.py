"""Writes the XCom that tells of a task's tries. These calls block, and no fault in them fails a task."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_trainer_provider._airflow.secrets import masked
from airflow_trainer_provider._airflow.task_xcom import TaskXCom
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._lifecycle.job_view import FORMAT, VIEW_XCOM, clipped
from airflow_trainer_provider._lifecycle.tries import (
    FAILURE_XCOM,
    TRIES_XCOM,
    USAGE_XCOM,
    holds_tries,
    is_failure,
    is_view,
    tries_in,
    with_try,
    with_usage,
)
from airflow_trainer_provider._objects import Object

log = logging.getLogger(__name__)


@contextmanager
def harmless() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.warning("The Training tab may miss a try. The task is not affected.", exc_info=True)


def note_failure(claim: Claim, error: str) -> None:
    with harmless():
        failure = {"format": FORMAT, "attempt": claim.attempt, "error": clipped(masked(error))}
        TaskXCom.of(claim).put(FAILURE_XCOM, failure)


def note_usage(claim: Claim, view: Object) -> None:
    with harmless():
        xcom = TaskXCom.of(claim)
        xcom.put(USAGE_XCOM, with_usage(xcom.get(USAGE_XCOM) if claim.try_number > 1 else None, view))


def save_from_erasure(key: str, task: Object) -> bool:
    """Copy what is about to be erased to the keys that are spared. Says whether `key` is one of those."""
    with harmless():
        xcom = TaskXCom(**task)
        if key in (TRIES_XCOM, USAGE_XCOM):
            return holds_tries(xcom.get(key))
        if key == VIEW_XCOM and is_view(view := xcom.get(key)):
            view["status"].pop("pods", None)
            xcom.put(TRIES_XCOM, with_try(xcom.get(TRIES_XCOM), view["attempt"], view=view))
            xcom.put(USAGE_XCOM, with_usage(xcom.get(USAGE_XCOM), view))
        if key == FAILURE_XCOM and is_failure(failure := xcom.get(key)):
            xcom.put(TRIES_XCOM, with_try(xcom.get(TRIES_XCOM), failure["attempt"], failure=failure["error"]))
    return False


def restore_view(claim: Claim) -> None:
    """Airflow also erases the XCom of a try that only moves to another worker."""
    with harmless():
        xcom = TaskXCom.of(claim)
        for kept in tries_in(xcom.get(TRIES_XCOM)):
            if kept["attempt"] == claim.attempt and "view" in kept:
                others = [each for each in tries_in(xcom.get(USAGE_XCOM)) if each["attempt"] != claim.attempt]
                xcom.put(USAGE_XCOM, {"format": FORMAT, "tries": others})
                xcom.put(VIEW_XCOM, kept["view"])  # Last, as the fleet page passes over a view that is older.
