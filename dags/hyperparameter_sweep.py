"""Searches for the LoRA settings with the lowest validation loss, and exports the best model.

The defaults try six on a small model, on a CPU and an empty PVC, and train the best two to the end.
"""

from typing import Any

from airflow.sdk import DAG, Param

from airflow_trainer_provider.pipelines import Site, sweep


def text(default: str, section: str, about: str, **more: Any) -> Param:
    return Param(default, about, type="string" if default else ["string", "null"], section=section, **more)


def number(default: float, section: str, about: str, kind: str = "number", **bounds: Any) -> Param:
    """In a text field, which "string" and `examples` ask for. Airflow's number field would post 2e-1 as 21."""
    return Param(
        default, about, type=["string", kind], examples=[], pattern=NUMBER, section=section, **bounds
    )


def count(default: int, section: str, about: str, minimum: int = 1) -> Param:
    return number(default, section, about, "integer", minimum=minimum, exclusiveMaximum=2**31)


NUMBER = r"^ *[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)? *$"
ADDRESSES = "an hf://, git+https://, s3:// or pvc:// address"
TRAINING = {
    "max_steps": count(12, "Training", "Steps of a trial that trains to the end."),
    "global_batch_size": count(4, "Training", "Rows in one step, over all devices."),
    "micro_batch_size": count(4, "Training", "Rows on one device at a time. Lower it to save memory."),
    "max_length": count(1024, "Training", "Tokens in a row. Longer rows are reported and cut.", minimum=2),
}
PARAMS = {
    "space": Param(
        {"learning_rate": [1e-4, 5e-4, 2e-3], "lora_rank": [4, 16]},
        'For each option a list, or a range like {"min": 1e-5, "max": 1e-3, "log": true}.',
        type="object",
        section="Search",
    ),
    "search": text("grid", "Search", "TPE learns over four rounds.", enum=["grid", "random", "tpe"]),
    "trials": count(8, "Search", "For random and TPE. A grid runs all of its own."),
    "seed": count(0, "Search", "The same seed draws the same trials.", minimum=0),
    "rungs": Param(
        [3],
        "Up to three steps at which only the best trials carry on. TPE trains every trial to the end.",
        type=["array", "null"],
        items={"type": "integer"},
        section="Search",
    ),
    "keep_one_in": count(3, "Search", "How hard a rung thins the trials out.", minimum=2),
    "model": text("HuggingFaceTB/SmolLM2-135M-Instruct", "Model", f"A name on the Hub, or {ADDRESSES}."),
    "dataset": text("sample", "Data", f'"sample", or {ADDRESSES}.'),
    "validation_split": number(
        0.2, "Data", "The share of rows that trials are scored on.", exclusiveMinimum=0, exclusiveMaximum=1
    ),
    **TRAINING,
    "hardware": text("cpu", "Hardware", "What to train on.", enum=["cpu", "nvidia", "nvidia-hami"]),
    "accelerators_per_node": count(1, "Hardware", "GPUs for each trial."),
    "cpus": count(2, "Hardware", "For each pod."),
    "memory": text("8Gi", "Hardware", "For each pod."),
    "queue": text("", "Hardware", "The Kueue LocalQueue. By default, [trainer] queue_name."),
    "pvc": text("trainer-workspace", "Hardware", "The claim that holds models, data and checkpoints."),
}
POD = {"cpu": "{{ params.cpus }}", "memory": "{{ params.memory }}"}

with DAG("hyperparameter_sweep", schedule=None, params=PARAMS, doc_md=__doc__, tags=["training"]):
    sweep(
        space="{{ params.space | tojson }}",
        search="{{ params.search }}",
        trials="{{ params.trials }}",
        seed="{{ params.seed }}",
        rungs="{{ ([] if params.search == 'tpe' else params.rungs) | tojson }}",
        keep_one_in="{{ params.keep_one_in }}",
        rounds=4,
        max_in_flight=2,
        finetune={
            "engine": "llamafactory",
            "model": "{{ params.model }}",
            "dataset": "{{ params.dataset }}",
            "validation_split": "{{ params.validation_split }}",
            "pvc": "{{ params.pvc }}",
            "training": {name: f"{{{{ params.{name} }}}}" for name in TRAINING},
            "site": Site(
                hardware="{{ params.hardware }}",
                accelerators_per_node="{{ params.accelerators_per_node }}",
                queue_name="{{ params.queue or '' }}",
                step_resources=POD,
                resources=POD,
            ),
        },
    )
