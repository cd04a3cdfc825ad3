"""Gathers what a page shows from XCom, with each task's state to say whether that is still current."""

import json
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import and_, false, or_, select
from sqlalchemy.orm import Session

from airflow_trainer_provider._lifecycle.job_view import FORMAT, MANIFEST_XCOM, VIEW_XCOM
from airflow_trainer_provider._objects import Object, dig

Key = tuple[str, int]


def task_view(dag_id: str, run_id: str, task_id: str, map_index: int) -> Object:
    with create_session() as session:
        run, keys = Run(session, dag_id, run_id), [(task_id, map_index)]
        job = next(iter(run.jobs(keys)), None)
        manifests = [value_of(row) for row in run.xcoms(MANIFEST_XCOM, partial(_among, keys))]
    return {"now": time.time(), "job": job, "manifest": dig(next(iter(manifests), None), "yaml")}


class Run:
    def __init__(self, session: Session, dag_id: str, run_id: str) -> None:
        self._session, self._dag_id, self._run_id = session, dag_id, run_id

    def xcoms(self, key: str, which: Callable[[Any], Any]) -> list[Any]:
        query, xcom = self._xcom_query(key)
        columns = xcom.task_id, xcom.map_index, xcom.value, xcom.timestamp
        return list(self._session.execute(query.with_only_columns(*columns).where(which(xcom))))

    def job_keys(self) -> list[Key]:
        query, xcom = self._xcom_query(VIEW_XCOM)
        rows = self._session.execute(query.with_only_columns(xcom.task_id, xcom.map_index))
        return [(task_id, map_index) for task_id, map_index in rows]

    def jobs(self, keys: list[Key]) -> list[Object]:
        views = {(row.task_id, row.map_index): row for row in self.xcoms(VIEW_XCOM, partial(_among, keys))}
        # By the model's attributes, which outlast its columns' names and leave out earlier tries.
        ti = TaskInstance
        index, label = ti.map_index.label("map_index"), ti._rendered_map_index.label("label")
        query = (
            select(ti.task_id, index, label, ti.id, ti.state)
            .where(ti.dag_id == self._dag_id, ti.run_id == self._run_id, _among(keys, ti))
            .order_by(ti.start_date, ti.task_id, index)
        )
        return [
            _job(task, views.get((task.task_id, task.map_index))) for task in self._session.execute(query)
        ]

    def _xcom_query(self, key: str) -> tuple[Any, Any]:
        """Airflow's own query, newest first, and what it selects. Only it knows where XCom is stored."""
        query = XComModel.get_many(dag_ids=self._dag_id, run_id=self._run_id, key=key)
        return query, query.column_descriptions[0]["entity"]


def _among(keys: Iterable[Key], model: Any) -> Any:
    return or_(false(), *(and_(model.task_id == task, model.map_index == index) for task, index in keys))


def _job(task: Any, xcom: Any) -> Object:
    stored = value_of(xcom) if xcom else None
    # Any task may use this key for something of its own.
    is_view = dig(stored, "format") == FORMAT and dig(stored, "status", "job") is not None
    return {
        "task_id": task.task_id,
        "map_index": task.map_index,
        "label": task.label,
        "task_state": task.state,
        "view": stored if is_view else None,
        "earlier_try": is_view and dig(stored, "attempt") != str(task.id),
        "written_at": xcom.timestamp.timestamp() if xcom else None,
    }


def value_of(row: Any) -> Any:
    if not isinstance(row.value, str):
        return row.value
    with suppress(ValueError):
        return json.loads(row.value)
    with suppress(Exception):  # A custom backend keeps only a reference here.
        from airflow.sdk.execution_time.xcom import XCom

        return XCom.deserialize_value(row)
    return None
