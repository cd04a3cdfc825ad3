"""Trains with a script of your own, and publishes the model only if it beats the one that is published.

The script, in the folder `grpo`, teaches a small model to shout, with TRL's GRPO. It runs on a CPU and an empty PVC.
"""

from typing import Any

from airflow.sdk import DAG, Param

from airflow_trainer_provider.pipelines import Pipeline, Script, Site

POD = {"cpu": "{{ params.cpus }}", "memory": "8Gi"}
ADDRESSES = "an hf://, git+https://, s3:// or pvc:// address"


def count(default: int, about: str) -> Param:
    """In a text field, as Airflow's number field drops letters and signs."""
    return Param(default, about, type=["string", "integer"], examples=[], pattern="^[1-9][0-9]*$", minimum=1)


PARAMS: dict[str, Any] = {
    "code": Param("grpo", "A folder beside this DAG, or git+https://HOST/REPO@BRANCH#PATH.", type="string"),
    "model": Param(
        "HuggingFaceTB/SmolLM2-135M-Instruct", f"A name on the Hub, or {ADDRESSES}.", type="string"
    ),
    "destination": Param("pvc://shouter", f"Where the best model so far is: {ADDRESSES}.", type="string"),
    "secret": Param("", "The Secret with the credentials for these addresses.", type=["string", "null"]),
    "steps": count(20, "Steps to train."),
    "num_nodes": count(1, "More than one needs a ReadWriteMany PVC."),
    "cpus": count(2, "For each pod."),
    "queue": Param("", "The Kueue LocalQueue. By default, [trainer] queue_name.", type=["string", "null"]),
}
SITE = Site(hardware="cpu", resources=POD, step_resources=POD, queue_name="{{ params.queue or '' }}")
GRPO = Script(
    image="hiyouga/llamafactory:0.9.5",  # Any image with PyTorch will do.
    command=["torchrun", "train.py"],
    code="{{ params.code }}",
    requirements="requirements.txt",
)

# One run at a time, so that none is compared with a model that another is about to replace.
with DAG("own_code", schedule=None, max_active_runs=1, params=PARAMS, doc_md=__doc__, tags=["training"]):
    p = Pipeline(pvc="trainer-workspace", site=SITE, secret="{{ params.secret or '' }}")
    options = {"max_steps": "{{ params.steps }}", "learning_rate": 2e-3}
    trained = p.train(
        GRPO, "{{ params.model }}", "sample", training=options, num_nodes="{{ params.num_nodes }}"
    )
    model = p.export(trained)
    scores = p.evaluate(model, baseline="{{ params.destination }}", command=["python", "reward.py"])
    p.gate(scores, better=["reward"]) >> p.publish(model, "{{ params.destination }}")
