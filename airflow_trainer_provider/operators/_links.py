"""The buttons on a task's page. Airflow works them out on the worker, each time that the task leaves it."""

import re
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.sdk import BaseOperatorLink

from airflow_trainer_provider._airflow.compat import conf
from airflow_trainer_provider._airflow.settings import setting
from airflow_trainer_provider._objects import dig

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator


def _task(ti_key: Any) -> dict[str, Any]:
    names = {name: getattr(ti_key, name) for name in ("dag_id", "run_id", "task_id")}
    return names | {"map_index": -1 if ti_key.map_index is None else ti_key.map_index}


def _filled(template: str, values: dict[str, Any]) -> str:
    """Other braces stay, as Grafana's URLs hold JSON."""
    return re.sub(
        r"\{(\w+)\}", lambda m: quote(str(values[m[1]]), safe="") if m[1] in values else m[0], template
    )


class _TrainingLink(BaseOperatorLink):
    name = "Training"

    def get_link(self, operator: "BaseOperator", *, ti_key: Any) -> str:
        task = _task(ti_key)
        mapped = "/mapped/{map_index}" if task["map_index"] >= 0 else ""
        path = _filled(f"/dags/{{dag_id}}/runs/{{run_id}}/tasks/{{task_id}}{mapped}/plugin/training", task)
        return (conf.get("api", "base_url", fallback="") or "").rstrip("/") + path


class _SiteLink(BaseOperatorLink):
    """Leads where the site's configuration says. Airflow shows no button for an empty link."""

    def get_link(self, operator: "BaseOperator", *, ti_key: Any) -> str:
        if not (template := setting(f"{self.name.lower()}_url")):
            return ""
        task = _task(ti_key)
        # Not at the top, where every parse of a DAG would pay for it.
        from airflow_trainer_provider._airflow.task_xcom import TaskXCom
        from airflow_trainer_provider._lifecycle.job_view import MANIFEST_XCOM

        job = dig(TaskXCom(**task).get(MANIFEST_XCOM), "job")
        return _filled(template, task | job) if job else ""


class _MLflowLink(_SiteLink):
    name = "MLflow"


class _GrafanaLink(_SiteLink):
    name = "Grafana"


LINKS = (_TrainingLink(), _MLflowLink(), _GrafanaLink())
