"""How many accelerators a job asks for, also while it is queued and has no pods to count."""

from airflow_trainer_provider._lifecycle.fields import each_at
from airflow_trainer_provider._lifecycle.pods import accelerators_of
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import JobState, Phase
from airflow_trainer_provider._objects import dig


def accelerators_asked(state: JobState, snapshot: Snapshot) -> int:
    """A running job's pods know best, as Kueue may have admitted only some of them."""
    if state.phase is Phase.RUNNING and state.accelerators:
        return state.accelerators
    in_workload: int = sum(
        dig(pod_set, "count", default=1) * accelerators_of(dig(pod_set, "template"))
        for pod_set in each_at(snapshot.workload, "spec.podSets")
    )
    return in_workload or state.accelerators
