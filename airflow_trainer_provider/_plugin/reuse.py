"""Finds the training whose checkpoint a step has reused, so that the step keeps its curve.

It looks only in the same DAG, as that is all that the page's reader is known to have the right to.
"""

import math
from functools import partial
from typing import Any

from airflow.models.xcom import XComModel

from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._plugin.earlier_tries import earlier_tries
from airflow_trainer_provider._plugin.steps import (
    RESULT_XCOM,
    DoneStep,
    done_steps,
    may_reuse,
    outputs_in,
)
from airflow_trainer_provider._plugin.views import Key, Run, among, value_of

_RESULTS_SEARCHED = 1000


def reused(run: Run, key: Key) -> Object | None:
    """None unless the task is a pipeline's step that found its output already made."""
    tasks = [task for task in run.tasks(partial(among, [key])) if may_reuse(task)]
    step = next((each for each in done_steps(run, tasks) if each.is_reused), None)
    return reuse_of(run, step) if step else None


def reuse_of(run: Run, step: DoneStep) -> Object:
    text, training, run_id = _what_was_reused(step), None, None
    if step.kind == "checkpoints":
        origin, key = origins(run, step.key[0]).get(str(step.path), (run.run_id, step.key))
        training = _training(Run(run.session, run.dag_id, origin), key, step.outputs)
        if not training:
            text += " No earlier run of this DAG has its curve."
        elif origin == run.run_id:
            text += " An earlier try trained it, and this is its curve."
        else:
            text, run_id = f"{text} The run {origin} trained it, and this is its curve.", origin
    return {"text": text, "training": training, "run_id": run_id}


def _what_was_reused(step: DoneStep) -> str:
    if step.kind == "publications":
        return f"Nothing was sent, as {step.outputs['destination']} held this model already."
    what = f"pvc://{step.path}" if step.path else "its earlier result"
    return f"This step reused {what}, as its inputs had not changed."


def origins(run: Run, task_id: str) -> dict[str, tuple[str, Key]]:
    """For each checkpoint's path, the run and the task that made it last.

    Failing that, the first to reuse it, whose earlier try may have made it.
    """
    query = XComModel.get_many(
        dag_ids=run.dag_id, run_id=run.run_id, task_ids=task_id, key=RESULT_XCOM, include_prior_dates=True
    )
    xcom: Any = query.column_descriptions[0]["entity"]
    query = query.with_only_columns(xcom.run_id, xcom.map_index, xcom.value).order_by(None)
    rows = run.session.execute(query.order_by(xcom.timestamp.desc()).limit(_RESULTS_SEARCHED)).all()
    found: dict[str, tuple[str, Key]] = {}
    for row in reversed(rows):
        outputs = outputs_in(value_of(row))
        if (path := str(outputs.get("path"))) not in found or not outputs.get("cached"):
            found[path] = row.run_id, (task_id, row.map_index)
    return found


def _training(run: Run, key: Key, checkpoint: Object) -> Object | None:
    """That of the task's latest try with a curve."""
    present, earlier = (
        [dig(each, "view", "training") for each in tries]
        for tries in (run.jobs([key]), earlier_tries(run, key))
    )
    candidates = [*present, *(each for each in reversed(earlier) if _ended_as(each, checkpoint))]
    return next((each for each in candidates if dig(each, "curves", "loss")), None)


def _ended_as(training: Object | None, checkpoint: Object) -> bool:
    """An earlier try may have trained something else. An engine's checkpoint can tell, as it has the last loss."""
    if "resumed_from" not in checkpoint or not isinstance(loss := checkpoint.get("loss"), float):
        return True
    return math.isclose(dig(training, "metrics", "loss", default=math.nan), loss, abs_tol=1e-4)
