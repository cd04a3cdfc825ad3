"""Two teams that share a queue with room for one of them. A job fails once /gates has a file of its team's name."""

from airflow.sdk import DAG

from airflow_trainer_provider.operators import TrainJobOperator

for team, owner, nodes in (("team_a", "ana", 2), ("team_b", "<b>bo</b>", 1)):
    with DAG(team, default_args={"owner": owner}):
        TrainJobOperator(
            task_id="train",
            image="shell",
            command=["sh", "-c", f"until [ -e /gates/{team} ]; do sleep 0.3; done; exit 1"],
            pvcs={"/gates": "gates"},
            queue_name="queue",
            num_nodes=nodes,
            resources_per_node={"nvidia.com/gpu": 1},
            deferrable=True,
        )
