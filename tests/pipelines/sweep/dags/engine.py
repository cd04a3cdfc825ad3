"""Six LlamaFactory trials, halved once."""

from airflow.sdk import DAG

from airflow_trainer_provider.pipelines import Site, sweep

with DAG("engine", params={"model": "model"}):
    sweep(
        space={"learning_rate": [1e-4, 3e-3, 1e-2], "lora_rank": [2, 8]},
        rungs=[2],
        max_in_flight=3,
        finetune={
            "engine": "llamafactory",
            "model": "pvc://{{ params.model }}",
            "dataset": "sample",
            "validation_split": 0.2,
            "evaluation_rows": 8,
            "pvc": "work",
            "training": {"max_steps": 8, "global_batch_size": 2, "micro_batch_size": 2, "max_length": 256},
            "site": Site(hardware="cpu", queue_name="queue", env={"OMP_NUM_THREADS": "1"}),
        },
    )
