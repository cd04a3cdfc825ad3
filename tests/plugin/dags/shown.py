from airflow.sdk import DAG, Param, task

from airflow_trainer_provider._steps.engines.megatron import MEGATRON_IMAGE
from airflow_trainer_provider.operators import TrainJobOperator

# It takes as many steps as the file /gates/steps allows.
PACED = """
step=0
while [ $step -lt $TOTAL ]; do
  until [ $step -lt "`cat /gates/steps`" ] 2>/dev/null; do sleep 0.3; done
  step=$((step + 1))
  echo '{"airflow_trainer": 1, "step": '$step', "total": '$TOTAL', "loss": '$((9000 / (step + 2)))'e-3}'
done
"""

with DAG("paced", params={"steps": Param(5, type="integer", minimum=1)}):
    TrainJobOperator(
        task_id="train",
        image="shell",
        command=["sh", "-c", PACED],
        env={"TOTAL": "{{ params.steps }}", "API_KEY": "hunter2-hunter2"},
        pvcs={"/gates": "gates"},
        queue_name="queue",
        num_nodes=2,
        resources_per_node={"nvidia.com/gpu": 1},
        deferrable=True,
    )

with DAG("function"):

    @task.trainjob(
        image=MEGATRON_IMAGE, num_nodes=2, num_proc_per_node=1, queue_name="queue", deferrable=True
    )
    def train(factor, run):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        total = torch.tensor(factor * (dist.get_rank() + 1))
        dist.all_reduce(total)
        rank = dist.get_rank()
        dist.destroy_process_group()
        return {"total": total, "rank": rank, "run": run}

    train.partial(run="{{ run_id }} $(HOME)").expand(factor=[5])

with DAG("crowd"):
    paced = {
        "image": "shell",
        "command": ["sh", "-c", PACED],
        "pvcs": {"/gates": "gates"},
        "deferrable": True,
    }
    TrainJobOperator.partial(task_id="train", **paced).expand(env=[{"TOTAL": 4}, {"TOTAL": 5}])
    TrainJobOperator(task_id="endless", env={"TOTAL": 100}, **paced)
