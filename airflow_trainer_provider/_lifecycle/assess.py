"""From the objects as they are now to one JobState. The order in which they arrived plays no part."""

import math
from collections.abc import Sequence
from dataclasses import replace

from airflow_trainer_provider._lifecycle import queueing
from airflow_trainer_provider._lifecycle.crashes import first_cause
from airflow_trainer_provider._lifecycle.departures import Departures
from airflow_trainer_provider._lifecycle.failure_cause import explain_ending
from airflow_trainer_provider._lifecycle.fields import (
    changed_at,
    condition,
    created_at,
    earliest,
    is_deleting,
    latest,
    moment,
    namespace_of,
    quote,
)
from airflow_trainer_provider._lifecycle.kinds import Ending
from airflow_trainer_provider._lifecycle.kinds.jobset import drain_restarts
from airflow_trainer_provider._lifecycle.pod_progress import explain_progress, idle_since
from airflow_trainer_provider._lifecycle.pods import (
    Pod,
    current,
    generation,
    glimpsed,
    holds_resources,
    ranked,
)
from airflow_trainer_provider._lifecycle.sidecars import Sidecars
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import (
    Cause,
    Explanation,
    Interruption,
    JobState,
    Phase,
    Reason,
)
from airflow_trainer_provider._objects import PRIORITY_LABEL, QUEUE_LABEL, dig, labels_of, name_of

# Trainer also emits this, harmlessly, after any preemption: it counts only while the JobSet is out of step.
_CREATION_FAILED = "TrainJobResourcesCreationFailed"


def assess(snapshot: Snapshot) -> JobState:
    pods = current(snapshot)
    state = _facts(snapshot, pods)
    departures = Departures(ranked(snapshot), pods, state.admitted_at)
    state = replace(state, lost_nodes=departures.lost_nodes)
    if ending := snapshot.kind.ending(snapshot.job) or _finished_outside_its_queue(snapshot, state, pods):
        return _ended(state, snapshot, pods, ending)
    if is_deleting(snapshot.job):
        gone = deleted(state.kind, state.namespace, state.name)
        return replace(state, phase=gone.phase, reason=gone.reason, message=gone.message)

    sidecars = Sidecars(snapshot, pods)
    escaped = _escaped_its_queue(snapshot, state, pods)
    phase, reason, text = (
        (not escaped and (_before_admission(snapshot, state) or _not_resumed(snapshot, state)))
        or sidecars.explanation()
        or explain_progress(snapshot, pods, departures, state.launched_at)
    )
    if escaped:
        text += (
            f' Kueue has suspended it, but its pods go on outside the quota of queue "{state.queue}". '
            "Its runtime was probably edited: give a changed runtime a new name."
        )
    overdue_since = None
    if phase is Phase.RUNNING:
        since, overdue_since = state.started_at, idle_since(snapshot, pods)
    elif phase is Phase.STARTING:
        # Without a pod there is no telling a job that never started from one that is between two tries.
        since = state.launched_at if any(pod.is_live for pod in pods) else None
    else:
        since, overdue_since = state.queued_at, queueing.requeue_due_at(snapshot.workload)
        if overdue_since is not None:  # Kueue waits for the pods, which may be saving until they are killed.
            deadlines = (moment(dig(pod, "metadata", "deletionTimestamp")) for pod in snapshot.pods)
            overdue_since = latest([overdue_since, *deadlines])
    if reason in (Reason.NODE_LOST, Reason.STOPPING):
        overdue_since = departures.killed_at if reason is Reason.STOPPING else None
    past_queue = phase in (Phase.STARTING, Phase.RUNNING)
    return replace(
        state,
        phase=phase,
        reason=reason,
        message=f"{state.title} {text}",
        admitted=past_queue or queueing.is_admitted(snapshot.workload),
        held=reason is Reason.SUSPENDED or queueing.is_held(snapshot.workload),
        since=since,
        overdue_since=overdue_since,
    )


def assess_without_sidecars(snapshot: Snapshot) -> JobState | None:
    """The verdict, if sidecars are all that it waits for."""
    sidecars = Sidecars(snapshot, current(snapshot))
    if not (ending := sidecars.ending()):
        return None
    state = _ended(_facts(snapshot, sidecars.pods), snapshot, sidecars.pods, ending)
    return replace(state, message=f"{state.message}\n{sidecars.note()}")


def _ended(state: JobState, snapshot: Snapshot, pods: Sequence[Pod], ending: Ending) -> JobState:
    ran = queueing.is_admitted(snapshot.workload) or snapshot.workload is None
    # The work ends, and its leftover pods are deleted, some time before the job itself says so.
    signs = condition(snapshot.jobset, "Completed"), condition(snapshot.job, "SuccessCriteriaMet")
    since = earliest([ending.at, *map(changed_at, signs)]) or latest(pod.finished_at for pod in pods)
    started_at = state.started_at or (state.admitted_at if ending.succeeded else None)
    return explain_ending(
        replace(state, admitted=ran, since=since, started_at=started_at), snapshot, pods, ending
    )


