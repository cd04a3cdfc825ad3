"""Saves what the Training tab knows of a try, at the moment that Airflow erases it.

Before 3.4, a worker deletes all of a task's XCom when it begins a try, before any listener or method of the
operator hears of that try. The task state store of 3.3 would outlast this, but a trigger cannot write to it,
and only a trigger sees the end of a deferred try that is cleared or marked.
"""

from functools import wraps
from typing import Any

from airflow.sdk.bases.xcom import BaseXCom


def keep_tries() -> None:
    """Call it once, while a DAG is parsed. XCom that is not the tab's is deleted as ever."""
    if not isinstance(method := vars(BaseXCom).get("delete"), classmethod):
        return  # An Airflow that erases in another way must still run the tasks.
    erase = method.__func__

    @wraps(erase)
    def delete(cls: type, key: str, *arguments: Any, **task: Any) -> None:
        if key.startswith("training") and not arguments:  # A worker names every argument.
            from airflow_trainer_provider._airflow.tries import save_from_erasure

            if save_from_erasure(key, task):
                return
        erase(cls, key, *arguments, **task)

    BaseXCom.delete = classmethod(delete)  # type: ignore[method-assign, assignment]
