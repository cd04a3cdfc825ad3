"""KubeRay's RayJob: a RayCluster, and a Job of the same name that submits the work and prints its log."""

from collections.abc import Sequence

from airflow_trainer_provider._lifecycle.fields import latest, moment
from airflow_trainer_provider._lifecycle.kinds.base import Ending, Kind
from airflow_trainer_provider._lifecycle.kinds.job import JOB_NAME_LABEL
from airflow_trainer_provider._lifecycle.kinds.raycluster import (
    CLUSTER_LABEL,
    RayCluster,
    head_first,
    is_worker,
)
from airflow_trainer_provider._objects import Object, dig, labels_of, name_of


def _is_submitter(pod: Object) -> bool:
    return JOB_NAME_LABEL in labels_of(pod)


class RayJob(Kind):
    name = "RayJob"
    pod_label = JOB_NAME_LABEL
    judged_by_pods = False
    pod_paths = tuple(path.replace("spec", "spec.rayClusterSpec", 1) for path in RayCluster.pod_paths)
    reads = (
        "status.jobDeploymentStatus",
        "status.jobStatus",
        "status.reason",
        "status.message",
        "status.endTime",
        "status.rayJobInfo.endTime",
        "status.rayClusterName",
    )

    @property
    def pod_labels(self) -> tuple[str, ...]:
        return self.pod_label, CLUSTER_LABEL

    def job_name(self, label: str, value: str) -> str:
        # KubeRay names the cluster <job>-<random>, and before 1.4 <job>-raycluster-<random>.
        return value.rpartition("-")[0].removesuffix("-raycluster") if label == CLUSTER_LABEL else value

    def pod_selectors(self, job: Object) -> dict[str, str]:
        cluster = dig(job, "status", "rayClusterName")
        return super().pod_selectors(job) | ({CLUSTER_LABEL: cluster} if cluster else {})

    def ending(self, job: Object) -> Ending | None:
        status = dig(job, "status", default={})
        deployment, outcome = status.get("jobDeploymentStatus"), status.get("jobStatus")
        if deployment not in ("Complete", "Failed", "ValidationFailed"):
            return None
        # The two fields can contradict each other. Only their agreement is a success.
        summary = f"jobDeploymentStatus is {deployment} and jobStatus is {outcome or 'not set'}"
        return Ending(
            succeeded=(deployment, outcome) == ("Complete", "SUCCEEDED"),
            at=moment(status.get("endTime")),
            reason=deployment if deployment == "ValidationFailed" else status.get("reason") or "",
            message=f"{summary}: {status['message']}" if status.get("message") else summary,
        )

    def idle_since(self, job: Object, pods: Sequence[Object]) -> float | None:
        if dig(job, "status", "jobStatus") in ("SUCCEEDED", "FAILED", "STOPPED") and (
            ended := moment(dig(job, "status", "rayJobInfo", "endTime"))
        ):
            return ended
        submitters = [pod for pod in pods if _is_submitter(pod)]
        if any(dig(pod, "status", "phase") not in ("Succeeded", "Failed") for pod in submitters):
            return None
        return latest(
            moment(dig(container, "state", "terminated", "finishedAt"))
            for pod in submitters
            for container in dig(pod, "status", "containerStatuses", default=())
        )

    def can_spare(self, pod: Object) -> bool:
        return is_worker(pod)

    def reports_running(self, job: Object) -> bool | None:
        submitted = dig(job, "status", "jobStatus") not in (None, "", "PENDING")
        return submitted and dig(job, "status", "jobDeploymentStatus") == "Running"

    def expected_pods(self, job: Object, jobs: Sequence[Object], pods: Sequence[Object]) -> int:
        return 1

    def ranks(self, job: Object, jobset: Object | None, pods: Sequence[Object]) -> list[int | None]:
        nodes = head_first(pods)
        return [0 if _is_submitter(pod) else 1 + nodes[name_of(pod)] for pod in pods]