def deleted(kind: str, namespace: str, name: str) -> JobState:
    state = JobState(kind, namespace, name, Phase.FAILED, Reason.DELETED)
    text = (
        "was deleted before it was seen to finish. If that was not meant, look for who did in the audit log."
    )
    return replace(state, message=f"{state.title} {text}")


def _facts(snapshot: Snapshot, pods: Sequence[Pod]) -> JobState:
    """All that does not depend on the phase."""
    job, workload = snapshot.job, snapshot.workload
    resumed_at = changed_at(condition(job, "Suspended", "False"))
    suspended_at = changed_at(condition(job, "Suspended"))
    admitted_at = changed_at(condition(workload, "Admitted")) or resumed_at
    if workload is None and not snapshot.kind.is_suspended(job):
        admitted_at = admitted_at or created_at(job)
    launched_at = latest([admitted_at, resumed_at, *[pod.created_at for pod in pods]])
    return JobState(
        kind=job["kind"],
        namespace=namespace_of(job),
        name=name_of(job),
        phase=Phase.PENDING,
        queue=dig(workload, "spec", "queueName") or labels_of(job).get(QUEUE_LABEL),
        workload=name_of(workload) if workload else None,
        evictions=queueing.evictions(workload) + drain_restarts(snapshot.any_jobset),
        false_starts=queueing.evictions(workload, "PodsReadyTimeout"),
        ready=queueing.is_admitted(workload) and bool(condition(workload, "PodsReady")),
        generation=generation(snapshot),
        accelerators=_accelerators(pods),
        interruption=_interruption(snapshot, pods, launched_at),
        queued_at=queueing.evicted_at(workload) or (None if workload else suspended_at) or created_at(job),
        admitted_at=admitted_at,
        launched_at=launched_at,
        setback=_setback([*glimpsed(snapshot), *pods]),
        deserted_at=_deserted_at(snapshot, pods, launched_at),
        started_at=_started_at(snapshot, pods, admitted_at),
    )


def _setback(pods: Sequence[Pod]) -> Cause | None:
    return None if all(pod.is_well for pod in pods) else first_cause(pods, stopped_too=False)


def _accelerators(pods: Sequence[Pod]) -> int:
    """A pod that has ended still counts, until another has taken its place."""
    counted = [pod for pod in pods if pod.is_live]
    if len(counted) < len(pods):
        counted += [pod for pod in {pod.place: pod for pod in pods}.values() if not pod.is_live]
    return sum(pod.accelerators for pod in counted)


def _started_at(snapshot: Snapshot, pods: Sequence[Pod], admitted_at: float | None) -> float | None:
    """When the last rank first ran: until then the others only waited for it."""
    if not pods:
        return changed_at(condition(snapshot.workload, "PodsReady"))
    by_rank: dict[int | None, float] = {}
    for pod in pods:
        if pod.started_at and (admitted_at or 0) <= pod.started_at < by_rank.get(pod.rank, math.inf):
            by_rank[pod.rank] = pod.started_at
    is_gang = snapshot.kind.judged_by_pods and snapshot.kind.quorum(snapshot.job) is None
    return latest(by_rank.values()) if is_gang else earliest(by_rank.values())


def _deserted_at(snapshot: Snapshot, pods: Sequence[Pod], launched_at: float | None) -> float | None:
    """When a rank last exited with 0 before the newest pod came, where ranks work together."""
    if snapshot.kind.name == "Job" or snapshot.kind.quorum(snapshot.job) is not None:
        return None
    if not (done := [pod for pod in pods if pod.phase == "Succeeded" and not is_deleting(pod.obj)]):
        return None
    newest = {pod.group for pod in pods if pod.created_at == launched_at}
    return latest(
        at for pod in done if pod.group in newest if (at := pod.finished_at) and at <= (launched_at or 0)
    )


def _interruption(snapshot: Snapshot, pods: Sequence[Pod], launched_at: float | None) -> Interruption | None:
    """The first time that its work was cut short, unless it has been launched again since."""
    if not snapshot.kind.judged_by_pods:
        return None
    kind, job = snapshot.kind, snapshot.job
    leaders = [pod for pod in pods if pod.rank == 0]

    def matters(pod: Pod, cut: Interruption) -> bool:
        if pod.rank == 0 or kind.quorum(job) is not None:
            return pod.rank == 0
        # An MPI job's nodes are deleted in the ordinary course of things, once its launcher is done.
        return cut.evicted or not any(
            leader.group == "launcher" and not cut.spoils(leader.finished_at) and leader.finished_at
            for leader in leaders
        )

    def when(pod: Pod, cut: Interruption) -> float:
        # Times are whole seconds. A pod that this launch started was stopped after it, even in the same one.
        replaced = any(other.rank == pod.rank and other.name != pod.name for other in pods)
        return cut.at + 0.5 if cut.at == pod.started_at == launched_at and not replaced else cut.at

    found = [
        replace(
            cut,
            at=when(pod, cut),
            vital=holds_resources(pod.obj) and kind.needs(job, snapshot.any_jobset, pod.obj),
        )
        for pod in [*glimpsed(snapshot), *pods]
        if (cut := pod.interruption) and matters(pod, cut)
    ]
    if not pods and (evicted_at := changed_at(condition(snapshot.workload, "Evicted"))):
        found.append(Interruption("", evicted_at, evicted=True))
    return min(
        (each for each in found if each.at > (launched_at or 0)),
        key=lambda each: (each.at, not each.evicted, not each.vital),
        default=None,
    )


