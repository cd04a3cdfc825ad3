"""What Kueue's Workload says about a job that it has not admitted."""

import re

from airflow_trainer_provider._lifecycle.fields import changed_at, condition, moment, quote
from airflow_trainer_provider._lifecycle.state import Explanation, Phase, Reason
from airflow_trainer_provider._objects import Object, dig, name_of

# Kueue gives its causes as prose, one clause for each flavor that it tried. From 0.19 it may add a typed reason.
_BUSY = re.compile(r"insufficient unused quota for (?P<resource>\S+) in flavor (?P<flavor>[^\s,]+)")
_TOO_LARGE = re.compile(
    r"insufficient quota for (?P<resource>\S+) in flavor (?P<flavor>[^\s,]+), "
    r"(?:previously considered podsets requests \((?P<earlier>\S+)\) \+ )?"
    r"(?:current podset )?request (?:\((?P<asked>\S+)\) )?> maximum capacity "
    r"\((?:(?P<asked_old_style>\S+) > )?(?P<capacity>[^\s)]+)\)"
)
_NOT_COVERED = re.compile(r"resource (\S+) unavailable in ClusterQueue")
_MISMATCH = re.compile(
    r"untolerated taint|doesn't match node affinity|(?:not support|supports only) Topology"
)
_NO_TOPOLOGY = re.compile(r"no topology domains|no requested topology level|not contain the requested level")
_MERELY_WAITING = (
    "WaitingForQuota",
    "WaitingForPreemptedWorkloads",
    "WaitingForPodsReady",
    "PendingEvaluation",
)
_ASK_FOR_LESS = "Lower num_nodes or resources_per_node, or use a larger queue."
_SUIT_A_FLAVOR = "Change node_selector or tolerations, or use another queue."
_EXACT_POSITIONS = 10


