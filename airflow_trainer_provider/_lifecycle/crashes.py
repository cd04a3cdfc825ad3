"""Which of a job's pods failed first, and why."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from airflow_trainer_provider._lifecycle.diagnosis import diagnose
from airflow_trainer_provider._lifecycle.fields import condition, created_at, moment, number_label, quote
from airflow_trainer_provider._lifecycle.kinds.jobset import ATTEMPT_LABEL, group_of
from airflow_trainer_provider._lifecycle.pods import RESULT_LIMIT, Pod, TerminationMessage, result_of
from airflow_trainer_provider._lifecycle.state import Cause, PodFailure, Reason
from airflow_trainer_provider._objects import Object, dig

SURVIVE_EVICTION = "Run it again; it resumes if it writes checkpoints to a volume."
_SIGNALLED = {134: "SIGABRT", 135: "SIGBUS", 137: "SIGKILL", 139: "SIGSEGV", 143: "SIGTERM"}

# The kubelet gives the reason "Evicted" for three different things, which only its message tells apart.
_OVER_STORAGE_LIMIT = re.compile(r"ephemeral storage limit|ephemeral local storage usage|Usage of EmptyDir")
_PRESSURE = re.compile(r"The node was low on resource: ([\w-]+)")
_REJECTED = "Pod was rejected: "
# Its refusals that another node, or the same one a little later, need not repeat.
_UNLUCKY = re.compile(
    r"OutOf.*|UnexpectedAdmissionError|Evicted|NodeAffinity|NodePorts|NodeShutdown|TaintToleration"
    r"|TopologyAffinityError|VolumeAttachmentLimitExceeded"
)


class _Crash(NamedTuple):
    pod: Pod
    container: str | None
    terminated: Object
    stopped: bool  # It died because its pod was deleted.

    @property
    def blame(self) -> tuple[bool, bool, float, bool, bool]:
        """The least is the first to have failed. Within one second, a cause of its own decides."""
        at = moment(self.terminated.get("finishedAt")) or 0
        has_cause = (
            self.terminated.get("reason") == "OOMKilled"
            or condition(self.pod.obj, "DisruptionTarget")
            or result_of(self.terminated).bad_input
        )
        killed = self.terminated.get("exitCode") in (137, 143)
        # A pod that its node throws out may take longer to end than the ranks that miss it.
        return not _node_verdict(self.pod), self.stopped, at, not has_cause, killed


def first_cause(pods: Sequence[Pod], *, stopped_too: bool) -> Cause | None:
    """`stopped_too` also counts a pod that died only because it was deleted."""
    newest: dict[tuple[str, int | None], float] = {}
    for pod in pods:
        place = group_of(pod.obj), pod.rank
        newest[place] = max(newest.get(place, 0), created_at(pod.obj) or 0)

    def got_over(pod: Pod) -> bool:
        return bool(_node_verdict(pod)) and (created_at(pod.obj) or 0) < newest[group_of(pod.obj), pod.rank]

    crashes = [crash for pod in pods for crash in _crashes(pod) if stopped_too or not crash.stopped]
    first = min(crashes, key=lambda crash: (got_over(crash.pod), crash.blame), default=None)
    return replace(_cause(first), attempt=number_label(first.pod.obj, ATTEMPT_LABEL)) if first else None


def reported(reason: Reason, exited: str, failure: PodFailure, result: TerminationMessage) -> Cause:
    first, *rest = (result.error or "").strip().splitlines() or [""]
    lines = [f"{exited}: {quote(first, RESULT_LIMIT)}.", *(quote(line, RESULT_LIMIT) for line in rest)]
    return Cause(reason, "\n".join(lines), failure, bad_input=result.bad_input)


def _node_verdict(pod: Pod) -> str:
    """A pod has a reason of its own only when its node turned it away or threw it out."""
    return dig(pod.obj, "status", "reason", default="") if pod.phase == "Failed" else ""


def _crashes(pod: Pod) -> Iterator[_Crash]:
    if pod.phase == "Succeeded":
        return
    stopped = pod.interruption is not None and not pod.interruption.evicted
    # Once the main containers have run, an init container that ends is a sidecar being shut down.
    for containers in (pod.containers, pod.init_containers):
        found = [
            _Crash(pod, container["name"], terminated, stopped and key == "state")
            for container in containers
            for key in ("state", "lastState")
            if (terminated := dig(container, key, "terminated", default={})).get("exitCode")
        ]
        if found:
            yield from found
            return
    if pod.phase == "Failed":
        yield _Crash(pod, None, {}, stopped)


def _cause(crash: _Crash) -> Cause:
    pod, code, result = crash.pod, crash.terminated.get("exitCode"), result_of(crash.terminated)
    failure = PodFailure(pod.name, crash.container, pod.rank, code, pod.node)
    how, said = crash.terminated.get("reason"), crash.terminated.get("message")

    if how == "OOMKilled":
        text = f"{pod} ran out of memory (RAM, not the GPU's). Raise memory in resources_per_node."
        return Cause(Reason.OOM_KILLED, text, failure)
    if _node_verdict(pod) or crash.stopped or (pod.interruption and pod.interruption.evicted):
        return _stopped(pod, failure)
    if code is None:
        text = f"{pod} ended before any container did. Look at its events and its node."
        return Cause(Reason.UNKNOWN, text, failure)
    if how == "ContainerStatusUnknown":  # The kubelet makes its 137 up.
        why = quote(said or "its node lost track of it")
        text = f"{pod} was lost, with no exit code ({why}). Look at its node. {SURVIVE_EVICTION}"
        return Cause(Reason.UNKNOWN, text, replace(failure, exit_code=None))

    exited = f"{pod} exited with code {code}" + (f" ({_SIGNALLED[code]})" if code in _SIGNALLED else "")
    if result.error:
        return reported(Reason.EXIT_CODE, exited, failure, result)
    if how in ("StartError", "ContainerCannotRun"):
        fix = (
            "With max_restarts, its image needs python3."
            if '"python3"' in str(said)
            else "Check its command."
        )
        return Cause(Reason.EXIT_CODE, f"{exited}: {quote(said)}. {fix}", failure)
    # The message may be the end of a log that goes with its pod.
    advice = diagnose(str(said or "")) or f'See the log of container "{crash.container}".'
    return Cause(Reason.EXIT_CODE, f"{exited}. {advice}", failure)


def _stopped(pod: Pod, failure: PodFailure) -> Cause:
    verdict = _node_verdict(pod)
    said = dig(pod.obj, "status", "message") or condition(pod.obj, "DisruptionTarget").get("message") or ""
    why = quote(said.removeprefix(_REJECTED) or verdict or "it was deleted")
    node = f"node {pod.node}" if pod.node else "its node"

    if verdict == "DeadlineExceeded":
        text = f"{pod} ran past its deadline. Raise the pod's activeDeadlineSeconds."
        return Cause(Reason.DEADLINE_EXCEEDED, text, failure)
    if _OVER_STORAGE_LIMIT.search(said):
        limit = "the volume's sizeLimit" if "EmptyDir" in said else "ephemeral-storage in resources_per_node"
        text = (
            f"{pod} wrote more than it may to its node's disk ({why}). "
            f"Keep checkpoints and caches such as HF_HOME on a PVC, or raise {limit}."
        )
        return Cause(Reason.EPHEMERAL_STORAGE, text, failure, bad_input=True)
    if scarce := _PRESSURE.search(said):
        fix = {
            "memory": "Ask for all the memory that it uses, in resources_per_node.",
            "pids": "Start fewer processes and threads.",
        }.get(
            scarce[1], "Keep checkpoints and caches such as HF_HOME on a PVC, or ask for ephemeral-storage."
        )
        text = f"{pod} was evicted because {node} ran low on {scarce[1]} ({why}). {fix}"
        return Cause(Reason.NODE_PRESSURE, text, failure)
    if said.startswith(_REJECTED) or (_UNLUCKY.fullmatch(verdict) and not pod.containers):
        unlucky = bool(_UNLUCKY.fullmatch(verdict))
        fix = (
            "Look at the node, and cordon it if this recurs."
            if unlucky
            else "Change the pod to suit the node."
        )
        text = f"{pod} was turned away by {node} ({verdict}: {why}). {fix}"
        return Cause(Reason.POD_EVICTED, text, failure, unlucky=unlucky)
    return Cause(Reason.POD_EVICTED, f"{pod} was stopped on {node} ({why}). {SURVIVE_EVICTION}", failure)
