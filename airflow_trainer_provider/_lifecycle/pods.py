"""A job's pods: their ranks, their times, their results and their logs."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from airflow_trainer_provider._lifecycle.fields import (
    changed_at,
    condition,
    created_at,
    each_at,
    earliest,
    is_deleting,
    latest,
    moment,
    number_label,
    uid_of,
)
from airflow_trainer_provider._lifecycle.kinds.jobset import ATTEMPT_LABEL, group_of
from airflow_trainer_provider._lifecycle.memo import Memo
from airflow_trainer_provider._lifecycle.state import Interruption
from airflow_trainer_provider._objects import Object, dig, is_accelerator, name_of

if TYPE_CHECKING:
    from airflow_trainer_provider._lifecycle.snapshot import Snapshot

RESULT_LIMIT = 4096  # Bytes. The kubelet cuts a termination message here.


@dataclass(frozen=True)
class LogSource:
    pod: str
    uid: str
    container: str
    restart_count: int
    rank: int | None
    running: bool
    label: str


@dataclass(frozen=True)
class TerminationMessage:
    """What a container wrote to its termination message."""

    outputs: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    bad_input: bool = False
    unreadable: bool = False


@dataclass(frozen=True)
class Pod:
    """One version of a pod. All is worked out once, as a look at a large job mostly finds the same ones again."""

    obj: Object
    rank: int | None

    def __str__(self) -> str:
        return f"pod {self.name}" if self.rank is None else f"pod {self.name} (rank {self.rank})"

    @cached_property
    def name(self) -> str:
        return name_of(self.obj)

    @cached_property
    def uid(self) -> str:
        return uid_of(self.obj)

    @cached_property
    def generation(self) -> int:
        return number_label(self.obj, ATTEMPT_LABEL)

    @cached_property
    def created_at(self) -> float | None:
        return created_at(self.obj)

    @cached_property
    def order(self) -> tuple[bool, int, float, str]:
        return self.rank is not None, self.rank or 0, self.created_at or 0, self.name

    @cached_property
    def phase(self) -> str:
        return dig(self.obj, "status", "phase", default="Pending")

    @cached_property
    def init_containers(self) -> list[Object]:
        return dig(self.obj, "status", "initContainerStatuses", default=[])

    @cached_property
    def containers(self) -> list[Object]:
        return dig(self.obj, "status", "containerStatuses", default=[])

    @cached_property
    def is_live(self) -> bool:
        return holds_resources(self.obj) and not is_deleting(self.obj) and not self.is_lost

    @cached_property
    def is_well(self) -> bool:
        """Whether it runs, and nothing has ever gone wrong with it."""
        containers = self.init_containers + self.containers
        return (
            self.is_live
            and self.phase == "Running"
            and all(dig(each, "state", "running") is not None for each in self.containers)
            and not any(each.get("restartCount") or each.get("lastState") for each in containers)
            and not any(
                dig(each, "state", "waiting") or dig(each, "state", "terminated", "exitCode")
                for each in containers
            )
        )

    @cached_property
    def is_stopping(self) -> bool:
        return holds_resources(self.obj) and is_deleting(self.obj) and not self.is_lost

    @cached_property
    def is_lost(self) -> bool:
        return is_lost(self.obj)

    @cached_property
    def group(self) -> str:
        return group_of(self.obj)

    @cached_property
    def place(self) -> tuple[str, int | None]:
        """What it shares with a pod that replaces it."""
        return self.group, self.rank

    @cached_property
    def node(self) -> str | None:
        return dig(self.obj, "spec", "nodeName")

    @cached_property
    def accelerators(self) -> int:
        return accelerators_of(self.obj)

    @cached_property
    def grace(self) -> int:
        """The seconds that it was given to stop."""
        return dig(self.obj, "metadata", "deletionGracePeriodSeconds", default=0)

    @cached_property
    def killed_at(self) -> float | None:
        """When they end."""
        return moment(dig(self.obj, "metadata", "deletionTimestamp"))

    @cached_property
    def started_at(self) -> float | None:
        if self.phase == "Pending":
            return None
        states = [state for each in self.containers for state in dig(each, "state", default={}).values()]
        started = earliest(moment(dig(state, "startedAt")) for state in states)
        if started and not any(each.get("restartCount") for each in self.containers):
            return started
        accepted = moment(dig(self.obj, "status", "startTime"))
        return accepted or changed_at(condition(self.obj, "PodScheduled")) or self.created_at

    @cached_property
    def finished_at(self) -> float | None:
        if holds_resources(self.obj):
            return None
        everything = self.init_containers + self.containers
        return latest(moment(dig(each, "state", "terminated", "finishedAt")) for each in everything)

    @cached_property
    def interruption(self) -> Interruption | None:
        """Set if it was told to stop before it had finished."""
        if disruption := condition(self.obj, "DisruptionTarget"):
            asked = changed_at(disruption)
        elif asked := self.killed_at:
            asked -= self.grace
        if asked is None:
            return None
        found = Interruption(self.name, asked, evicted=bool(disruption))
        return found if holds_resources(self.obj) or found.spoils(self.finished_at) else None


def accelerators_of(pod: Object) -> int:
    # The API server refuses a request for a device that has no equal limit.
    limits = each_at(pod, "spec.containers.resources.limits")
    counts = (str(count) for each in limits for name, count in each.items() if is_accelerator(name))
    return sum(int(count) for count in counts if count.isdecimal())


def holds_resources(pod: Object) -> bool:
    """True also for one that is still stopping, or that would take resources if it were scheduled."""
    return dig(pod, "status", "phase") not in ("Succeeded", "Failed")


def is_lost(pod: Object) -> bool:
    """Whether its node has stopped answering for it. The pod's status is then stale, and it may still run."""
    if not holds_resources(pod):
        return False
    # The node controller turns Ready off and touches nothing else. A kubelet does so only for a container
    # that is not ready, or for a readiness gate.
    if (unready := condition(pod, "Ready", "False")) and condition(pod, "ContainersReady"):
        return unready.get("reason") != "ReadinessGatesNotReady"
    # A pod that was not ready yet shows nothing until the node's taint evicts it. One that runs may be
    # saving on a node that is tainted and well.
    tainted_out = condition(pod, "DisruptionTarget").get("reason") == "DeletionByTaintManager"
    return tainted_out and dig(pod, "status", "phase") == "Pending"


