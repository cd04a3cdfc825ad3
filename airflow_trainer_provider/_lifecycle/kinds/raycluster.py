"""KubeRay's RayCluster. It never ends, so it has succeeded once it is ready for use."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_trainer_provider._lifecycle.fields import changed_at, condition, created_at, moment, namespace_of
from airflow_trainer_provider._lifecycle.kinds.base import Ending, Kind
from airflow_trainer_provider._objects import Object, dig, labels_of, name_of

CLUSTER_LABEL = "ray.io/cluster"


def is_worker(pod: Object) -> bool:
    return labels_of(pod).get("ray.io/node-type") == "worker"


def head_first(pods: Sequence[Object]) -> dict[str, int]:
    """Ray's nodes have no ranks of their own, so the head is 0 and the workers follow by age."""
    workers = [pod for pod in pods if is_worker(pod)]
    workers.sort(key=lambda pod: (created_at(pod) or 0, name_of(pod)))
    return dict.fromkeys(map(name_of, pods), 0) | {name_of(pod): n for n, pod in enumerate(workers, 1)}


class RayCluster(Kind):
    name = "RayCluster"
    pod_label = CLUSTER_LABEL
    judged_by_pods = False
    pod_paths = ("spec.headGroupSpec.template.spec", "spec.workerGroupSpecs.template.spec")
    reads = ("status.state", "status.stateTransitionTimes", "status.head.serviceName", "status.endpoints")

    def ending(self, job: Object) -> Ending | None:
        if self.is_suspended(job) or condition(job, "HeadPodReady", "False"):
            return None
        if provisioned := condition(job, "RayClusterProvisioned"):
            return Ending(True, changed_at(provisioned))
        if dig(job, "status", "state") == "ready":  # KubeRay before 1.3 sets no conditions by default.
            return Ending(True, moment(dig(job, "status", "stateTransitionTimes", "ready")))
        return None

    def outputs(self, job: Object) -> Mapping[str, Any]:
        service = dig(job, "status", "head", "serviceName", default=f"{name_of(job)}-head-svc")
        host = f"{service}.{namespace_of(job)}.svc"
        return {
            "address": f"ray://{host}:{dig(job, 'status', 'endpoints', 'client', default=10001)}",
            "dashboard": f"http://{host}:{dig(job, 'status', 'endpoints', 'dashboard', default=8265)}",
        }

    def reports_running(self, job: Object) -> bool | None:
        return False

    def expected_pods(self, job: Object, jobs: Sequence[Object], pods: Sequence[Object]) -> int:
        return 1

    def ranks(self, job: Object, jobset: Object | None, pods: Sequence[Object]) -> list[int | None]:
        ranks = head_first(pods)
        return [ranks[name_of(pod)] for pod in pods]
