"""Sends what a job cost to Airflow's metrics."""

import logging
from datetime import timedelta
from typing import TYPE_CHECKING

from airflow_trainer_provider._cluster.ownership import Claim

if TYPE_CHECKING:
    from airflow_trainer_provider._cluster.wait_types import Outcome

log = logging.getLogger(__name__)


def emit(claim: Claim, outcome: "Outcome") -> None:
    try:
        _emit(claim, outcome)
    except Exception:
        log.warning("The job's metrics could not be sent. The job is not affected.", exc_info=True)


def _emit(claim: Claim, outcome: "Outcome") -> None:
    try:
        from airflow.sdk.observability.stats import Stats
    except ImportError:
        from airflow.stats import Stats

    tags = {
        "dag_id": claim.dag_id,
        "task_id": claim.task_id,
        "kind": outcome.job.kind,
        "queue": outcome.queue or "none",
        "outcome": "failed" if outcome.error else outcome.phase,
    }
    Stats.timing("trainer.queue_time", timedelta(seconds=outcome.queued_seconds), tags=tags)
    Stats.timing("trainer.run_time", timedelta(seconds=outcome.run_seconds), tags=tags)
    counts = {
        "jobs": 1,
        "evictions": outcome.evictions,
        "restarts": outcome.restarts,
        "accelerator_seconds": round(outcome.accelerator_seconds),
        "lost_accelerator_seconds": round(outcome.lost_accelerator_seconds),
    }
    for name, count in counts.items():
        if count:
            Stats.incr(f"trainer.{name}", count, tags=tags)
