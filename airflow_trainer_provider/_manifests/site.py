"""Where jobs run, and on what."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from airflow_trainer_provider._manifests.findings import shown, suggestion
from airflow_trainer_provider._manifests.options import JobOptions, layered, parse_options, typed
from airflow_trainer_provider._manifests.quantities import accelerators, amount, is_extended, requested
from airflow_trainer_provider._manifests.runtimes import WITHOUT_ACCOUNT, build_runtime
from airflow_trainer_provider._manifests.structure import NODE, merge, present
from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._stored import later
from airflow_trainer_provider.exceptions import InvalidInputError

_LITTLE = {"cpu": 4, "memory": "8Gi"}


class _Hardware(NamedTuple):
    device: str  # As PyTorch calls it.
    resource: str | None = None
    runtime_class: str | None = None
    scheduler: str | None = None


HARDWARE = {
    "cpu": _Hardware("cpu"),
    "nvidia": _Hardware("cuda", "nvidia.com/gpu"),
    "nvidia-hami": _Hardware("cuda", "nvidia.com/gpualloc", scheduler="hami-scheduler"),
    "ascend": _Hardware("npu", "huawei.com/Ascend910B4", "ascend"),
    "ascend-hami": _Hardware("npu", "huawei.com/Ascend910B4", "ascend", "hami-scheduler"),
}


@dataclass(frozen=True, kw_only=True)
class Site:
    """A cluster's settings, written once for all of its jobs. Any text may be a Jinja template.

    :param hardware: "cpu", "nvidia", "ascend", or for shares of a device "nvidia-hami" or "ascend-hami".
    :param accelerators_per_node: How many devices each training pod holds. "cpu" ignores it.
    :param accelerator_resource: The devices' resource name, where it is not the usual one for `hardware`.
    :param gpu_memory: Of each device, in GiB or as a quantity. With it, a training that cannot fit is refused.
    :param resources: What else a pod that holds devices asks for: cpu, memory, HAMi's shares.
    :param step_resources: What the pods of all other steps ask for.
    :param tools_resources: Or those that hold no model. By default `step_resources`, up to 4 CPUs and 8 GiB.
    :param volcano: Start a job's pods together, with Volcano's gang scheduling.
    :param infiniband: Give training the IPC_LOCK capability, unless Pod Security `restricted` forbids it.
    :param uid: The user and group that pods run as. No fsGroup is set, as that rewrites a whole volume.
    :param tools_image: The image for steps that only move and prepare files. By default, the engine's.
    :param pod_spec: Laid over every pod, for whatever has no field here.

    The other fields mean what they mean to `TrainJobOperator`.
    """

    hardware: str = "nvidia"
    accelerators_per_node: int | str = 1
    accelerator_resource: str | None = None
    resources: Mapping[str, Any] = field(default_factory=dict)
    step_resources: Mapping[str, Any] = field(default_factory=dict)
    kubernetes_conn_id: str | None = None
    namespace: str | None = None
    queue_name: str | Sequence[str] | None = None
    priority_class: str | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerations: Sequence[Mapping[str, Any]] = ()
    service_account: str | None = None
    image_pull_secrets: Sequence[Any] = ()
    env: Mapping[str, Any] = field(default_factory=dict)
    volcano: bool = False
    infiniband: bool = False
    uid: int | None = None
    tools_image: str | None = None
    pod_annotations: Mapping[str, str] = field(default_factory=dict)
    pod_spec: Mapping[str, Any] = field(default_factory=dict)
    secret_env: Mapping[str, Any] | None = later(None)
    tools_resources: Mapping[str, Any] | None = later(None)
    gpu_memory: float | str | None = later(None)


def count_accelerators(site: Site) -> int:
    """Checks the site, whose templates must have been rendered."""
    if site.hardware not in HARDWARE:
        hint = suggestion(site.hardware, HARDWARE)
        raise InvalidInputError(f"Invalid argument: hardware: {shown(site.hardware)}. {hint}")
    if site.volcano and HARDWARE[site.hardware].scheduler:
        raise InvalidInputError("A pod has one scheduler, so Volcano and HAMi's do not mix. Unset volcano.")
    if site.hardware == "cpu":
        return 0
    count = typed(site.accelerators_per_node, "int", "accelerators_per_node")
    if not count or count < 1:
        raise InvalidInputError(f'accelerators_per_node is {count}. Use at least 1, or hardware="cpu".')
    return int(count)


def gpu_bytes(site: Site) -> int | None:
    """A bare number is in GiB, as a card that is sold with 80 GB has nearly 80 GiB."""
    if site.gpu_memory in (None, ""):
        return None
    text = str(site.gpu_memory).strip()
    if not 2**28 <= (count := amount(f"{text}Gi") or amount(text)) <= 2**42:
        raise InvalidInputError(
            f'Invalid argument: gpu_memory: {shown(site.gpu_memory)}. Give one device\'s, as 80 or "80Gi".'
        )
    return int(count)


def little(resources: Mapping[str, Any]) -> Object:
    """For a step that holds no model. It names only what `resources` does, which the queue is known to cover."""
    asked = typed(
        {name: value for name, value in resources.items() if value != ""}, "{quantity}", "resources"
    )
    return {
        name: min(value, _LITTLE.get(name, value), key=amount)
        for name, value in asked.items()
        if not is_extended(name)
    }


def _pod_of(site: Site, hardware: _Hardware) -> Object:
    return present(
        runtimeClassName=hardware.runtime_class,
        schedulerName="volcano" if site.volcano else hardware.scheduler,
        securityContext=present(runAsUser=site.uid, runAsGroup=site.uid),
    )


def place(
    site: Site,
    holds: Literal["little", "no accelerator", "one accelerator", "all nodes"],
    image: str,
    *,
    resources: Mapping[str, Any] | None = None,
    beside: Mapping[str, str] | None = None,
    some: int = 1,
) -> dict[str, Any]:
    """The operator's options that put a step on this site: with `beside`, on the node of pods so labelled.

    A step that holds "one accelerator" may be given `some` more of its node's.
    """
    per_node = count_accelerators(site)
    count = {"one accelerator": min(per_node, some), "all nodes": per_node}.get(holds, 0)
    hardware = HARDWARE[site.hardware if count else "cpu"]
    usual = {
        "little": site.tools_resources or little(site.step_resources),
        "no accelerator": site.step_resources,
    }.get(holds, site.resources)
    devices = {site.accelerator_resource or str(hardware.resource): count} if count else {}
    resources = {**usual, **devices, **(resources or {})}

    env = {}
    if not count and not accelerators({"requests": typed(dict(resources), "{quantity}", "resources")}):
        # NVIDIA's images ask for every GPU of their node, and some runtimes give them, quota or not.
        env["NVIDIA_VISIBLE_DEVICES"] = "void"
        env["OMP_WAIT_POLICY"] = "PASSIVE"  # Threads that spin take the cores from those that work.
        if "cpu" in resources:  # PyTorch would start a thread for each of the node's cores, and be throttled.
            env["OMP_NUM_THREADS"] = str(math.ceil(amount(typed(resources["cpu"], "quantity", "cpu"))))
    if site.uid is not None:
        env |= WITHOUT_ACCOUNT
    pod = _pod_of(site, hardware) | present(affinity=_beside(beside) if beside else None)
    if site.infiniband and holds == "all nodes":
        pod["containers"] = [{"name": NODE, "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}]
    # A sidecar would keep a pod from ending, and cut the connections between ranks.
    no_sidecar = {"sidecar.istio.io/inject": "false"}
    runtime = build_runtime(
        image=image,
        name="airflow-step",
        image_pull_secrets=site.image_pull_secrets,
        pod_spec=merge(pod, dict(site.pod_spec)),
        pod_metadata={
            "labels": {**no_sidecar, **(beside or {})},
            "annotations": {**no_sidecar, **site.pod_annotations},
        },
        pod_group_policy={"volcano": {}} if site.volcano else None,
    )
    return {
        "runtime": runtime,
        "resources_per_node": resources,
        "num_proc_per_node": count or 1,
        "env": {**env, **site.env},
        "secret_env": dict(site.secret_env or {}),
        "queue_name": site.queue_name,
        "priority_class": site.priority_class,
        "node_selector": site.node_selector,
        "tolerations": list(site.tolerations),
        "service_account": site.service_account,
    }


def on_site(options: JobOptions, documents: list[Object], site: Site | None, pod_spec: Any) -> JobOptions:
    """A job's own options, over what its site and `pod_spec` give it."""
    if site is None and not pod_spec:
        return options
    job = next((each for each in documents if each.get("kind") == "TrainJob"), {})
    image = options.image or dig(job, "spec", "trainer", "image")
    brings_runtime = options.runtime or dig(job, "spec", "runtimeRef") or len(documents) > bool(job)
    if brings_runtime and (unused := _only_for_generated_runtimes(site, pod_spec)):
        raise InvalidInputError(
            f"{unused} shapes the runtime that is generated for image, and this job has a runtime of its own. "
            "Put the setting there, or drop the runtime."
        )
    if site is None:
        runtime = build_runtime(image=image, image_pull_secrets=options.image_pull_secrets, pod_spec=pod_spec)
        return options.model_copy(update={"runtime": runtime})
    secrets = [*site.image_pull_secrets, *options.image_pull_secrets]
    site = replace(site, pod_spec=merge(dict(site.pod_spec), pod_spec or {}), image_pull_secrets=secrets)
    own = {name: str(value) for name, value in requested(options.resources_per_node).items()}
    placed = place(site, "all nodes", "unused" if brings_runtime else image, resources=own)
    del placed["num_proc_per_node"]  # It follows the devices, of which the job may have asked for others.
    if brings_runtime:
        placed |= {"runtime": None, "image_pull_secrets": secrets}
    placed["resources_per_node"] = {
        name: value for name, value in placed["resources_per_node"].items() if name not in own
    }
    if dig(job, "spec", "trainer", "resourcesPerNode"):
        placed |= {"resources_per_node": None, "env": site.env}
    return layered(options, parse_options(placed))


def _only_for_generated_runtimes(site: Site | None, pod_spec: Any) -> str | None:
    if pod_spec or site is None:
        return "pod_spec"
    count_accelerators(site)
    set_here = [name for name in ("pod_spec", "pod_annotations", "infiniband") if getattr(site, name)]
    return next((f"The site's {name}" for name in [*set_here, *_pod_of(site, HARDWARE[site.hardware])]), None)


def _beside(labels: Mapping[str, str]) -> Object:
    # The scheduler lets the first such pod go anywhere, as it matches its own term.
    term = {"labelSelector": {"matchLabels": dict(labels)}, "topologyKey": "kubernetes.io/hostname"}
    return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
