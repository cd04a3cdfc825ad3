"""Tasks that take several tries. Their jobs' lines are model-written, in the frameworks' formats."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_trainer_provider.operators import TrainJobOperator

# One loss of 50 among 5,000, and a hang. After its restart it crashes.
SPIKES_AND_HANGS = r"""
[ -e /gates/hung ] && { echo 'OSError: the checkpoint is unreadable'; exit 1; }
touch /gates/hung
seq 5000 | awk '{ printf "{\"airflow_trainer\": 1, \"step\": %d, \"total\": 6000, \"loss\": %.3f}\n",
                         $1, $1 == 3000 ? 50 : 1 + $1 % 7 / 50 }'
sleep 600
"""
# Megatron's loss is NaN twice and in the millions otherwise, and its last step is skipped.
DIVERGES_AND_RAISES = r"""
seq 45 | awk '{
  nan = $1 == 10 || $1 == 11; skipped = nan || $1 == 45
  loss = skipped ? "" : sprintf(" lm loss: %E |", 2000000 + $1 * 100000)
  printf " iteration %8d/     100 | learning rate: 1.0E-05 |%s grad norm: 1.0 |", $1, loss
  printf " number of skipped iterations: %3d | number of nan iterations: %3d |\n", skipped, nan }'
echo '{"airflow_trainer": 1, "activity": "saving"}'
echo 'Traceback (most recent call last):'
echo '  File "/app/train.py", line 88, in save'
echo 'ValueError: <img src=x> is no folder'
exit 1
"""
# transformers takes 117 steps and logs every tenth, with losses that differ in their fifth digit.
SUCCEEDS = r"""
seq 10 10 110 | awk '{
  printf "\r%3d%%|#####     | %d/117 [00:01<00:10,  9.90it/s]\r%60s\r", $1 / 1.17, $1, ""
  printf "{\047loss\047: %.4f, \047grad_norm\047: 1.5, \047epoch\047: %.2f}\n", 10.8255 - $1 / 20000, $1 / 117 }'
echo '{"airflow_trainer": 1, "activity": "saving"}'
"""
BY_TRY = f"case $TRY in 1) {SPIKES_AND_HANGS} ;; 2) {DIVERGES_AND_RAISES} ;; *) {SUCCEEDS} ;; esac"
TEN_STEPS_AND_A_GATE = r"""
report() { echo '{"airflow_trainer": 1, "step": '$1', "total": 20, "loss": '$((9000 / ($1 + 2)))'e-3}'; }
for step in `seq 10`; do report $step; done
until [ -e /gates/open ]; do sleep 0.3; done
for step in `seq 11 20`; do report $step; done
"""
JOB = {
    "task_id": "train",
    "image": "shell",
    "pvcs": {"/gates": "gates"},
    "resources_per_node": {"nvidia.com/gpu": 1},
}

with DAG("tried"):
    TrainJobOperator(
        command=["sh", "-c", BY_TRY],
        env={"TRY": "{{ ti.try_number }}"},
        stall_timeout=3,
        max_restarts=1,
        retries=1,
        retry_delay=timedelta(0),
        deferrable=False,
        **JOB,
    )

with DAG("interrupted"):
    TrainJobOperator(
        command=["sh", "-c", TEN_STEPS_AND_A_GATE],
        num_nodes="{{ 'many' if ti.try_number == 1 else 1 }}",
        deferrable=True,
        **JOB,
    )

with DAG("moved"):
    TrainJobOperator(command=["sh", "-c", TEN_STEPS_AND_A_GATE], deferrable=False, **JOB)
