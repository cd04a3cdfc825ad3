"""Proves your cluster, your image and your hardware in minutes, with no download.

It takes a tiny model through Megatron on two nodes, interrupts and resumes the training, and tries the PVC
and the network. The log of the task `report` has one table of what works.
"""

from typing import Any

from airflow.sdk import DAG, Param

from airflow_trainer_provider.pipelines import Site, selftest


def text(default: str, about: str, **more: Any) -> Param:
    return Param(default, about, type="string" if default else ["string", "null"], section="Hardware", **more)


PARAMS = {
    "hardware": text("cpu", "What to train on.", enum=["cpu", "nvidia", "nvidia-hami"]),
    "accelerators_per_node": text("1", "Devices on each of the two nodes: 1, 2, 3, 4, 6, 8, 12 or 16."),
    "queue": text("", "The Kueue LocalQueue. By default, [trainer] queue_name."),
    "cpus": text("2", "For each pod."),
    "memory": text("8Gi", "For each pod."),
    "pvc": text("trainer-workspace", "A ReadWriteMany claim."),
    "image": text("nvcr.io/nvidia/nemo:26.08", "The image that holds the engine."),
}
POD = {"cpu": "{{ params.cpus }}", "memory": "{{ params.memory }}"}
# Two pods on one machine would prove less.
OTHER_POD = {
    "labelSelector": {},
    "matchLabelKeys": ["jobset.sigs.k8s.io/jobset-name"],
    "topologyKey": "kubernetes.io/hostname",
}
APART = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": OTHER_POD}]}

with DAG("trainer_selftest", schedule=None, params=PARAMS, doc_md=__doc__, tags=["training"]) as dag:
    selftest(
        engine="megatron",
        image="{{ params.image }}",
        pvc="{{ params.pvc }}",
        site=Site(
            hardware="{{ params.hardware }}",
            accelerators_per_node="{{ params.accelerators_per_node }}",
            queue_name="{{ params.queue or '' }}",
            resources=POD,
            step_resources=POD,
            pod_spec={"affinity": {"podAntiAffinity": APART}},
        ),
    )
