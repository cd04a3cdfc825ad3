"""Reads from Airflow's database what the fleet page and a run's cost add up.

It takes the same few queries for any number of tasks, and no curve leaves the database. Any task may use our
XCom keys for something of its own, so what cannot be read is left out.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from typing import Annotated, Any

from airflow.jobs.job import Job as AirflowJob
from airflow.models.dag import DagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import Trigger
from airflow.models.xcom import XComModel
from pydantic import Field
from sqlalchemy import and_, or_, select, true
from sqlalchemy.orm import Session, aliased

from airflow_trainer_provider._lifecycle.job_view import VIEW_XCOM
from airflow_trainer_provider._lifecycle.tries import USAGE_XCOM, counted, tries_in, usage_of
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._plugin.earlier_tries import KEEPS_EVERY_TRY
from airflow_trainer_provider._stored import load

# A task in any other state has left its job, whatever that was last seen to do.
_WAITS_FOR_ITS_JOB = ("scheduled", "queued", "running", "deferred", "up_for_reschedule")
_UNWATCHED_SECONDS = 60.0  # Workers and triggerers send a heartbeat every 5.
_COORDINATES = ("dag_id", "run_id", "task_id", "map_index")
# From 3.4 each try keeps its own task instance and XCom, which a query sees only if it asks.
_EVERY_TRY = {"include_all_attempts": True}

_unless_unreadable = partial(suppress, AttributeError, LookupError, TypeError, ValueError)
# Bounded, so that one task's number cannot make everybody's sums infinite.
_Amount = Annotated[float, Field(ge=0, lt=1e15)]
_Count = Annotated[int, Field(ge=0, lt=10**9)]


@dataclass(frozen=True)
class Status:
    phase: str
    clock: str | None
    since: _Amount
    queued_seconds: _Amount
    run_seconds: _Amount
    reason: str | None = None
    blocked: bool = False
    queue: str | None = None
    position: tuple[int, int] | None = None
    accelerators: _Count = 0
    asked: _Count = 0


@dataclass(frozen=True)
class LiveJob:
    task: Object
    attempt: str
    status: Status
    known_until: float  # Now, unless whoever watched the job has gone.


@dataclass(frozen=True)
class Usage:
    """One try's accelerator-seconds from `began` until `at`, and the `accelerators` that still ran then."""

    attempt: str
    queue: str | None
    began: _Amount
    at: _Amount
    used: _Amount
    lost: _Amount
    accelerators: _Count
    unrecorded: bool = False  # An earlier release ran it, so both amounts may be too low.


def owners_by_dag(session: Session) -> dict[str, str | None]:
    """Of the DAGs that have had a job."""
    with_jobs = select(XComModel.dag_id).where(XComModel.key.in_((VIEW_XCOM, USAGE_XCOM)))
    query = select(DagModel.dag_id, DagModel.owners).where(DagModel.dag_id.in_(with_jobs))
    return {
        dag_id: ", ".join(sorted(owners.split(", "))) if owners else None
        for dag_id, owners in session.execute(query.execution_options(**_EVERY_TRY))
    }


def live_jobs(
    session: Session, dag_ids: Collection[str], now: float, run_id: str | None = None
) -> Iterator[LiveJob]:
    """A job is written down only when it changes, so its watcher's heartbeat says whether that still holds."""
    ti = TaskInstance
    view, query = _xcoms(VIEW_XCOM, dag_ids, run_id)
    query = (
        query.add_columns(ti._rendered_map_index.label("label"), *_without_curves(view))
        .add_columns(view.timestamp, ti.last_heartbeat_at, AirflowJob.latest_heartbeat)
        .outerjoin(Trigger, Trigger.id == ti.trigger_id)
        .outerjoin(AirflowJob, AirflowJob.id == Trigger.triggerer_id)
        .where(ti.state.in_(_WAITS_FOR_ITS_JOB))
    )
    for row in session.execute(query):
        heard = max(filter(None, (row.timestamp, row.last_heartbeat_at, row.latest_heartbeat))).timestamp()
        task = {name: getattr(row, name) for name in (*_COORDINATES, "label")}
        with _unless_unreadable():
            status = load(Status, row.status)
            if row.attempt == str(row.id) and status.phase not in ("succeeded", "failed"):
                yield LiveJob(task, row.attempt, status, heard if now - heard > _UNWATCHED_SECONDS else now)


