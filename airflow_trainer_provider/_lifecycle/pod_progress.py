"""How far the pods of a job that may run have come, and what holds them up."""

import re
from collections.abc import Sequence

from airflow_trainer_provider._lifecycle.departures import Departures
from airflow_trainer_provider._lifecycle.fields import (
    condition,
    is_deleting,
    last_seen_at,
    latest,
    quote,
)
from airflow_trainer_provider._lifecycle.pods import Pod
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import Explanation, Phase, Reason
from airflow_trainer_provider._objects import Object, dig

_PULL_ERRORS = {
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "ImageInspectError",
    "RegistryUnavailable",
    "SignatureValidationFailed",
}
_CONFIG_ERRORS = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
_REFUSALS = "FailedCreate", "FailedCreatePod", "JobCreationFailed", "FailedToCreateRayCluster"
_LONGEST_REFUSAL = 4000  # A policy lists all that is wrong, and each item has to be put right.


def explain_progress(
    snapshot: Snapshot, pods: Sequence[Pod], departures: Departures, launched_at: float | None
) -> Explanation:
    if not snapshot.sees("Pod"):
        return _from_status_alone(snapshot, launched_at)
    kind, job = snapshot.kind, snapshot.job
    live = [pod for pod in pods if pod.is_live]
    unwell = [pod for pod in live if not pod.is_well]
    crashes = [found for pod in unwell if (found := _crash_loop(pod))]
    running = [pod for pod in live if pod.phase != "Pending"]

    if kind.judged_by_pods:
        quorum = kind.quorum(job)
        enough = quorum is not None and len(running) >= quorum
    else:
        enough = bool(kind.reports_running(job))
    lost = departures.lost()
    if enough and (not lost or all(kind.can_spare(pod.obj) for pod in departures.lost_pods)):
        # It can do without some pods, so it is only blocked when it has no healthy one left.
        return crashes[0] if crashes and len(crashes) >= len(running) else _running(running)
    if lost:
        return lost

    obstacles = [found for pod in unwell if (found := _cannot_start(pod, snapshot))]
    obstacles += crashes + [found for pod in unwell if (found := _unschedulable(pod))]
    if obstacles:
        return obstacles[0]
    if stopping := departures.stopping():
        return stopping

    expected = max(1, kind.expected_pods(job, snapshot.jobs, [pod.obj for pod in pods]))
    ended = [pod for pod in pods if pod.phase in ("Succeeded", "Failed") and not is_deleting(pod.obj)]
    done = [pod for pod in ended if pod.phase == "Succeeded" and pod.rank is not None]
    if len(live) + len(done) < expected and (refusal := _refusal(snapshot, launched_at)):
        return refusal
    if not kind.judged_by_pods:
        return Explanation(Phase.STARTING, None, "is starting: Ray is not ready yet.")
    ended = [pod for pod in ended if pod.rank is not None or pod.phase == "Failed"]
    if ended and not live:
        return Explanation(Phase.RUNNING, None, "has no pod running, and waits for its controller's verdict.")
    if len(running) < len(live) or len(running) + len(ended) < expected:
        return Explanation(Phase.STARTING, None, "is starting its pods.")
    if all(pod.rank is None for pod in running):
        return Explanation(Phase.RUNNING, None, f"is running its {running[0].group}.")
    return _running(running)


def _running(pods: Sequence[Pod]) -> Explanation:
    """Where any of a pod's containers may be the one that does the work, all have to be waited for."""
    for pod in pods:
        if pod.is_well:
            continue
        left = [each["name"] for each in pod.containers if not dig(each, "state", "terminated")]
        if 0 < len(left) < len(pod.containers):
            text = (
                f'is running, and waits for container "{left[0]}" of {pod}, which has outlasted another. '
                "If it is a sidecar, make it an init container with restartPolicy: Always."
            )
            return Explanation(Phase.RUNNING, None, text)
    return Explanation(Phase.RUNNING, None, "is running.")


def idle_since(snapshot: Snapshot, pods: Sequence[Pod]) -> float | None:
    if not snapshot.kind.judged_by_pods:
        return snapshot.kind.idle_since(snapshot.job, snapshot.pods)
    return None if any(pod.is_live for pod in pods) else latest(pod.finished_at for pod in pods)


def _from_status_alone(snapshot: Snapshot, launched_at: float | None) -> Explanation:
    if snapshot.is_remote:
        cluster = dig(snapshot.workload, "status", "clusterName")
        where = f'on cluster "{cluster}"' if cluster else "on another cluster"
        caveat = f"{where}, which has its pods and logs."
    else:
        caveat = "as far as its status tells: its pods cannot be read."
    # Where the status says nothing we assume the best, or a healthy job would meet startup_timeout.
    if snapshot.kind.reports_running(snapshot.job) is not False or condition(snapshot.workload, "PodsReady"):
        return Explanation(Phase.RUNNING, None, f"is running {caveat}")
    return _refusal(snapshot, launched_at) or Explanation(Phase.STARTING, None, f"is starting {caveat}")


