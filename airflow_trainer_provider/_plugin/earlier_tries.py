"""A task's earlier tries: what Airflow knows of each, with the view and the failure that are kept of it."""

import inspect
from functools import partial
from typing import Any

from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from sqlalchemy import select

from airflow_trainer_provider._lifecycle.job_view import VIEW_XCOM
from airflow_trainer_provider._lifecycle.tries import (
    FAILURE_XCOM,
    MAX_KEPT,
    TRIES_XCOM,
    is_failure,
    is_view,
    tries_in,
)
from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._plugin.views import Key, Run, among, as_ended, epoch

# Since 3.4, an earlier try is a task instance like any other, and keeps its XCom.
KEEPS_EVERY_TRY = "try_number" in inspect.signature(XComModel.get_many).parameters


def earlier_tries(run: Run, key: Key) -> list[Object]:
    """The last few, oldest first. Airflow knows of each, also of one that left nothing of ours."""
    present = next(iter(run.tasks(partial(among, [key]))), None)
    if not present or not (rows := _history(run, key, present)):
        return []
    kept, tries = _kept_tries(run, key, [row.try_number for row in rows]), []
    for row, following in zip(rows, [*rows[1:], present], strict=True):
        view, failure = (dig(kept, str(row.id), part) for part in ("view", "failure"))
        tries.append(
            {
                "attempt": str(row.id),
                "try_number": row.try_number,
                "task_state": row.state,
                "view": view and as_ended(view, row.state, failure),
                "failure": failure,
                "cleared": following.max_tries != row.max_tries,
                "ended_at": epoch(row.end_date),
            }
        )
    return tries


def _history(run: Run, key: Key, present: Any) -> list[Any]:
    model: Any
    if KEEPS_EVERY_TRY:
        model, attempt = TaskInstance, TaskInstance.id
    else:
        from airflow.models.taskinstancehistory import TaskInstanceHistory

        model, attempt = TaskInstanceHistory, TaskInstanceHistory.task_instance_id
    query = (
        select(attempt.label("id"), model.try_number, model.max_tries, model.state, model.end_date)
        .where(model.dag_id == run.dag_id, model.run_id == run.run_id, among([key], model))
        .where(attempt != present.id, model.try_number > 0)  # A task can be cleared before it has ever run.
        .order_by(model.try_number.desc())
        .limit(MAX_KEPT)
        .execution_options(include_all_attempts=True)
    )
    return list(run.session.execute(query))[::-1]


def _kept_tries(run: Run, key: Key, numbers: list[int]) -> dict[str, Object]:
    """By attempt, each with its `view`, its `failure` or both. They include the tries with these numbers."""
    kept = {each["attempt"]: each for each in tries_in(run.value(key, TRIES_XCOM))}
    for choice in [{"try_number": number} for number in numbers] if KEEPS_EVERY_TRY else [{}]:
        if is_view(view := run.value(key, VIEW_XCOM, **choice)):
            kept.setdefault(view.get("attempt"), {})["view"] = view
        if is_failure(failure := run.value(key, FAILURE_XCOM, **choice)):
            kept.setdefault(failure["attempt"], {})["failure"] = failure["error"]
    return kept
