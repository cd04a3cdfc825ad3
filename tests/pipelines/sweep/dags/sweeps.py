"""Sweeps of shell jobs, which leave a line on the PVC for each time that they run."""

from airflow.sdk import DAG

from airflow_trainer_provider._airflow.compat import AirflowSkipException
from airflow_trainer_provider.pipelines import sweep

# A trial's score is its value, unless a file on the PVC says otherwise. Another file holds it back.
# Its loss is its number at every step, so that a curve tells whose it is.
SCRIPT = """
echo "$NUMBER to $STOP" >> "/work/$RUN.starts"
if [ "$STOP" = 0 ]; then STEPS="3 4 5 6 7 8"; else STEPS="1 2"; fi
for step in $STEPS; do echo '{"airflow_trainer": 1, "step": '$step', "loss": '$NUMBER'}'; done
while [ "$SCORE" = wait ] || [ "$SCORE" = stay ] || [ "$SCORE" = linger ]; do sleep 1; done
while [ -f "/work/$RUN.hold.$NUMBER.$STOP" ]; do sleep 0.3; done
[ -f "/work/$RUN.$NUMBER" ] && SCORE=`cat "/work/$RUN.$NUMBER"`
case $SCORE in =*|*13) echo '{"format": 1, "error": "'"$CAUSE"'"}' > "$AIRFLOW_TRAINER_RESULT"; exit 1;; esac
[ "$STOP" = 0 ] && STOP=8
echo "{\\"loss\\": $SCORE, \\"step\\": $STOP}" > "$AIRFLOW_TRAINER_RESULT"
"""
JOB = {
    "image": "shell",
    "command": ["sh", "-c", SCRIPT],
    "env": {
        "CAUSE": "=The oven is cold. <img src=x onerror=alert(1)> Light it an hour before the next batch.",
        "RUN": "{{ run_id }}",
        "NUMBER": "{{ trial.number }}",
        "SCORE": "{{ trial.values.x }}",
        "STOP": "{{ trial.stop_at_step }}",
    },
    "pvcs": {"/work": "work"},
    "queue_name": "queue",
    "resources_per_node": {"nvidia.com/gpu": 1},
}
PARAMS = {"space": {}, "rungs": [], "search": "grid", "trials": 1}
FORM = {name: f"{{{{ params.{name} }}}}" for name in PARAMS}

with DAG("small", params=PARAMS):
    options = {"keep_one_in": 2, "rounds": 3, "max_in_flight": 2, "default_args": {"deferrable": True}}
    sweep(**FORM, job=JOB, metric="loss", csv_pvc="work", **options)


def skip_one(context):
    if getattr(context["task"], "planned", {}).get("values") == {"x": 1}:
        raise AirflowSkipException


with DAG("skipping", default_args={"pre_execute": skip_one}):
    sweep(space={"x": [1, 2, 3]}, job=JOB, metric="loss", rungs=[2], keep_one_in=2, max_in_flight=1)

with DAG("large"):
    sweep(space={"x": list(range(200))}, job=JOB, metric="loss", mode="max", csv_pvc="work", max_in_flight=12)
