"""Jobs that fail in their first start, as a user's do. A task that fails notes its error's fields in a file."""

import json
import os
from pathlib import Path

from airflow.sdk import DAG

from airflow_trainer_provider._steps.step import Needs, Step
from airflow_trainer_provider.operators import TrainJobOperator
from airflow_trainer_provider.pipelines import Pipeline, Site, _step, sweep
from airflow_trainer_provider.sensors import TrainJobSensor
from tests.support.jobs import CLAIM
from tests.support.steps import zip_with_probe

NETWORK = "torch.distributed.DistNetworkError: Connection reset by peer"
NAN = "{'loss': nan, 'grad_norm': nan, 'learning_rate': 1e-05, 'epoch': 0.5}"
REFUSAL = (
    """echo '{"format": 1, "error": "No such column.", "bad_input": true}' > "$AIRFLOW_TRAINER_RESULT" """
)
# Its second start repeats the first one's two steps, and then takes a third.
ONCE = """
for step in 1 2 3; do
  if [ $start = 1 ] && [ $step = 3 ]; then echo "$NETWORK"; exit 1; fi
  echo '{"airflow_trainer": 1, "step": '$step', "total": 9, "loss": 1}'; sleep 1
done
"""
# A restart that nobody watches counts as an eviction, so deferred jobs wait until their trigger runs.
HEARD = "until [ -e /gates/network.heard ]; do sleep 0.2; done"
SCORE = """echo '{"validation_loss": 1}' > "$AIRFLOW_TRAINER_RESULT" """
# A step that restarts once on its accelerators, and then asks for a job without any.
TURNS = f"""
from .step import next_job
with open(workspace.root / "turns.starts", "a+") as starts:
    print("started", file=starts)
    start = starts.tell() // len("started\\n")
while not (workspace.root / "turns.heard").exists():
    time.sleep(0.2)
time.sleep(1)
if start == 1:
    print({NETWORK!r}, flush=True)
    os._exit(1)
return next_job(0) if start == 2 else {{"starts": start}}
"""


class Probe(Step, name="probe"):
    needs = Needs(holds="all nodes")


class ProbeOperator(_step.StepOperator):
    def _files(self):
        return {_step.ZIP: zip_with_probe(TURNS)}


def note_error(context):
    error = context["exception"]
    noted = {"text": str(error), "try_number": context["ti"].try_number, **vars(error)}
    Path(os.environ["AIRFLOW_HOME"], f"{context['run_id']}.{context['ti'].task_id}").write_text(
        json.dumps(noted)
    )


def job(task_id, script, **arguments):
    return TrainJobOperator(task_id=task_id, **running(task_id, script) | arguments)


def running(task_id, script):
    """`script` finds in $start how often its task has started."""
    counting = "echo started >> /gates/$GATE.starts; start=`wc -l < /gates/$GATE.starts`\n"
    return {
        "image": "shell",
        "command": ["sh", "-c", counting + script],
        "env": {"GATE": f"{{{{ run_id }}}}.{task_id}", "NETWORK": NETWORK, "NAN": NAN},
        "pvcs": {"/gates": CLAIM},
        "queue_name": "queue",
        "resources_per_node": {"nvidia.com/gpu": 2},
    }


with DAG("restarts", default_args={"on_failure_callback": note_error}):
    job("network", HEARD + ONCE, max_restarts=2, deferrable=True, cleanup="never")
    job("local", ONCE, max_restarts=2, backend="local")
    HANGS = ONCE.replace('echo "$NETWORK"; exit 1', "trap '' TERM; sleep 600")
    job("local_stall", HANGS, max_restarts=2, backend="local", stall_timeout=15)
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

    sweep(space={"seed": [1]}, job=running("trial", ONCE + SCORE) | {"max_restarts": 1})
    step = Pipeline(pvc=CLAIM, site=Site(queue_name="queue"), image="python")._task("turns", {})
    ProbeOperator(task_id="turns", deferrable=True, **step.operator_arguments(_step.Work(Probe)))
