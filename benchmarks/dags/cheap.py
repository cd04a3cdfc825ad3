"""The DAGs of benchmarks/running.py and benchmarks/pipeline.py. The first release runs them too."""

import os

from airflow.sdk import DAG, chain

from airflow_trainer_provider.operators import TrainJobOperator

JOB = {"image": "shell", "command": ["true"], "queue_name": "open"}

with DAG("bench"):
    for name in os.environ.get("BENCH_JOBS", "").split():
        TrainJobOperator(task_id=name, **JOB)

with DAG("warm_up"):
    TrainJobOperator(task_id="step_0", deferrable=False, **JOB)

for name, deferrable in {"deferred": True, "on_workers": False}.items():
    with DAG(name):
        steps = range(int(os.environ.get("BENCH_STEPS", 1)))
        chain(*(TrainJobOperator(task_id=f"step_{step}", deferrable=deferrable, **JOB) for step in steps))
