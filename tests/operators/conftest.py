import pytest
from airflow.sdk import DAG

from airflow_trainer_provider._airflow.session import Session
from airflow_trainer_provider._manifests import structure
from airflow_trainer_provider.operators import TrainJobOperator

JOB = {"task_id": "train", "image": "mine", "command": ["python", "train.py"]}


@pytest.fixture
def plan(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__TRAINER__BACKEND", "local")
    monkeypatch.setenv("AIRFLOW__TRAINER__LOCAL_HOME", str(tmp_path / "local"))

    def make(add=TrainJobOperator, *, default_args=None, params=None, **arguments):
        with DAG("dag", default_args=default_args or {}) as dag:
            dag.fileloc = str(tmp_path / "dags/dag.py")
            add(**JOB | arguments)
        [made] = dag.tasks
        make.task = made
        made.render_template_fields({"params": params or {}})
        with Session(made._backend()) as session:
            planned = session.run(made._plan(session.api, "default"))
        [job] = structure.patched_jobs(planned.job, planned.runtime)
        return planned, planned.job["spec"]["trainer"], structure.pod_of(job)

    return make
