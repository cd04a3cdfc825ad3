"""What a run's page shows."""

import time
from typing import Any

from airflow.utils.session import create_session

from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._plugin.views import Key, Run, value_of

_LEADERBOARD_XCOM = "leaderboard"
_MAX_JOBS = 60
_MAX_TRIALS_DRAWN = 12


def run_view(dag_id: str, run_id: str) -> Object:
    """A run may have thousands of jobs. It shows those of the best trials, and those last heard of."""
    with create_session() as session:
        run = Run(session, dag_id, run_id)
        rows = run.xcoms(_LEADERBOARD_XCOM, lambda xcom: xcom.task_id.endswith("leaderboard"))
        boards = [board | {"task_id": row.task_id} for row in rows if _is_board(board := value_of(row))]
        best = [key for board in boards for key in _tasks_of(board["trials"][:_MAX_TRIALS_DRAWN])]
        latest = run.job_keys()
        jobs = run.jobs(list(dict.fromkeys(best[: 4 * _MAX_JOBS] + latest[:_MAX_JOBS])))
    for job in jobs:
        dig(job, "view", "status", default={}).pop("pods", None)
    return {
        "now": time.time(),
        "leaderboards": boards,
        "trials_drawn": _MAX_TRIALS_DRAWN,
        "jobs": [job for job in jobs if job["view"]],
        "job_count": len(latest),
    }


def _is_board(value: Any) -> bool:
    return dig(value, "format") == 1 and isinstance(dig(value, "trials"), list)


def _tasks_of(trials: list[Any]) -> list[Key]:
    tasks = (task for trial in trials for task in dig(trial, "tasks", default=()))
    return [(str(dig(task, "task_id")), int(dig(task, "map_index", default=-1))) for task in tasks]
