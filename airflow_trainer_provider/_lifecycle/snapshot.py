"""One job and the objects that belong to it, as they are now."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from airflow_trainer_provider._lifecycle.fields import (
    condition,
    created_at,
    each_at,
    is_deleting,
    last_seen_at,
    moment,
    namespace_of,
    uid_of,
)
from airflow_trainer_provider._lifecycle.kinds import KINDS, Kind
from airflow_trainer_provider._lifecycle.kinds.jobset import UID_LABEL
from airflow_trainer_provider._lifecycle.pods import Roster
from airflow_trainer_provider._objects import (
    JOB_UID_LABEL,
    PREFIX,
    Object,
    annotations_of,
    dig,
    labels_of,
    name_of,
)


@dataclass(frozen=True)
class Snapshot:
    job: Object
    workload: Object | None = None
    jobset: Object | None = None
    jobs: Sequence[Object] = ()
    pods: Sequence[Object] = ()
    events: Sequence[Object] = ()
    unseen: frozenset[str] = frozenset()  # Kinds that could not be read, whose absence so proves nothing.
    glimpses: Sequence[Object] = ()  # Pods in trouble, as a watch showed them since the last look.
    roster: Roster = field(default_factory=Roster, compare=False, repr=False)

    @property
    def kind(self) -> Kind:
        return KINDS[self.job["kind"]]

    @property
    def any_jobset(self) -> Object | None:
        """The job's JobSet, which may be the job itself."""
        return self.job if self.job["kind"] == "JobSet" else self.jobset

    @property
    def pod_specs(self) -> list[Object]:
        """The pods that the job asks for, before any webhook has changed them."""
        owners = [self.job, *filter(None, [self.jobset]), *self.jobs]
        return [
            spec for obj in owners for path in KINDS[obj["kind"]].pod_paths for spec in each_at(obj, path)
        ]

    @property
    def is_remote(self) -> bool:
        """Whether MultiKueue runs it on another cluster."""
        managers = dig(self.job, "spec", "managedBy"), dig(self.job, "spec", "runPolicy", "managedBy")
        return "kueue.x-k8s.io/multikueue" in managers or bool(dig(self.workload, "status", "clusterName"))

    def sees(self, kind: str) -> bool:
        return kind not in self.unseen and not (self.is_remote and kind in ("JobSet", "Job", "Pod"))

    def last_event(self, *reasons: str, since: float | None = None) -> Object:
        """The latest event with one of these reasons, or an empty, false one."""
        found = (e for e in self.events if e.get("reason") in reasons and last_seen_at(e) >= (since or 0))
        return max(found, key=lambda event: (last_seen_at(event), name_of(event)), default={})


def gather(
    job: Object,
    objects: Iterable[Object],
    unseen: frozenset[str] = frozenset(),
    glimpses: Iterable[Object] = (),
    roster: Roster | None = None,
) -> Snapshot:
    """Pick what belongs to `job`, leaving what an earlier job of the same name left behind."""
    kind, family = KINDS[job["kind"]], _Family(job)
    by_kind: dict[str, list[Object]] = defaultdict(list)
    for obj in objects:
        by_kind[obj.get("kind", "")].append(obj)

    namesakes = [
        obj for obj in by_kind["JobSet"] if "JobSet" in kind.children and name_of(obj) == name_of(job)
    ]
    jobset = next(reversed(family.members(namesakes)), None)
    jobset_uid = uid_of(job if kind.name == "JobSet" else jobset)
    selectors = kind.pod_selectors(job).items()

    def labelled(candidates: Iterable[Object]) -> tuple[Object, ...]:
        return family.members(
            obj
            for obj in candidates
            if not (labels := labels_of(obj)).items().isdisjoint(selectors)
            and (not jobset_uid or labels.get(UID_LABEL, jobset_uid) == jobset_uid)
        )

    jobs = labelled(by_kind["Job"]) if "Job" in kind.children else ()
    offered, roster = by_kind["Pod"], roster or Roster()

    def choose() -> list[int]:
        indexes = {id(pod): index for index, pod in enumerate(offered)}
        return [indexes[id(pod)] for pod in labelled(offered)]

    context = uid_of(job), jobset_uid, selectors, frozenset(family.strangers)
    pods = tuple(map(offered.__getitem__, roster.members.get(offered, context, choose)))
    glimpsed = labelled(glimpses)
    workload = max(
        (
            obj
            for obj in by_kind["Workload"]
            if labels_of(obj).get(JOB_UID_LABEL) == uid_of(job) and namespace_of(obj) == namespace_of(job)
        ),
        key=lambda obj: (not is_deleting(obj), not condition(obj, "Finished"), created_at(obj) or 0),
        default=None,
    )
    events = _about(by_kind["Event"], [job, workload, jobset, *jobs], pods)
    return Snapshot(job, workload, jobset, jobs, pods, events, frozenset(unseen), glimpsed, roster)


