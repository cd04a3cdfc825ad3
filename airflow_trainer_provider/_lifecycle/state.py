"""What a job is doing, in the words that the whole package uses."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

from airflow_trainer_provider._stored import dump, later


class Phase(StrEnum):
    PENDING = "pending"
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


class Reason(StrEnum):
    NO_WORKLOAD = "NoWorkload"
    CONTROLLER_ERROR = "ControllerError"
    SUSPENDED = "Suspended"

    WAITING_FOR_QUOTA = "WaitingForQuota"
    PREEMPTED = "Preempted"
    PODS_READY_TIMEOUT = "PodsReadyTimeout"
    ADMISSION_CHECK = "AdmissionCheck"
    QUEUE_STOPPED = "QueueStopped"
    QUEUE_NOT_FOUND = "QueueNotFound"
    EXCEEDS_QUOTA = "ExceedsQuota"
    RESOURCE_NOT_COVERED = "ResourceNotCovered"
    NO_MATCHING_FLAVOR = "NoMatchingFlavor"
    MISCONFIGURED = "Misconfigured"
    DEACTIVATED = "Deactivated"

    UNSCHEDULABLE = "Unschedulable"
    NAMESPACE_QUOTA = "NamespaceQuota"
    NOT_RESUMED = "NotResumed"
    IMAGE_PULL = "ImagePull"
    CONTAINER_CONFIG = "ContainerConfig"
    POD_SECURITY = "PodSecurity"
    VOLUME = "Volume"

    CRASH_LOOP = "CrashLoop"
    SIDECAR = "Sidecar"
    SIDECAR_AT_WORK = "SidecarAtWork"
    NODE_LOST = "NodeLost"
    STOPPING = "Stopping"
    STALLED = "Stalled"
    DIVERGED = "Diverged"

    EXIT_CODE = "ExitCode"
    OOM_KILLED = "OOMKilled"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    POD_EVICTED = "PodEvicted"
    EPHEMERAL_STORAGE = "EphemeralStorage"
    NODE_PRESSURE = "NodePressure"
    DELETED = "Deleted"
    STOPPED = "Stopped"  # By the local backend.
    UNKNOWN = "Unknown"


# The job asks its queue for something that the queue cannot give, however long or often it asks.
WRONG_QUEUE = frozenset(
    {
        Reason.QUEUE_NOT_FOUND,
        Reason.EXCEEDS_QUOTA,
        Reason.RESOURCE_NOT_COVERED,
        Reason.NO_MATCHING_FLAVOR,
        Reason.MISCONFIGURED,
    }
)
SIDECARS = frozenset({Reason.SIDECAR, Reason.SIDECAR_AT_WORK})
# Another try would end in the same way.
HOPELESS = WRONG_QUEUE | SIDECARS | {Reason.POD_SECURITY}
# These vanish each time that a pod or container is tried again, without having been cured.
RECURRING = frozenset({Reason.IMAGE_PULL, Reason.CONTAINER_CONFIG, Reason.VOLUME, Reason.CRASH_LOOP})
# Every healthy job in a queue is in these until a controller has had its turn.
PASSING = frozenset({Reason.NO_WORKLOAD, Reason.NOT_RESUMED})
BLOCKING = (
    HOPELESS
    | RECURRING
    | PASSING
    | {Reason.CONTROLLER_ERROR, Reason.SUSPENDED, Reason.DEACTIVATED, Reason.NODE_LOST}
)


class Explanation(NamedTuple):
    """Part of a verdict. `text` goes on from the job's title: "TrainJob ml/sft" + " is running."."""

    phase: Phase
    reason: Reason | None
    text: str


@dataclass(frozen=True)
class PodFailure:
    pod: str
    container: str | None  # None where the pod failed before any container ran.
    rank: int | None
    exit_code: int | None
    node: str | None = later(None)


@dataclass(frozen=True)
class Cause:
    """Why a pod failed. `text` begins with the pod."""

    reason: Reason
    text: str
    failure: PodFailure | None = None
    bad_input: bool = False
    unlucky: bool = False  # Its node turned it away, and the next need not.
    attempt: int = 0  # How often its JobSet had restarted by then.


@dataclass(frozen=True)
class Interruption:
    """A pod was told to stop while it was still at work."""

    pod: str
    at: float
    evicted: bool  # As opposed to plainly deleted.
    vital: bool = later(False)  # It was seen to run on after that, in a job that cannot end without it.

    def spoils(self, finished_at: float | None) -> bool:
        """Whether a success at that time may be no more than a program's polite answer to SIGTERM."""
        if self.vital:
            return True
        if finished_at is None:
            return self.evicted
        # Times are whole seconds, and controllers delete leftover pods in the second that a job ends.
        return self.at <= finished_at if self.evicted else self.at < finished_at


@dataclass(frozen=True)
class JobState:
    kind: str
    namespace: str
    name: str
    phase: Phase
    reason: Reason | None = None
    message: str = ""

    admitted: bool = False
    queue: str | None = None
    workload: str | None = None
    held: bool = False  # A person suspended or deactivated it.
    evictions: int = 0
    false_starts: int = 0  # The evictions that came because its pods were not ready in time.
    ready: bool = False  # Kueue has seen all its pods ready.
    generation: int = later(0)  # How often its JobSet has restarted.
    accelerators: int = later(0)  # What its pods ask for, together.
    lost_nodes: tuple[str, ...] = later(())  # Also where the job can do without their pods.

    failure: PodFailure | None = None
    interruption: Interruption | None = None
    setback: Cause | None = later(None)  # Why a pod failed that may soon be gone.
    unlucky: bool = later(False)  # It failed only because a node turned a pod away.
    bad_input: bool = False
    outputs: Mapping[str, Any] = field(default_factory=dict)

    # By the cluster's clock, and None where the objects do not say.
    since: float | None = None  # The current phase began.
    queued_at: float | None = None  # It was created, or last evicted.
    admitted_at: float | None = None
    launched_at: float | None = None  # It was last resumed, or given a new pod.
    started_at: float | None = None  # Its pods began to run.
    deserted_at: float | None = later(None)  # A rank ended before that, and so missed the new pod.
    overdue_since: float | None = None  # It has been owed a verdict, a new place in the queue or a pod's end.

    @property
    def title(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}" if self.namespace else f"{self.kind} {self.name}"

    @property
    def blocked(self) -> bool:
        """Whether it probably needs a person."""
        return self.reason in BLOCKING

    @property
    def terminal(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    def shifted(self, seconds: float) -> Self:
        """With its times as a clock would give them that is ahead by `seconds`."""
        names = (
            "since",
            "queued_at",
            "admitted_at",
            "launched_at",
            "started_at",
            "deserted_at",
            "overdue_since",
        )
        times: dict[str, Any] = {name: (at := getattr(self, name)) and at + seconds for name in names}
        return replace(self, **times)

    def to_dict(self) -> dict[str, Any]:
        plain = {"phase": self.phase.value, "reason": self.reason and self.reason.value}
        return dump(self) | plain | {"blocked": self.blocked}
