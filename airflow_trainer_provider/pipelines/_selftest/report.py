"""The self-test's last task."""

from typing import Any

from airflow.sdk import BaseOperator, Context

from airflow_trainer_provider._airflow.compat import AirflowFailException
from airflow_trainer_provider._airflow.failures import NotesFailures
from airflow_trainer_provider._airflow.task_xcom import TaskXCom
from airflow_trainer_provider._lifecycle.job_view import VIEW_XCOM
from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider.pipelines._selftest.checks import judge


class ReportOperator(NotesFailures, BaseOperator):
    """Logs and returns the table, and fails unless every row is ok."""

    def execute(self, context: Context) -> Object:
        rows = judge(*self._results(context["ti"]))
        width = max(len(row.check) for row in rows)
        for row in rows:
            self.log.info("%s", f"{row.check:<{width}}  {row.result:<7}  {row.detail}")
        if bad := [row for row in rows if row.result == "FAILED"] or [
            row for row in rows if row.result != "ok"
        ]:
            raise AirflowFailException(f"The self-test did not pass. {bad[0].check}: {bad[0].detail}")
        return {"format": 1, "checks": [row._asdict() for row in rows]}

    def _results(self, ti: Any) -> tuple[dict[str, Object], dict[str, str]]:
        prefix = self.task_id.removesuffix("report")
        states = ti.get_task_states(dag_id=ti.dag_id, run_ids=[ti.run_id])[ti.run_id]
        outputs, errors = {}, {}
        for task, state in states.items():
            if task.startswith(prefix) and state == "success":
                outputs[task.removeprefix(prefix)] = dig(ti.xcom_pull(task), "outputs")
            elif task.startswith(prefix) and state == "failed":
                view = TaskXCom(ti.dag_id, ti.run_id, task, -1).get(VIEW_XCOM)
                error = dig(view, "status", "error", default="see its log")
                errors[task.removeprefix(prefix)] = error.partition("\n")[0]
        return outputs, errors