class _Family:
    """Tells a job's descendants from a namesake's. It must be shown owners before what they own."""

    def __init__(self, job: Object) -> None:
        self._kind, self._uid, self._namespace = job["kind"], uid_of(job), namespace_of(job)
        self._born = created_at(job) or 0
        self.strangers: set[str] = set()

    def members(self, candidates: Iterable[Object]) -> tuple[Object, ...]:
        """Oldest first."""
        kept = []
        for obj in candidates:
            metadata = obj.get("metadata") or {}
            if (metadata.get("namespace") or "") != self._namespace:
                continue
            created = moment(metadata.get("creationTimestamp")) or 0
            if 0 < created < self._born or any(map(self._is_stranger, metadata.get("ownerReferences") or ())):
                self.strangers.add(uid_of(obj))
            else:
                kept.append((created, str(metadata.get("name") or ""), obj))
        return tuple(map(itemgetter(2), sorted(kept, key=itemgetter(0, 1))))

    def _is_stranger(self, owner: Object) -> bool:
        uid = owner.get("uid")
        return uid in self.strangers or (owner.get("kind") == self._kind and uid != self._uid)


def _about(
    events: Sequence[Object], others: Sequence[Object | None], pods: Sequence[Object]
) -> tuple[Object, ...]:
    if not events:
        return ()
    # A pod names its Job, so that Job's events are found even where Jobs cannot be read.
    owners = (owner for pod in pods for owner in dig(pod, "metadata", "ownerReferences", default=()))
    uids = {*map(uid_of, [*others, *pods]), *(owner.get("uid") for owner in owners)} - {""}
    return tuple(event for event in events if dig(event, "involvedObject", "uid", default="") in uids)


def _under(prefix: str, names: str) -> list[str]:
    return [f"{prefix}.{name}" for name in names.split()]


def _tree(paths: Iterable[str]) -> Object:
    root: Object = {}
    for path in paths:
        node = root
        for key in path.split("."):
            node = node.setdefault(key, {})
    return root


_COMMON = (
    "apiVersion",
    "kind",
    *_under("metadata", "name namespace uid resourceVersion labels creationTimestamp deletionTimestamp"),
    *_under("metadata", "deletionGracePeriodSeconds ownerReferences.kind ownerReferences.uid"),
    *_under("status.conditions", "type status reason message lastTransitionTime"),
)
_CONTAINER = "name image restartCount state lastState"
_READS = {
    "Workload": (
        *("metadata.generation", "status.conditions.observedGeneration"),
        *_under("spec", "active queueName podSets.count podSets.template.spec.containers.resources.limits"),
        *_under("status", "clusterName schedulingStats requeueState"),
        *_under("status.admissionChecks", "name state message"),
    ),
    "Pod": (
        *_under("spec", "nodeName restartPolicy containers.resources"),
        *_under("status", "phase reason message startTime"),
        *_under("status.containerStatuses", _CONTAINER),
        *_under("status.initContainerStatuses", _CONTAINER),
    ),
    "Event": (
        *("type", "reason", "message", "eventTime", "lastTimestamp", "series.lastObservedTime"),
        *_under("involvedObject", "kind name uid"),
    ),
} | {
    name: (
        *(*kind.reads, ".".join(kind.suspend_path), "spec.managedBy", "spec.runPolicy.managedBy"),
        *(read for path in kind.pod_paths for read in _under(path, "priorityClassName containers.name")),
    )
    for name, kind in KINDS.items()
}
_TREES = {kind: _tree((*_COMMON, *paths)) for kind, paths in _READS.items()}
_COMMON_TREE = _tree(_COMMON)


def _project(value: Any, tree: Object) -> Any:
    if tree and isinstance(value, list):
        return [_project(item, tree) for item in value]
    if tree and isinstance(value, dict):
        return {key: _project(value[key], branch) for key, branch in tree.items() if key in value}
    return value


def slim(obj: Object) -> Object:
    """Only what is read here, and our own annotations: a watch holds thousands of these."""
    kept = _project(obj, _TREES.get(obj.get("kind", ""), _COMMON_TREE))
    if ours := {key: value for key, value in annotations_of(obj).items() if key.startswith(f"{PREFIX}/")}:
        kept["metadata"]["annotations"] = ours
    return kept
