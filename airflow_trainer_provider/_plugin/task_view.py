"""What a task's page shows: its present try, and the earlier ones."""

import time

from airflow.utils.session import create_session

from airflow_trainer_provider._lifecycle.job_view import MANIFEST_XCOM
from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._plugin.earlier_tries import earlier_tries
from airflow_trainer_provider._plugin.reuse import reused
from airflow_trainer_provider._plugin.views import Run


def task_view(dag_id: str, run_id: str, task_id: str, map_index: int) -> Object:
    with create_session() as session:
        run, key = Run(session, dag_id, run_id), (task_id, map_index)
        job = next(iter(run.jobs([key])), None)
        manifest = run.value(key, MANIFEST_XCOM)
        return {
            "now": time.time(),
            "job": job,
            "tries": earlier_tries(run, key),
            "reused": reused(run, key) if job else None,
            "manifest": dig(manifest, "yaml"),
            "is_own_code": dig(manifest, "is_own_code", default=True),
        }
