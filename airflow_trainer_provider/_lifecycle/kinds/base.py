"""What differs from one kind of job to the next."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from airflow_trainer_provider._lifecycle.fields import changed_at, condition
from airflow_trainer_provider._objects import Object, dig, name_of


class Ending(NamedTuple):
    """A controller's last word on a job, in its own terms."""

    succeeded: bool
    at: float | None
    reason: str = ""
    message: str = ""


class Kind(ABC):
    name: ClassVar[str]
    pod_label: ClassVar[str]
    children: ClassVar[tuple[str, ...]] = ()
    suspend_path: ClassVar[tuple[str, ...]] = ("spec", "suspend")
    success_condition: ClassVar[str] = "Complete"
    # False where the controller asks the framework how the work went, and pods may come and go meanwhile.
    judged_by_pods: ClassVar[bool] = True
    pod_paths: ClassVar[tuple[str, ...]] = ()  # The dotted paths to the specs of its pods.
    work_containers: ClassVar[frozenset[str]] = frozenset()  # Any other beside one of these is a sidecar.
    # The dotted paths that are read, beyond metadata, conditions and `suspend_path`.
    reads: ClassVar[tuple[str, ...]] = ()

    @property
    def suspend_patch(self) -> Object:
        patch: Any = True
        for key in reversed(self.suspend_path):
            patch = {key: patch}
        return patch

    @property
    def pod_labels(self) -> tuple[str, ...]:
        """Each pod of a job of this kind bears one of these."""
        return (self.pod_label,)

    def job_name(self, label: str, value: str) -> str:
        """The job that a pod's label points to, for when the job itself is gone."""
        return value

    def pod_label_value(self, job: Object) -> str:
        return name_of(job)

    def pod_selectors(self, job: Object) -> dict[str, str]:
        """A pod that bears any one of these labels is the job's."""
        return {self.pod_label: self.pod_label_value(job)}

    def is_suspended(self, job: Object) -> bool:
        return bool(dig(job, *self.suspend_path))

    def ending(self, job: Object) -> Ending | None:
        # Failure is looked for first: a job that claims both has not succeeded.
        for name in ("Failed", self.success_condition):
            if found := condition(job, name):
                reason, message = found.get("reason") or "", found.get("message") or ""
                return Ending(name != "Failed", changed_at(found), reason, message)
        return None

    def outputs(self, job: Object) -> Mapping[str, Any]:
        return {}

    def idle_since(self, job: Object, pods: Sequence[Object]) -> float | None:
        """When the work ended, for a kind that is not judged by its pods."""
        return None

    def quorum(self, job: Object) -> int | None:
        """How many running pods are enough, for a job that does not need them all."""
        return None

    def can_spare(self, pod: Object) -> bool:
        """Whether a job that reports itself running, or has its quorum, goes on without this pod."""
        return True

    def needs(self, job: Object, jobset: Object | None, pod: Object) -> bool:
        """Whether it is certain that the job cannot succeed while this pod still runs."""
        return False

    def is_done(self, job: Object, jobset: Object | None, succeeded: Sequence[Object]) -> bool:
        """Whether the success of these pods makes the job's."""
        return len(succeeded) >= max(1, self.expected_pods(job, (), succeeded))

    @abstractmethod
    def reports_running(self, job: Object) -> bool | None:
        """What the job's own status says, or None if it says nothing."""

    @abstractmethod
    def expected_pods(self, job: Object, jobs: Sequence[Object], pods: Sequence[Object]) -> int:
        """How many pods it should have at least, by now."""

    @abstractmethod
    def ranks(self, job: Object, jobset: Object | None, pods: Sequence[Object]) -> list[int | None]:
        """Each pod's node rank. A pod that only prepares for the others has none."""
