"""Tells the Training tab why a try failed. Airflow itself keeps that only in the log."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import TYPE_CHECKING, Any

from airflow.sdk import get_current_context

from airflow_trainer_provider._airflow.compat import (
    AirflowRescheduleException,
    AirflowSkipException,
    AirflowTaskTimeout,
    DownstreamTasksSkipped,
)
from airflow_trainer_provider._airflow.tasks import claim_for, is_supervised

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator as _Operator
else:
    _Operator = object

_is_inside = ContextVar("_is_inside", default=False)


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def noting(*arguments: Any, **keywords: Any) -> Any:
        if _is_inside.get() or not is_supervised():  # Only what leaves the outermost call fails the try.
            return method(*arguments, **keywords)
        outside = _is_inside.set(True)
        try:
            return method(*arguments, **keywords)
        except (AirflowRescheduleException, AirflowSkipException, DownstreamTasksSkipped):
            raise
        except (Exception, AirflowTaskTimeout) as error:
            from airflow_trainer_provider._airflow.tries import harmless, note_failure

            with harmless():
                note_failure(claim_for(get_current_context()), _described(error))
            raise
        finally:
            _is_inside.reset(outside)

    return noting


def _described(error: BaseException) -> str:
    """Our errors and Airflow's are sentences. Any other needs its type."""
    is_sentence = type(error).__module__.startswith("airflow") and str(error)
    return str(error) if is_sentence else f"{type(error).__name__}: {error}"


class NotesFailures(_Operator):
    """List it first. It also covers whatever a subclass does around its `super().execute`.

    A callback would be too late, as Airflow 3.4 takes no XCom from a try once it has stored the retry.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("execute", "resume_execution", "_do_render_template_fields"):
            if name in vars(cls):
                setattr(cls, name, _noting(vars(cls)[name]))

    @_noting
    def resume_execution(self, *arguments: Any, **keywords: Any) -> Any:
        return super().resume_execution(*arguments, **keywords)

    @_noting
    def _do_render_template_fields(self, *arguments: Any, **keywords: Any) -> None:
        super()._do_render_template_fields(*arguments, **keywords)