def position_range(position: int | None) -> list[int] | None:
    """A range that holds `position`. It widens far back, so that one admission is not news to every job."""
    if not position:
        return None
    if position <= _EXACT_POSITIONS:
        return [position, position]
    high = 2 * _EXACT_POSITIONS
    while high < position:
        high *= 2
    return [high // 2 + 1, high]


def is_admitted(workload: Object | None) -> bool:
    # Admitted stays true until an evicted job's pods have gone.
    return (
        bool(condition(workload, "Admitted")) and not condition(workload, "Evicted") and _is_active(workload)
    )


def _is_active(workload: Object | None) -> bool:
    return dig(workload, "spec", "active", default=True)


def _deactivation_cause(workload: Object | None) -> str:
    """Why Kueue itself deactivated it, if it did."""
    evicted = condition(workload, "Evicted")
    if "DueTo" in (evicted.get("reason") or ""):
        return evicted["reason"].partition("DueTo")[2]
    return condition(workload, "DeactivationTarget").get("reason") or ""


def is_held(workload: Object | None) -> bool:
    return not _is_active(workload) and not _deactivation_cause(workload)


def evictions(workload: Object | None, reason: str | None = None) -> int:
    counts = dig(workload, "status", "schedulingStats", "evictions", default=())
    counted = sum(each.get("count", 0) for each in counts if reason in (None, each.get("reason")))
    evicted = condition(workload, "Evicted")
    return max(counted, 1) if evicted and reason in (None, evicted.get("reason")) else counted


def evicted_at(workload: Object | None) -> float | None:
    # Readmission overwrites the time of Evicted, and Requeued is then the nearest that is left.
    return changed_at(condition(workload, "Evicted") or condition(workload, "Requeued"))


def requeue_due_at(workload: Object | None) -> float | None:
    """When Kueue should have put an evicted Workload back in its queue, if it has not."""
    evicted = condition(workload, "Evicted")
    if not evicted or not _is_active(workload):
        return None
    if condition(workload, "QuotaReserved"):
        return changed_at(evicted)
    if condition(workload, "Requeued", "False").get("reason") in ("PodsReadyTimeout", "AdmissionCheck"):
        return moment(dig(workload, "status", "requeueState", "requeueAt"))
    return None


def explain_wait(workload: Object) -> Explanation:
    queue = f'queue "{dig(workload, "spec", "queueName", default="")}"'
    unreserved = condition(workload, "QuotaReserved", "False")
    if 0 < unreserved.get("observedGeneration", 0) < dig(workload, "metadata", "generation", default=0):
        unreserved = {}  # It may speak of a queue that the job has left.
    typed, said = unreserved.get("reason") or "", unreserved.get("message") or ""
    reason, text = (
        _deactivated(workload)
        or _barred(typed, said, queue)
        or _evicted(workload, queue)
        or _checking(workload, queue)
        or _waiting(said, queue)
    )
    return Explanation(Phase.QUEUED, reason, text)


def _deactivated(workload: Object) -> tuple[Reason, str] | None:
    if _is_active(workload):
        return None
    match _deactivation_cause(workload):
        case "":
            text = (
                f"is on hold: its Workload {name_of(workload)} was deactivated. Set its spec.active to true."
            )
        case "MaximumExecutionTimeExceeded":
            text = (
                "was deactivated by Kueue: it ran past its maximum execution time. "
                "Raise the label kueue.x-k8s.io/max-exec-time-seconds."
            )
        case "RequeuingLimitExceeded":
            text = (
                "was deactivated by Kueue: its pods were not ready in time, too many times. "
                "Check that the image can be pulled and that the nodes have room."
            )
        case cause:
            said = quote(condition(workload, "Evicted").get("message") or cause)
            text = f"was deactivated by Kueue: {said}. Look at its Workload {name_of(workload)}."
    return Reason.DEACTIVATED, text


def _barred(typed: str, said: str, queue: str) -> tuple[Reason, str] | None:
    """A typed reason decides. The prose adds detail where it agrees, and decides where there is none."""
    if typed in _MERELY_WAITING:
        return None
    misfits = (_never_fits(pod_set, queue) for pod_set in said.split("; "))
    told = _refused(said, queue) or next(filter(None, misfits), None)
    match typed, told:
        case "ExceedsMaxQuota", (Reason.EXCEEDS_QUOTA, _):
            return told
        case "ExceedsMaxQuota", _:
            return Reason.EXCEEDS_QUOTA, (
                f"can never be admitted: it asks for more than {queue} holds ({quote(said)}). {_ASK_FOR_LESS}"
            )
        case "NoMatchingFlavor", (Reason.NO_MATCHING_FLAVOR | Reason.RESOURCE_NOT_COVERED, _):
            return told
        case "NoMatchingFlavor", _:
            return _no_flavor(said, queue, _SUIT_A_FLAVOR)
        case "Suspended", _:
            return _stopped(said, queue)
        case "Misconfigured", None:
            return (
                Reason.MISCONFIGURED,
                f"cannot use {queue}: {quote(said)}. Put that right, in the job or the queue.",
            )
    return told


def _stopped(said: str, queue: str) -> tuple[Reason, str]:
    return Reason.QUEUE_STOPPED, (
        f"waits for {queue} to admit jobs again: {quote(said)}. If that is not planned, "
        "check the queue's stopPolicy and status."
    )


def _no_flavor(said: str, queue: str, fix: str) -> tuple[Reason, str]:
    why = quote(said.partition(": ")[2] or said)
    return Reason.NO_MATCHING_FLAVOR, f"can never be admitted: no flavor of {queue} suits it ({why}). {fix}"


def _refused(said: str, queue: str) -> tuple[Reason, str] | None:
    if re.search(r"Queue \S+ doesn't exist|doesn't match ClusterQueue selector", said):
        return Reason.QUEUE_NOT_FOUND, (
            f"cannot use {queue}: {quote(said)}. Set queue_name to one that `kubectl get localqueues` "
            "lists in its namespace, or have the queue set up."
        )
    if re.search(r"is (inactive|stopped)", said):
        return _stopped(said, queue)
    if re.search(r"LimitRange|resources? validation failed", said):
        return Reason.EXCEEDS_QUOTA, f"can never be admitted: {quote(said)}. Change resources_per_node."
    return None


def _never_fits(said: str, queue: str) -> tuple[Reason, str] | None:
    """Judge one pod set, which is hopeless only if no flavor could ever take it."""
    if missing := _NOT_COVERED.search(said):
        return Reason.RESOURCE_NOT_COVERED, (
            f"can never be admitted: {queue} has no quota for {missing[1]}. "
            "Check the resource's name, or use a queue that covers it."
        )
    too_large = list(_TOO_LARGE.finditer(said))
    only_busy = {each["flavor"] for each in _BUSY.finditer(said)} - {each["flavor"] for each in too_large}
    if only_busy or re.search(r"allows? to fit|Pending the preemption", said):
        return None
    if too_large:
        first = too_large[0]
        asked = first["asked"] or first["asked_old_style"]
        if first["earlier"] not in (None, "0"):
            asked = f"{first['earlier']} + {asked}"
        capacity = " or ".join(
            dict.fromkeys(each["capacity"] for each in too_large if each["resource"] == first["resource"])
        )
        return Reason.EXCEEDS_QUOTA, (
            f"can never be admitted: it asks for {asked} {first['resource']} and {queue} holds at most "
            f"{capacity}. {_ASK_FOR_LESS}"
        )
    if _NO_TOPOLOGY.search(said):
        return _no_flavor(said, queue, "Ask for a topology level that the flavor's nodes are labelled with.")
    return _no_flavor(said, queue, _SUIT_A_FLAVOR) if _MISMATCH.search(said) else None


def _evicted(workload: Object, queue: str) -> tuple[Reason, str] | None:
    evicted = condition(workload, "Evicted")
    match evicted.get("reason"):
        case "Preempted":
            return Reason.PREEMPTED, (
                f"was preempted by another job and waits in {queue} to resume. "
                "A higher priority_class makes this rarer."
            )
        case "NodeFailures":
            return Reason.PREEMPTED, f"lost a node and waits in {queue} to resume."
        case "PodsReadyTimeout":
            return Reason.PODS_READY_TIMEOUT, (
                f"was sent back to {queue}, as its pods were not ready in time. Kueue will try again; "
                "if this repeats, check the image, the initializers and the nodes' free room."
            )
        case "AdmissionCheck":
            return Reason.ADMISSION_CHECK, (
                f"was sent back to {queue} by an admission check: {quote(evicted.get('message'))}."
            )
        case "ClusterQueueStopped" | "LocalQueueStopped" if not condition(workload, "Requeued"):
            return Reason.QUEUE_STOPPED, f"was evicted because {queue} was stopped, and resumes when it does."
    return None


def _checking(workload: Object, queue: str) -> tuple[Reason, str] | None:
    if not condition(workload, "QuotaReserved") or condition(workload, "Evicted"):
        return None
    checks = dig(workload, "status", "admissionChecks", default=())
    names = ", ".join(sorted(check["name"] for check in checks if check.get("state") != "Ready"))
    return Reason.ADMISSION_CHECK, (
        f"has quota in {queue} and waits for admission checks{names and f' ({names})'}. "
        f"Its Workload {name_of(workload)} shows their progress."
    )


def _waiting(said: str, queue: str) -> tuple[Reason, str]:
    # The amounts change whenever another job starts or ends, so they are left out.
    if resources := " and ".join(sorted({each["resource"] for each in _BUSY.finditer(said)})):
        return Reason.WAITING_FOR_QUOTA, f"waits in {queue} for other jobs to free {resources}."
    if re.search(r"allows? to fit", said):
        return Reason.WAITING_FOR_QUOTA, f"waits in {queue} for room in the topology that it asks for."
    if said:
        return Reason.WAITING_FOR_QUOTA, f"waits in {queue}: {quote(said)}."
    return Reason.WAITING_FOR_QUOTA, (
        f"waits in {queue}, and Kueue has given no cause yet. It may pass over a job that is behind others, or "
        "like one that did not fit. If this lasts, check that the queue's quota is large enough for it."
    )