def _crash_loop(pod: Pod) -> Explanation | None:
    for container in pod.init_containers + pod.containers:
        # Between a crash and its back-off the container shows as terminated, in a pod that lives on.
        crashed = container.get("restartCount") and dig(container, "state", "terminated", "exitCode")
        if crashed or dig(container, "state", "waiting", "reason") == "CrashLoopBackOff":
            last = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
            how = (
                "out of memory"
                if dig(last, "reason") == "OOMKilled"
                else f"exit code {dig(last, 'exitCode')}"
            )
            return Explanation(
                Phase.RUNNING,
                Reason.CRASH_LOOP,
                f'keeps crashing: container "{container["name"]}" of {pod} fails{f" ({how})" if last else ""}'
                " and is restarted. Fix the error in its log.",
            )
    return None


def _stuck(reason: Reason, cause: str, fix: str) -> Explanation:
    return Explanation(Phase.STARTING, reason, f"cannot start: {cause}. {fix}")


def _events_of(pod: Pod, snapshot: Snapshot) -> list[Object]:
    events = [event for event in snapshot.events if dig(event, "involvedObject", "uid") == pod.uid]
    return sorted(events, key=lambda event: (last_seen_at(event), event.get("type") != "Warning"))


def _cannot_start(pod: Pod, snapshot: Snapshot) -> Explanation | None:
    for container in pod.init_containers + pod.containers:
        waiting = dig(container, "state", "waiting", default={})
        if waiting.get("reason") in _PULL_ERRORS:
            # The status alternates between the error and "Back-off". The event holds still.
            texts = (event.get("message") or "" for event in _events_of(pod, snapshot))
            why = next((text.partition('": ')[2] for text in texts if text.startswith("Failed to pull")), "")
            return _stuck(
                Reason.IMAGE_PULL,
                f'{pod} cannot pull image "{container.get("image")}"{why and f" ({quote(why)})"}',
                "Check the image's name and tag, and image_pull_secrets.",
            )
        if waiting.get("reason") in _CONFIG_ERRORS:
            return _stuck(
                Reason.CONTAINER_CONFIG,
                f'container "{container["name"]}" of {pod} cannot be created: '
                + quote(waiting.get("message") or waiting["reason"]),
                "Check its command, and the Secrets and ConfigMaps that it names.",
            )
    if pod.phase != "Pending":
        return None
    said = condition(pod.obj, "PodScheduled", "False").get("message") or ""
    if "persistentvolumeclaim" in said.lower():
        problem = _without_counts(said)
    else:
        # Any later event, such as the start of a long image pull, shows that the mount went through.
        last = next(reversed(_events_of(pod, snapshot)), {})
        mounted = condition(pod.obj, "PodReadyToStartContainers")
        if mounted or last.get("reason") not in ("FailedMount", "FailedAttachVolume"):
            return None
        problem = quote(last.get("message"))
    return _stuck(
        Reason.VOLUME,
        f"{pod} cannot get a volume: {problem}",
        "Check that it exists in this namespace and can be mounted on this node.",
    )


def _without_counts(said: str) -> str:
    """The scheduler's causes, less the numbers of nodes, which change all the time."""
    first_sentence = re.split(r"\.(?: |$)", said.partition("nodes are available: ")[2] or said)[0]
    causes = re.split(r"(?:^|, )\d+ ", first_sentence)
    return quote("; ".join(sorted(filter(None, causes))))


def _unschedulable(pod: Pod) -> Explanation | None:
    unscheduled = condition(pod.obj, "PodScheduled", "False")
    if unscheduled.get("reason") != "Unschedulable":
        return None
    why = _without_counts(unscheduled.get("message") or "no cause given")
    return Explanation(
        Phase.STARTING,
        Reason.UNSCHEDULABLE,
        f"waits for a node: none fits {pod}: {why}. "
        "If none will be freed or added, change resources_per_node, node_selector or tolerations.",
    )


def _refusal(snapshot: Snapshot, since: float | None) -> Explanation | None:
    """The API server's reason for not creating a pod, which reaches no pod's status."""
    event = snapshot.last_event(*_REFUSALS, since=since) or condition(snapshot.job, "ReplicaFailure")
    if not event:
        return None
    said = event.get("message") or ""
    said = said.partition(" is forbidden: ")[2] or said  # What precedes it names a new pod each time.
    if said.startswith("exceeded quota"):
        why = quote(re.sub(r", used: .*?(?=, limited)", "", said))
        return Explanation(
            Phase.STARTING,
            Reason.NAMESPACE_QUOTA,
            f"waits for its namespace's ResourceQuota ({why}). "
            "If no other job will free it, ask for less or have it raised.",
        )
    refused = f"its pods are refused: {quote(said, _LONGEST_REFUSAL)}"
    if said.startswith("violates PodSecurity"):
        fix = (
            "Put that right in pod_spec or the manifest. A generated runtime "
            "is fitted to a restricted namespace if Airflow may get namespaces (docker/rbac.yaml)."
        )
        return _stuck(Reason.POD_SECURITY, refused, fix)
    if said.startswith("no PriorityClass"):
        return _stuck(Reason.CONTAINER_CONFIG, refused, "Create it, or remove the pods' priorityClassName.")
    return _stuck(Reason.CONTAINER_CONFIG, refused, "Change the job or its runtime to comply.")