def _escaped_its_queue(snapshot: Snapshot, state: JobState, pods: Sequence[Pod]) -> bool:
    """Kueue drops the Workload of a job whose runtime has changed, and Trainer then cannot suspend its JobSet."""
    if not (state.queue and "JobSet" in snapshot.kind.children and snapshot.kind.is_suspended(snapshot.job)):
        return False
    if condition(snapshot.workload, "Evicted") or dig(snapshot.jobset, "spec", "suspend"):
        return False
    return any(not is_deleting(pod.obj) if snapshot.jobset else pod.is_live for pod in pods)


def _finished_outside_its_queue(snapshot: Snapshot, state: JobState, pods: Sequence[Pod]) -> Ending | None:
    """Kueue suspends such a job's JobSet as soon as its pods end, and it may then never be marked complete."""
    kind, job, jobset = snapshot.kind, snapshot.job, snapshot.jobset
    suspended = jobset and (kind.is_suspended(job) or dig(jobset, "spec", "suspend"))
    if not (state.queue and suspended) or condition(snapshot.workload, "Evicted"):
        return None
    done = [pod.obj for pod in pods if pod.phase == "Succeeded" and not is_deleting(pod.obj)]
    return Ending(succeeded=True, at=None) if done and kind.is_done(job, jobset, done) else None


def _before_admission(snapshot: Snapshot, state: JobState) -> Explanation | None:
    job, workload = snapshot.job, snapshot.workload
    lacks_jobset = "JobSet" in snapshot.kind.children and snapshot.jobset is None and not snapshot.pods
    is_missing = lacks_jobset and snapshot.sees("JobSet")
    # Where JobSets cannot be read, a job that was never held back has no other excuse for the event.
    never_held = not condition(job, "Suspended") and not condition(job, "Suspended", "False")
    no_pod_came = lacks_jobset and snapshot.sees("Pod") and never_held
    if (is_missing or no_pod_came) and (event := snapshot.last_event(_CREATION_FAILED)):
        said = quote((event.get("message") or "").removeprefix("TrainJob resources reconciliation failed: "))
        text = f"cannot start: Trainer cannot create its JobSet: {said}. Fix the job or its runtime."
        return Explanation(Phase.PENDING, Reason.CONTROLLER_ERROR, text)

    if workload is not None:
        return None if queueing.is_admitted(workload) else queueing.explain_wait(workload)
    if not snapshot.kind.is_suspended(job):
        if is_missing:
            return Explanation(Phase.PENDING, None, "waits for Trainer's controller to create its JobSet.")
        return None
    if state.queue is None:
        text = f"is suspended and in no queue. Set {'.'.join(snapshot.kind.suspend_path)} to false to run it."
        return Explanation(Phase.PENDING, Reason.SUSPENDED, text)
    if not snapshot.sees("Workload"):
        text = f'waits in queue "{state.queue}". Workloads cannot be read, so the cause is not known.'
        return Explanation(Phase.QUEUED, Reason.WAITING_FOR_QUOTA, text)
    text = f'is not in queue "{state.queue}" yet: Kueue has made no Workload for it. If this lasts, '
    classes = sorted({name for spec in snapshot.pod_specs if (name := spec.get("priorityClassName"))})
    if priority := labels_of(job).get(PRIORITY_LABEL):
        text += f'check that the WorkloadPriorityClass "{priority}" exists. If it does, '
    elif classes:
        named = " or ".join(f'"{name}"' for name in classes)
        text += (
            f"the PriorityClass {named} that its pods name is probably missing: "
            "create it, or remove priorityClassName. If it exists, "
        )
    text += f"check that Kueue is running and manages {state.kind}s."
    return Explanation(Phase.PENDING, Reason.NO_WORKLOAD, text)


def _not_resumed(snapshot: Snapshot, state: JobState) -> Explanation | None:
    if snapshot.is_remote:
        return None
    if snapshot.kind.is_suspended(snapshot.job):
        said = condition(snapshot.workload, "Finished").get("message")
        text = (
            f"is admitted and waits for Kueue to resume it{f' ({quote(said)})' if said else ''}. If this lasts, "
            f"check Kueue's log, and that its version supports this cluster's {state.kind}."
        )
        return Explanation(Phase.STARTING, Reason.NOT_RESUMED, text)
    if dig(snapshot.jobset, "spec", "suspend"):
        text = (
            "waits for Trainer to resume its JobSet. If this lasts, its runtime was probably edited "
            "since the job was made: submit it again, and give a changed runtime a new name."
        )
        if snapshot.last_event(_CREATION_FAILED, since=state.admitted_at):
            text += f"\nIts {_CREATION_FAILED} events have Trainer's own words."
        return Explanation(Phase.STARTING, Reason.NOT_RESUMED, text)
    return None
