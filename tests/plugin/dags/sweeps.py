from airflow.sdk import DAG

from airflow_trainer_provider.pipelines import sweep

with DAG("sweep", params={"space": {}}):
    sweep(space="{{ params.space | tojson }}", rounds=4, job={"image": "shell", "command": ["true"]})
