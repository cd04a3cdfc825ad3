"""jobset.x-k8s.io JobSet."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import ClassVar

from airflow_trainer_provider._lifecycle.fields import whole
from airflow_trainer_provider._lifecycle.kinds.base import Kind
from airflow_trainer_provider._lifecycle.kinds.job import INDEX_LABEL, pods_wanted
from airflow_trainer_provider._objects import Object, dig, labels_of

UID_LABEL = "jobset.sigs.k8s.io/jobset-uid"
ATTEMPT_LABEL = "jobset.sigs.k8s.io/restart-attempt"
_GROUP_LABEL = "jobset.sigs.k8s.io/replicatedjob-name"
_JOB_INDEX_LABEL = "jobset.sigs.k8s.io/job-index"
_RULE_FILTERS = "onJobFailureReasons", "onJobFailureMessagePatterns", "targetReplicatedJobs"


def group_of(pod: Object) -> str:
    return labels_of(pod).get(_GROUP_LABEL, "node")


def drain_restarts(jobset: Object | None) -> int:
    """The restarts that no crash caused. The status gives no causes, so they follow from the failure policy."""
    restarts = dig(jobset, "status", "restarts", default=0)
    for rule in dig(jobset, "spec", "failurePolicy", "rules", default=()):
        if rule.get("onJobFailureReasons") == ["PodFailurePolicy"]:
            continue
        if rule.get("action") != "FailJobSet":
            break
        if not any(rule.get(key) for key in _RULE_FILTERS):
            return restarts  # Every other failure ends it.
    return max(0, restarts - dig(jobset, "status", "restartsCountTowardsMax", default=0))


def _seat(pod: Object) -> tuple[str, int, int]:
    """Its replicated job, which of that one's Jobs it is in, and its index there."""
    labels = labels_of(pod)
    return (
        labels.get(_GROUP_LABEL, "node"),
        whole(labels.get(_JOB_INDEX_LABEL)),
        whole(labels.get(INDEX_LABEL)),
    )


def _shapes(jobset: Object | None, seats: Iterable[tuple[str, int, int]]) -> dict[str, tuple[int, int]]:
    """Each replicated job's Jobs and pods per Job, guessed from the pods where the JobSet is not at hand."""
    shapes: dict[str, tuple[int, int]] = {}
    for group in dig(jobset, "spec", "replicatedJobs", default=()):
        size = dig(group, "template", "spec", "completions", default=1)
        shapes[group["name"]] = dig(group, "replicas", default=1), size
    for name, replica, index in sorted(seats):
        replicas, size = shapes.setdefault(name, (1, 1))
        if replica >= replicas or index >= size:
            shapes[name] = max(replicas, replica + 1), max(size, index + 1)
    return shapes


def _stages(jobset: Object | None) -> dict[str, int]:
    """How many replicated jobs must complete, one after another, before each may start."""
    stages: dict[str, int] = {}
    for group in dig(jobset, "spec", "replicatedJobs", default=()):  # It can depend only on earlier ones.
        stages[group["name"]] = max(
            (
                stages.get(other["name"], 0) + (other.get("status") == "Complete")
                for other in group.get("dependsOn") or ()
                if not other["name"].endswith("initializer")
            ),
            default=0,
        )
    return stages


class JobSet(Kind):
    name = "JobSet"
    pod_label = "jobset.sigs.k8s.io/jobset-name"
    children: ClassVar[tuple[str, ...]] = ("Job",)
    success_condition = "Completed"
    counts_field: ClassVar[str] = "replicatedJobsStatus"
    pod_paths = ("spec.replicatedJobs.template.spec.template.spec",)
    reads: ClassVar[tuple[str, ...]] = (
        "spec.failurePolicy.rules",
        "spec.successPolicy",
        "spec.replicatedJobs.dependsOn",
        "spec.replicatedJobs.name",
        "spec.replicatedJobs.replicas",
        "spec.replicatedJobs.template.spec.completions",
        "status.replicatedJobsStatus",
        "status.restarts",
        "status.restartsCountTowardsMax",
    )

    def needs(self, job: Object, jobset: Object | None, pod: Object) -> bool:
        policy = dig(jobset, "spec", "successPolicy", default={})
        targets = policy.get("targetReplicatedJobs") or [group_of(pod)]
        return policy.get("operator") == "All" and group_of(pod) in targets

    def is_done(self, job: Object, jobset: Object | None, succeeded: Sequence[Object]) -> bool:
        policy = dig(jobset, "spec", "successPolicy", default={})
        shapes, counts = _shapes(jobset, map(_seat, succeeded)), Counter(map(group_of, succeeded))
        enough = any if policy.get("operator") == "Any" else all
        targets = policy.get("targetReplicatedJobs") or shapes
        return enough(
            counts[group] >= replicas * size for group, (replicas, size) in shapes.items() if group in targets
        )

    def reports_running(self, job: Object) -> bool | None:
        groups = dig(job, "status", self.counts_field)
        return any(group.get("ready") for group in groups) if groups else None

    def expected_pods(self, job: Object, jobs: Sequence[Object], pods: Sequence[Object]) -> int:
        return sum(map(pods_wanted, jobs))

    def ranks(self, job: Object, jobset: Object | None, pods: Sequence[Object]) -> list[int | None]:
        seats = [_seat(pod) for pod in pods]
        shapes, stages = _shapes(jobset, seats), _stages(jobset)
        first_rank: dict[str, int] = {}
        totals: Counter[int] = Counter()  # Each stage has ranks of its own.
        # Under MPI the launcher prints for everyone, so it comes first.
        for group in sorted(shapes, key=lambda group: group != "launcher"):
            if not group.endswith("initializer"):
                first_rank[group] = totals[stages.get(group, 0)]
                totals[stages.get(group, 0)] += shapes[group][0] * shapes[group][1]
        return [
            first_rank[group] + replica * shapes[group][1] + index if group in first_rank else None
            for group, replica, index in seats
        ]
