"""DAGs made of the public steps, as a team would write them."""

import os

from airflow.sdk import DAG, dag, task, task_group
from kubernetes.client import V1Toleration

from airflow_trainer_provider.operators import TrainJobOperator
from airflow_trainer_provider.pipelines import Pipeline, Script, Site, finetune

SITE = Site(hardware="cpu", env={"OMP_NUM_THREADS": "1"})
TINY = {"learning_rate": 1e-2, "max_steps": 30, "global_batch_size": 4, "max_length": 64}

with DAG("round_trip"):
    p = Pipeline(pvc="trainer-workspace", site=SITE)
    p.export(p.convert("pvc://tiny"))

with DAG("chain"):
    common = {
        "engine": "llamafactory",
        "pvc": "trainer-workspace",
        "site": SITE,
        "training": TINY,
        "keep_days": 0,
    }
    common["validation_split"] = 0
    first = finetune(group_id="first", model="pvc://tiny", dataset="pvc://answers", **common)
    made = {name: first.get_child_by_label(name).output for name in ("export", "prepare_dataset")}
    second = finetune(group_id="second", model=made["export"], dataset=made["prepare_dataset"], **common)
    Pipeline(pvc="trainer-workspace", site=SITE).evaluate(
        second.get_child_by_label("export").output, baseline=first.get_child_by_label("fetch_model").output
    )

with DAG("retried"):
    TrainJobOperator(
        task_id="train",
        image="shell",
        command=[
            "sh",
            "-c",
            'sleep 2; [ "$TRY" -gt 1 ] && echo \'{"reward": 0.5}\' >"$AIRFLOW_TRAINER_RESULT"',
        ],
        env={"TRY": "{{ ti.try_number }}"},
        resources_per_node={"nvidia.com/gpu": 2},
        retries=1,
        retry_delay=0,
    )

with DAG("mistakes"):
    TrainJobOperator(task_id="train", manifest="kind: TrainJob\nspec: [<img src=x>\n")

    @task
    def gather(ti):
        ti.xcom_push("trial", 3)  # A sweep's trials use this key too.
        raise ValueError("There are no rows today.")

    gather()

with DAG("outputs"):
    p = Pipeline(pvc="trainer-workspace", site=Site(hardware="cpu"))
    training = {**TINY, "learning_rate": 2e-3, "max_steps": 16, "micro_batch_size": 4}
    trained = p.train(
        "llamafactory",
        "pvc://smollm",
        p.prepare_dataset("pvc://answers", validation_split=0),
        training=training,
    )
    p.publish(p.export(trained, format="adapter", task_id="adapter"), "pvc://adapter")
    tools = {"image": "hiyouga/llamafactory:0.9.5", "env": {"LLAMA_CPP_HOME": os.environ["LLAMA_CPP_HOME"]}}
    p.export(trained, format="gguf", quantize="Q8_0", task_id="gguf", **tools)

COPY = Script(
    image="hiyouga/llamafactory:0.9.5",
    command=[
        "sh",
        "-c",
        'cp "$AIRFLOW_TRAINER_MODEL"/* "$AIRFLOW_TRAINER_OUTPUT"; '
        'echo "$AIRFLOW_TRAINER_OPTIONS" >"$AIRFLOW_TRAINER_RESULT"',
    ],
)


@dag
def expanded(model="pvc://tiny"):
    p = Pipeline(pvc="trainer-workspace", site=SITE)
    base, rows = p.fetch_model(model), p.prepare_dataset("sample", task_id="faq_lookup")

    @task_group
    def each(beta):
        p.train(COPY, base, rows, training={"beta": beta})

    each.expand(beta=[1, 2])


expanded()

with DAG("with_code", params={"code": "job", "secret_env": {}}, render_template_as_native_obj=True):
    TrainJobOperator(
        task_id="train",
        site=Site(hardware="cpu", pod_spec={"terminationGracePeriodSeconds": 5}),
        image="hiyouga/llamafactory:0.9.5",
        command=["./report.py", "{{ run_id }}"],
        code="{{ params.code }}",
        requirements=["cowsay==6.1"],
        secret_env="{{ params.secret_env }}",
        num_nodes=2,
        tolerations=[V1Toleration(key="gpu", operator="Exists")],
        pvcs={"/work": "trainer-workspace"},
        env={"WORK": "/work"},
        deferrable=True,
        retries=1,
        retry_delay=0,
    )
