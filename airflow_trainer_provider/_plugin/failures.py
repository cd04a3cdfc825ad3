"""Why a run has failed: its failed tasks, with the cause that each has left."""

from typing import Any

from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._plugin.steps import is_trial, named
from airflow_trainer_provider._plugin.views import Run

_TASKS_READ = 20
_CAUSES_SHOWN = 4


def failures(run: Run, tasks: list[Any]) -> Object:
    """`tasks` come latest first, and causes earliest first. A sweep goes on without a trial, and tells of it itself."""
    failed = {
        (task.task_id, task.map_index): task
        for task in reversed(tasks)
        if task.state == "failed" and not is_trial(task)
    }
    first = list(failed)[:_TASKS_READ]
    jobs = {(job["task_id"], job["map_index"]): job for job in run.jobs(first)}
    causes: dict[str, Object] = {}
    for key in first:
        task, job = failed[key], jobs[key]
        view = None if job["earlier_try"] else job["view"]
        error = job["failure"] or dig(view, "status", "error")
        # A mistake in the form fails each of a pipeline's first tasks alike.
        cause = causes.setdefault(error or task.task_id, {"error": error, "tasks": []})
        cause["tasks"].append(named(task) | {"has_job": view is not None})
    shown = list(causes.values())[:_CAUSES_SHOWN]
    return {"causes": shown, "others": len(failed) - sum(len(cause["tasks"]) for cause in shown)}