def in_trouble(pod: Object) -> bool:
    """Whether it shows what may be gone by the next look: a failure, or an order to stop while it runs."""
    if dig(pod, "status", "phase") == "Failed" or (is_deleting(pod) and holds_resources(pod)):
        return True
    ends = ("state.terminated.exitCode", "lastState.terminated.exitCode")
    return any(code for end in ends for code in each_at(pod, f"status.containerStatuses.{end}"))


class Roster:
    """Keeps what is known of a job's pods from one look to the next. A watch never changes an object in place."""

    def __init__(self) -> None:
        self.members = Memo[list[int]]()  # Which of the pods that `gather` was last offered are the job's.
        self._seating = Memo[list[tuple[int, Pod]]]()
        self._objects: Sequence[Object] | None = None
        self._pods: list[Pod] = []

    def ranked(self, snapshot: "Snapshot") -> Sequence[Pod]:
        if (objects := snapshot.pods) is not self._objects:
            seats = self._seating.get(objects, (snapshot.job, snapshot.jobset), lambda: self._seat(snapshot))
            for seat, (index, pod) in enumerate(seats):
                if pod.obj is not objects[index]:
                    seats[seat] = index, Pod(objects[index], pod.rank)
            self._objects, self._pods = objects, [pod for _, pod in seats]
        return self._pods

    def _seat(self, snapshot: "Snapshot") -> list[tuple[int, Pod]]:
        """Each pod in the order of ranks, with its index in the snapshot."""
        known = {id(pod.obj): pod for pod in self._pods}
        ranks = snapshot.kind.ranks(snapshot.job, snapshot.any_jobset, snapshot.pods)
        pods = [
            pod if (pod := known.get(id(obj))) and pod.rank == rank else Pod(obj, rank)
            for obj, rank in zip(snapshot.pods, ranks, strict=True)
        ]
        return sorted(enumerate(pods), key=lambda seat: seat[1].order)


def ranked(snapshot: "Snapshot") -> Sequence[Pod]:
    """Every pod, initializers first and then by rank and age."""
    return snapshot.roster.ranked(snapshot)


def generation(snapshot: "Snapshot") -> int:
    restarts = dig(snapshot.any_jobset, "status", "restarts", default=0)
    return max([restarts, *map(attrgetter("generation"), ranked(snapshot))])


def current(snapshot: "Snapshot") -> list[Pod]:
    """The pods that no restart of the JobSet has superseded."""
    newest = generation(snapshot)
    return [pod for pod in ranked(snapshot) if pod.generation == newest]


def glimpsed(snapshot: "Snapshot") -> Sequence[Pod]:
    return ranked(replace(snapshot, pods=snapshot.glimpses, roster=Roster())) if snapshot.glimpses else ()


def log_sources(snapshot: "Snapshot", ranks: Collection[int] | None) -> list[LogSource]:
    """The containers that have a log, in the order that they ran. Initializers are always among them."""
    sources = []
    wanted = [pod for pod in ranked(snapshot) if ranks is None or pod.rank is None or pod.rank in ranks]
    for pod in sorted(wanted, key=attrgetter("generation")):
        who = pod.group if pod.rank is None else f"rank {pod.rank}"
        for container in pod.init_containers + pod.containers:
            running = dig(container, "state", "running") is not None
            if running or any(dig(container, key, "terminated") for key in ("state", "lastState")):
                name, restarts = container["name"], dig(container, "restartCount", default=0)
                label = who if pod.containers == [container] else f"{who} {name}"
                running = running and holds_resources(pod.obj)
                sources.append(LogSource(pod.name, pod.uid, name, restarts, pod.rank, running, label))
    return sources


def _finite(text: str) -> float | None:
    """A loss of NaN is common, and neither JSON nor XCom can hold it."""
    return number if math.isfinite(number := float(text)) else None


def result_of(terminated: Object) -> TerminationMessage:
    text = str(terminated.get("message") or "").lstrip("\ufeff \t\r\n")
    if not text.startswith("{"):
        return TerminationMessage()
    if len(text.encode(errors="replace")) > RESULT_LIMIT or text.count("[") + text.count("{") > 256:
        return TerminationMessage(unreadable=True)
    try:
        data = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except ValueError:
        return TerminationMessage(unreadable=True)
    if data.get("format") == 1 and isinstance(data.get("error"), str):
        return TerminationMessage(error=data["error"], bad_input=data.get("bad_input") is True)
    if data.get("format") == 1 and isinstance(data.get("outputs"), dict):
        return TerminationMessage(data["outputs"])
    return TerminationMessage(data)
