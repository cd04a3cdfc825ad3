"""Bare commands that fail in their first start, as a user's do. Each task tells its callback's findings in a file."""

import json
import os
from pathlib import Path

from airflow.sdk import DAG

from airflow_trainer_provider.operators import TrainJobOperator
from airflow_trainer_provider.sensors import TrainJobSensor
from tests.support.jobs import CLAIM

NETWORK = "torch.distributed.DistNetworkError: Connection reset by peer"
NAN = "{'loss': nan, 'grad_norm': nan, 'learning_rate': 1e-05, 'epoch': 0.5}"
REFUSAL = (
    """echo '{"format": 1, "error": "No such column.", "bad_input": true}' > "$AIRFLOW_TRAINER_RESULT" """
)
# Its second start repeats the first one's two steps, and then takes a third.
ONCE = """
for step in 1 2 3; do
  if [ $start = 1 ] && [ $step = 3 ]; then echo "$NETWORK"; exit 1; fi
  echo '{"airflow_trainer": 1, "step": '$step', "total": 3, "loss": 1}'; sleep 1
done
"""


def note_error(context):
    error = context["exception"]
    noted = {"text": str(error), "try_number": context["ti"].try_number, **vars(error)}
    Path(os.environ["AIRFLOW_HOME"], f"{context['run_id']}.{context['ti'].task_id}").write_text(
        json.dumps(noted)
    )


def job(task_id, script, **arguments):
    """`script` finds in $start how often its task has started."""
    counting = "echo started >> /gates/$GATE.starts; start=`wc -l < /gates/$GATE.starts`\n"
    usual = {
        "image": "shell",
        "command": ["sh", "-c", counting + script],
        "env": {"GATE": f"{{{{ run_id }}}}.{task_id}", "NETWORK": NETWORK, "NAN": NAN},
        "pvcs": {"/gates": CLAIM},
        "queue_name": "queue",
        "resources_per_node": {"nvidia.com/gpu": 2},
    }
    return TrainJobOperator(task_id=task_id, **usual | arguments)


with DAG("restarts", default_args={"on_failure_callback": note_error}):
    job("network", ONCE, max_restarts=2, deferrable=True, cleanup="never")
    job("local", ONCE, max_restarts=2, backend="local")
    program = job("program", "python3 -c '1 / 0'", max_restarts=2)
    program >> TrainJobSensor(
        task_id="sensor",
        job="{{ ti.xcom_pull('program', key='job').name }}",
        trigger_rule="all_done",
        retries=1,
    )
    job("refused", f"{REFUSAL}; exit 2", max_restarts=2, retries=1, deferrable=True)
    job("nan_fails", 'echo "$NAN"; exec sleep 600', fail_on_nan=True, max_restarts=2)
    job("nan_warns", 'echo "$NAN"; sleep 2')
    job("queues", "true", queue_name=["full", "queue"], queue_timeout=30, cleanup="never")