def usage(
    session: Session, dag_ids: Collection[str], since: float, run_id: str | None = None
) -> Iterator[tuple[str, Usage, float | None]]:
    """Each try that may have run after `since`, with its DAG and the time at which Airflow ended it."""
    start = datetime.fromtimestamp(since, UTC)
    ends = _ends_of_earlier_tries(session, dag_ids, run_id, start)

    def recent(xcom: Any, query: Any) -> Any:
        ti = TaskInstance
        is_recent = or_(xcom.timestamp >= start, ti.end_date >= start, ti.state.in_(_WAITS_FOR_ITS_JOB))
        query = query.add_columns(ti.end_date).where(is_recent).execution_options(**_EVERY_TRY)
        # A few at a time. Thousands held at once would have Python's collector walk all of Airflow's heap.
        return session.execute(query).yield_per(100)

    def checked(dag_id: str, of_task: list[Object]) -> Iterator[tuple[str, Usage, float | None]]:
        with _unless_unreadable():
            for each in [load(Usage, entry) for entry in counted(of_task)]:
                end = ends.get(each.attempt)
                yield dag_id, each, end.timestamp() if end else None

    # Unpacking a view costs the database far more, so that is only for tasks with no summary as new as it.
    summary, summaries = _xcoms(USAGE_XCOM, dag_ids, run_id)
    view, views = _xcoms(VIEW_XCOM, dag_ids, run_id)
    summed_up = and_(_belongs(summary), summary.key == USAGE_XCOM, summary.timestamp >= view.timestamp)
    views = views.add_columns(*_without_curves(view)).where(~select(summary.key).where(summed_up).exists())
    shown: dict[tuple[Any, ...], list[Object]] = defaultdict(list)
    for *task, attempt, shown_attempt, status, end in recent(view, views):
        ends[str(attempt)] = end
        with _unless_unreadable():
            shown[tuple(task)].append(usage_of({"attempt": shown_attempt, "status": status}))

    rows = recent(summary, summaries.add_columns(summary.value).order_by(*_COORDINATES))
    for task, of_task in groupby(rows, key=lambda row: row[: len(_COORDINATES)]):
        entries = []
        for *_, attempt, stored, end in of_task:
            ends[str(attempt)] = end
            entries += tries_in(stored)
        yield from checked(task[0], entries + shown.pop(task, []))
    for (dag_id, *_), entries in shown.items():
        yield from checked(dag_id, entries)


def _xcoms(key: str, dag_ids: Collection[str], run_id: str | None) -> tuple[Any, Any]:
    """The XCom of that key, and a query that joins it to its task's coordinates and id."""
    ti, xcom = TaskInstance, aliased(XComModel)
    coordinates = (getattr(ti, name).label(name) for name in _COORDINATES)
    query = select(*coordinates, ti.id).join_from(ti, xcom, _belongs(xcom))
    return xcom, query.where(xcom.key == key, _within(ti, dag_ids, run_id))


def _within(model: Any, dag_ids: Collection[str], run_id: str | None) -> Any:
    return and_(model.dag_id.in_(dag_ids), true() if run_id is None else model.run_id == run_id)


def _belongs(xcom: Any) -> Any:
    if KEEPS_EVERY_TRY:
        return xcom.task_instance_id == TaskInstance.id
    return and_(*(getattr(xcom, name) == getattr(TaskInstance, name) for name in _COORDINATES))


def _without_curves(view: Any) -> list[Any]:
    return [view.value[part].label(part) for part in ("attempt", "status")]


def _ends_of_earlier_tries(
    session: Session, dag_ids: Collection[str], run_id: str | None, start: datetime
) -> dict[str, datetime | None]:
    if KEEPS_EVERY_TRY:
        return {}
    from airflow.models.taskinstancehistory import TaskInstanceHistory as Earlier

    query = select(Earlier.task_instance_id, Earlier.end_date)
    rows = session.execute(query.where(_within(Earlier, dag_ids, run_id), Earlier.end_date >= start))
    return {str(attempt): end for attempt, end in rows}
