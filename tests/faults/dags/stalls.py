"""A job that trains until a test has it save, evaluate, hang or end. A run's id is its job's gate."""

from airflow.sdk import DAG

from airflow_trainer_provider.operators import TrainJobOperator
from tests.support.jobs import gated

SCRIPT = r"""
echo "$POD" >> /gates/$GATE.starts
step=0
until [ -e /gates/$GATE.exit ]; do
  step=$((step + 1)); echo $step >> /gates/$GATE.steps
  echo "{\"airflow_trainer\": 1, \"step\": $step, \"loss\": 2.5}"
  sleep 0.5
  for activity in saving evaluating; do
    [ -e /gates/$GATE.$activity ] && echo "{\"airflow_trainer\": 1, \"activity\": \"$activity\"}"
    while [ -e /gates/$GATE.$activity ]; do sleep 0.5; done
  done
  while [ -e /gates/$POD.hang ]; do
    echo "{\"airflow_trainer\": 1, \"step\": $step, \"loss\": 2.5}"; echo "Still waiting at `date`"; sleep 0.5
  done
done
echo '{"answer": 42}' > "$AIRFLOW_TRAINER_RESULT"
"""

with DAG("watched"):
    TrainJobOperator(
        task_id="train",
        **gated("{{ run_id }}") | {"command": ["sh", "-c", SCRIPT]},
        queue_name="queue",
        deferrable=True,
        stall_timeout=8,
        max_restarts=1,
    )
