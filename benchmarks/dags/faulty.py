"""The DAG of benchmarks/goodput.py, which gives each release its own arguments."""

import json
import os

from airflow.sdk import DAG

from airflow_trainer_provider.operators import TrainJobOperator

if arguments := os.environ.get("BENCH_FAULTY"):
    with DAG("faulty"):
        TrainJobOperator(task_id="train", **json.loads(arguments))
