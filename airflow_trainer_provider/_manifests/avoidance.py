"""Keeps a job off the nodes on which it has failed, without any change to those nodes."""

import copy
from collections.abc import Collection

from airflow_trainer_provider._manifests import dialects, runtimes, structure
from airflow_trainer_provider._manifests.dialects import Dialect
from airflow_trainer_provider._objects import Object, dig, name_of

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def avoiding(job: Object, runtime: Object | None, nodes: Collection[str], dialect: Dialect) -> Object:
    """A copy of a planned job of any kind. For a TrainJob of Trainer 2.0, see `avoiding_by_runtime`."""
    if job["kind"] != "TrainJob":
        return _with_pods_avoiding(job, nodes)
    job = dialects.with_patches(job)
    patches = {
        item["name"]: {"spec": {"affinity": _affinity(structure.pod_of(item), nodes)}}
        for item in structure.patched_jobs(job, runtime)
    }
    dialects.add_patch(job["spec"], "avoidance", patches)
    return dialects.translate(job, dialect)


def avoiding_by_runtime(job: Object, runtime: Object, nodes: Collection[str]) -> tuple[Object, Object]:
    """Trainer 2.0 lets no job set an affinity, so the job gets a copy of its runtime, in its own namespace."""
    own = _with_pods_avoiding(runtime, nodes) | {"kind": "TrainingRuntime"}
    own = runtimes.content_named(own)
    reference = {"kind": own["kind"], "name": name_of(own)}
    return structure.merge(job, {"spec": {"runtimeRef": reference}}), own


def _with_pods_avoiding(obj: Object, nodes: Collection[str]) -> Object:
    obj = copy.deepcopy(obj)
    for _, template in structure.pod_templates(obj):
        template["spec"] = structure.merge(template["spec"], {"affinity": _affinity(template["spec"], nodes)})
    return obj


def _affinity(pod: Object, nodes: Collection[str]) -> Object:
    """A patch replaces the list of terms, of which any one admits a node. So each gains the exclusions."""
    # By name, from which the hostname label may differ. Kubernetes allows such a requirement only one value.
    excluded = [
        {"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in sorted(set(nodes))
    ]
    own = dig(pod, "affinity", "nodeAffinity", _REQUIRED, "nodeSelectorTerms", default=[])
    terms = [
        # An empty term admits no node, and must not start to.
        term | {"matchFields": [*term.get("matchFields", []), *excluded]} if any(term.values()) else term
        for term in own
    ]
    return {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": terms or [{"matchFields": excluded}]}}}
