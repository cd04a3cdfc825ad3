"""Jobs for the tests to break. Each pod takes a whole node."""

from airflow.sdk import DAG

from airflow_trainer_provider.operators import TrainJobOperator
from airflow_trainer_provider.pipelines import Pipeline, Site

POD = {"cpu": 2, "memory": "8Gi"}
# No other test trains at this rate, so there is no checkpoint to reuse.
TRAINING = {"global_batch_size": 4, "micro_batch_size": 2, "max_length": 1024, "learning_rate": 9e-3}
# It works until the test says that it may end.
WORK = "echo at work; until [ -e /work/{{ run_id }} ]; do sleep 0.2; done"

with DAG("resilient", params={"model": "", "tools_image": ""}):
    site = Site(
        hardware="cpu",
        resources=POD,
        step_resources=POD,
        queue_name="queue",
        tools_image="{{ params.tools_image }}",
    )
    Pipeline(pvc="trainer-workspace", site=site).train(
        "megatron",
        "{{ params.model }}",
        "sample",
        training=TRAINING | {"max_steps": 120, "checkpoint_every": 40},
        num_nodes=2,
        stall_timeout=20,
        retries=0,
    )

for dag_id, options in {
    "patient": {},
    "forceful": {"max_restarts": 1, "force_delete_lost_pods": True, "kubernetes_conn_id": "forceful"},
}.items():
    with DAG(dag_id, params={"image": ""}):
        TrainJobOperator(
            task_id="train",
            image="{{ params.image }}",
            command=["sh", "-c", WORK],
            num_nodes=2,
            resources_per_node={"cpu": 2},
            pvcs={"/work": "trainer-workspace"},
            queue_name="queue",
            **options,
        )
