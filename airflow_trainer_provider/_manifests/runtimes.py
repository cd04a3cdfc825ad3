"""The runtimes that we create."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_trainer_provider._manifests import loading, quantities, structure
from airflow_trainer_provider._manifests.fields import API_VERSIONS
from airflow_trainer_provider._manifests.findings import shown, suggestion
from airflow_trainer_provider._manifests.names import given_name
from airflow_trainer_provider._manifests.options import parse_options, typed
from airflow_trainer_provider._manifests.structure import NODE, RUNTIME_KINDS, merge, present
from airflow_trainer_provider._objects import FORMAT_LABEL, FORMAT_VERSION, Object, dig
from airflow_trainer_provider.exceptions import InvalidInputError

FRAMEWORKS = ("torch", "jax", "xgboost", "plain")
WITHOUT_ACCOUNT = {"HOME": "/tmp", "USER": "trainer"}  # For a uid that the image does not know.
MOST_DRAINS = 20
_SECONDS_TO_CHECKPOINT = 120
_FAILURE_POLICY = {
    "maxRestarts": MOST_DRAINS,
    "rules": [
        {"name": "disrupted", "action": "RestartJobSet", "onJobFailureReasons": ["PodFailurePolicy"]},
        {"name": "failed", "action": "FailJobSet"},
    ],
}


def build_runtime(
    *,
    image: str | None,
    kind: str = "TrainingRuntime",
    name: str | None = None,
    framework: str = "torch",
    num_nodes: int | str | None = 1,
    command: Sequence[str] | None = None,
    args: Sequence[str] | None = None,
    env: Mapping[str, Any] | None = None,
    secret_env: Mapping[str, Any] | None = None,
    resources_per_node: Mapping[str, Any] | None = None,
    image_pull_secrets: Sequence[str] | None = None,
    pod_spec: Mapping[str, Any] | None = None,
    pod_metadata: Mapping[str, Any] | None = None,
    pod_group_policy: Mapping[str, Any] | None = None,
) -> Object:
    """A runtime with one job and one container, both called `node`. It is not yet named by its content.

    `pod_spec` is laid over the pod the way Kubernetes patches one.
    """
    for argument, value, known in (("kind", kind, RUNTIME_KINDS), ("framework", framework, FRAMEWORKS)):
        if value not in known:
            raise InvalidInputError(
                f"Invalid argument: {argument}: {shown(value)}. {suggestion(str(value), known)}"
            )
    options = parse_options(
        {
            "image": image,
            "name": name,
            "num_nodes": num_nodes,
            "command": command,
            "args": args,
            "env": env,
            "secret_env": secret_env,
            "resources_per_node": resources_per_node,
            "image_pull_secrets": image_pull_secrets,
        }
    )
    if not options.image:
        raise InvalidInputError("A runtime needs an image. Pass image, or a manifest.")
    container = present(
        name=NODE,
        image=options.image,
        command=options.command,
        args=options.args,
        env=options.variables(),
        resources=quantities.complete({}, options.resources_per_node),
        terminationMessagePolicy="FallbackToLogsOnError",
    )
    pod = present(
        # OnFailure would delete a failed pod, and its log with it.
        restartPolicy="Never",
        terminationGracePeriodSeconds=_SECONDS_TO_CHECKPOINT,
        containers=[container],
        imagePullSecrets=[{"name": secret} for secret in options.image_pull_secrets],
    )
    pod = _overlaid(pod, pod_spec or {})
    add_shared_memory(pod)
    if dig(pod["containers"][0], "securityContext", "readOnlyRootFilesystem"):
        add_temporary_folder(pod)
    policy: Object = {"numNodes": 1 if options.num_nodes is None else options.num_nodes}
    if framework != "plain":
        policy[framework] = {}
    runtime = {
        "apiVersion": API_VERSIONS[kind],
        "kind": kind,
        "metadata": {
            "name": options.name or f"airflow-{framework}",
            "labels": {"trainer.kubeflow.org/framework": framework},
        },
        "spec": present(
            mlPolicy=policy,
            podGroupPolicy=typed(pod_group_policy or {}, "PodGroupPolicy", "pod_group_policy"),
            template={"spec": _job_set(typed(pod_metadata or {}, "Metadata", "pod_metadata"), pod)},
        ),
    }
    return loading.clean(runtime, "runtime")


def content_named(runtime: Object) -> Object:
    """The runtime under a name that changes with its content, as editing one breaks the jobs queued on it."""
    runtime = loading.clean(runtime, "runtime")
    metadata = runtime.setdefault("metadata", {})
    content = [runtime["kind"], runtime["spec"], metadata.get("labels", {}), metadata.get("annotations", {})]
    suffix = f"-{structure.content_hash(content)}"
    metadata["name"] = (given_name(runtime) or "airflow-runtime").removesuffix(suffix) + suffix
    metadata["labels"] = metadata.get("labels", {}) | {FORMAT_LABEL: FORMAT_VERSION}
    metadata.pop("generateName", None)
    if runtime["kind"] == "ClusterTrainingRuntime":
        metadata.pop("namespace", None)
    return runtime


def is_generated(runtime: Object) -> bool:
    """Known by its failure policy, as a mark of its own would have renamed every runtime in use."""
    policy = dig(runtime, "spec", "template", "spec", "failurePolicy", default={})
    rules = dig(structure.trainer_job(runtime), "template", "spec", "podFailurePolicy", "rules", default=[])
    if any("onExitCodes" in rule for rule in rules):  # It has room for its job's restarts too.
        policy = policy | {"maxRestarts": MOST_DRAINS}
    return policy == _FAILURE_POLICY and bool(structure.trainer_container(runtime))


def add_shared_memory(pod: Object) -> None:
    """Replace the default /dev/shm of 64 MB, which is too small for NCCL and for data loaders."""
    if not pod.get("hostIPC"):
        _add_empty_dir(pod, "airflow-shm", "/dev/shm", medium="Memory")


def add_temporary_folder(pod: Object) -> None:
    _add_empty_dir(pod, "airflow-tmp", "/tmp")


def _add_empty_dir(pod: Object, name: str, path: str, **options: str) -> None:
    mounts = pod["containers"][0].setdefault("volumeMounts", [])
    if all(mount["mountPath"].rstrip("/") != path for mount in mounts):
        mounts.append({"name": name, "mountPath": path})
        pod.setdefault("volumes", []).append({"name": name, "emptyDir": options})


def _overlaid(pod: Object, overlay: Mapping[str, Any]) -> Object:
    if isinstance(overlay, Mapping):
        overlay = {"containers": [{"name": NODE}], **overlay}
    return merge(pod, typed(overlay, "Pod", "pod_spec"))


def _job_set(pod_metadata: Object, pod: Object) -> Object:
    """A drained pod fails its Job for a reason of its own, and only that reason restarts the ranks."""
    job: Object = {"backoffLimit": 0, "template": present(metadata=pod_metadata, spec=pod)}
    if pod["restartPolicy"] == "Never":  # Kubernetes allows the policy with no other.
        disrupted = {"type": "DisruptionTarget", "status": "True"}
        job["podFailurePolicy"] = {"rules": [{"action": "FailJob", "onPodConditions": [disrupted]}]}
    return {
        "failurePolicy": copy.deepcopy(_FAILURE_POLICY),
        "replicatedJobs": [
            {
                "name": NODE,
                "replicas": 1,
                "template": {"metadata": {"labels": {structure.ANCESTOR_LABEL: "trainer"}}, "spec": job},
            }
        ],
    }
