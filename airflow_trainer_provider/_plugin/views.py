"""Reads a run's tasks and XCom for the pages, with each task's state to say whether a view is still current."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from sqlalchemy import and_, false, or_, select
from sqlalchemy.orm import Session

from airflow_trainer_provider._lifecycle.job_view import VIEW_XCOM
from airflow_trainer_provider._lifecycle.tries import FAILURE_XCOM, is_failure, is_view
from airflow_trainer_provider._objects import Object, dig

Key = tuple[str, int]

_FAILED = ("failed", "up_for_retry")


class Run:
    def __init__(self, session: Session, dag_id: str, run_id: str) -> None:
        self.session, self.dag_id, self.run_id = session, dag_id, run_id

    def xcoms(self, key: str, which: Callable[[Any], Any], **choice: Any) -> list[Any]:
        """`choice` goes to Airflow's query."""
        query, xcom = self._xcom_query(key, **choice)
        columns = xcom.task_id, xcom.map_index, xcom.value, xcom.timestamp
        return list(self.session.execute(query.with_only_columns(*columns).where(which(xcom))))

    def value(self, task: Key, key: str, **choice: Any) -> Any:
        return next(map(value_of, self.xcoms(key, partial(among, [task]), **choice)), None)

    def tasks(self, which: Callable[[Any], Any]) -> list[Any]:
        # By the model's attributes, which outlast its columns' names and leave out earlier tries.
        ti = TaskInstance
        index, label = ti.map_index.label("map_index"), ti._rendered_map_index.label("label")
        query = (
            select(ti.task_id, index, label, ti.id, ti.state, ti.operator)
            .add_columns(ti.try_number, ti.max_tries, ti.end_date)
            .where(ti.dag_id == self.dag_id, ti.run_id == self.run_id, which(ti))
            .order_by(ti.start_date, ti.task_id, index)
        )
        return list(self.session.execute(query))

    def job_keys(self) -> list[Key]:
        query, xcom = self._xcom_query(VIEW_XCOM)
        rows = self.session.execute(query.with_only_columns(xcom.task_id, xcom.map_index))
        return [(task_id, map_index) for task_id, map_index in rows]

    def jobs(self, keys: list[Key]) -> list[Object]:
        which = partial(among, keys)
        views, failures = (
            {(row.task_id, row.map_index): row for row in self.xcoms(key, which)}
            for key in (VIEW_XCOM, FAILURE_XCOM)
        )
        tasks = {(task.task_id, task.map_index): task for task in self.tasks(which)}
        return [_job(task, views.get(key), failures.get(key)) for key, task in tasks.items()]

    def _xcom_query(self, key: str, **choice: Any) -> tuple[Any, Any]:
        """Airflow's own query, newest first, and what it selects. Only it knows where XCom is stored."""
        query = XComModel.get_many(dag_ids=self.dag_id, run_id=self.run_id, key=key, **choice)
        return query, query.column_descriptions[0]["entity"]


def among(keys: Iterable[Key], model: Any) -> Any:
    return or_(false(), *(and_(model.task_id == task, model.map_index == index) for task, index in keys))


def value_of(row: Any) -> Any:
    if not isinstance(row.value, str):
        return row.value
    with suppress(ValueError):
        return json.loads(row.value)
    with suppress(Exception):  # A custom backend keeps only a reference here.
        from airflow.sdk.execution_time.xcom import XCom

        return XCom.deserialize_value(row)
    return None


def epoch(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def as_ended(view: Object, task_state: str | None, failure: str | None) -> Object:
    """A job's view with its task's last word, as a task can fail after its job has succeeded."""
    status = view["status"]
    if task_state not in _FAILED or status["phase"] not in ("succeeded", "failed"):
        return view
    unexplained = "The job succeeded, and then the task failed. See its log."
    error = failure or (status.get("error") if status["phase"] == "failed" else unexplained)
    return view | {"status": status | {"phase": "failed", "error": error}}


def _job(task: Any, view_row: Any, failure_row: Any) -> Object:
    view, noted = (value_of(row) if row else None for row in (view_row, failure_row))
    view = view if is_view(view) else None
    # Until a task's next try begins, its XCom is still that of the last.
    is_earlier = view is not None and view.get("attempt") != str(task.id)
    failure = dig(noted, "error") if is_failure(noted) and dig(noted, "attempt") == str(task.id) else None
    return {
        "task_id": task.task_id,
        "map_index": task.map_index,
        "label": task.label,
        "task_state": task.state,
        "try_number": task.try_number,
        "view": as_ended(view, task.state, failure) if view and not is_earlier else view,
        "failure": failure,
        "earlier_try": is_earlier,
        "written_at": epoch(view_row and view_row.timestamp),
        "ended_at": None if is_earlier else epoch(task.end_date),
    }
