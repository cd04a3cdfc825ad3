"""Why a job ended as it did."""

from collections.abc import Sequence
from dataclasses import replace

from airflow_trainer_provider._lifecycle.crashes import SURVIVE_EVICTION, first_cause, reported
from airflow_trainer_provider._lifecycle.fields import condition, quote
from airflow_trainer_provider._lifecycle.kinds import Ending
from airflow_trainer_provider._lifecycle.pods import RESULT_LIMIT, Pod, TerminationMessage, result_of
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import Cause, Interruption, JobState, Phase, PodFailure, Reason
from airflow_trainer_provider._objects import dig


def _failed(state: JobState, reason: Reason, text: str) -> JobState:
    return replace(state, phase=Phase.FAILED, reason=reason, message=f"{state.title} {text}", outputs={})


def _blame(state: JobState, cause: Cause) -> JobState:
    state = replace(
        state, failure=cause.failure, bad_input=cause.bad_input, unlucky=cause.unlucky, setback=None
    )
    return _failed(state, cause.reason, f"failed: {cause.text}")


def remembered(state: JobState, cause: Cause) -> JobState:
    """Explain a failure whose pods are gone by the last crash that was seen."""
    state = _blame(state, cause)
    gone = "That is the last crash that was seen. Its pod was deleted; restartPolicy: Never keeps one."
    return replace(state, message=f"{state.message}\n{gone}")


def interrupted(state: JobState, interruption: Interruption) -> JobState:
    """Correct a success that came only from a program exiting with 0 when it was told to stop."""
    how = "evicted" if interruption.evicted else "deleted"
    who = f"pod {interruption.pod}" if interruption.pod else "it"
    return _failed(
        replace(state, interruption=interruption),
        Reason.POD_EVICTED,
        f"did not finish: {who} was {how} while it ran and exited with code 0, which Kubernetes counts as "
        "success. Run it again, and make the program exit with another code on SIGTERM.",
    )


def bereft(state: JobState, eviction: Interruption) -> JobState:
    """Correct a failure that came only from losing a rank."""
    text = f"failed: pod {eviction.pod} was evicted, and the other ranks could not go on. {SURVIVE_EVICTION}"
    return _failed(replace(state, interruption=eviction, failure=None), Reason.POD_EVICTED, text)


def explain_ending(state: JobState, snapshot: Snapshot, pods: Sequence[Pod], ending: Ending) -> JobState:
    if ending.succeeded:
        return _success(replace(state, setback=None), snapshot, pods)
    if ending.reason == Reason.STOPPED:  # Its pods then fail too, which is not the cause.
        return _failed(state, Reason.STOPPED, ending.message)

    failures = [condition(child, "Failed") for child in snapshot.jobs]
    reasons = {ending.reason, *(failure.get("reason") for failure in failures)}
    # The Training Operator gives the same reason for every failure.
    if "DeadlineExceeded" in reasons or "longer than specified deadline" in ending.message:
        text = "failed: it ran past its deadline. Raise activeDeadlineSeconds, or train for less."
        return _failed(state, Reason.DEADLINE_EXCEEDED, text)
    if ending.reason == "ValidationFailed":
        text = f"is invalid: {quote(ending.message)}. Fix its manifest."
        return _failed(replace(state, bad_input=True), Reason.UNKNOWN, text)
    cause = first_cause(pods, stopped_too=snapshot.kind.judged_by_pods)
    # An evicted pod is soon gone, leaving only the ranks that crashed for want of it.
    for said in (ending.message, *(failure.get("message") or "" for failure in failures)):
        if "has condition DisruptionTarget" in said and not (cause and cause.reason is Reason.NODE_PRESSURE):
            text = f"failed: a pod was evicted ({quote(said)}). {SURVIVE_EVICTION}"
            return _failed(state, Reason.POD_EVICTED, text)

    said = quote(ending.message or ending.reason or "its controller gives no cause")
    if cause:
        state = _blame(state, cause)
        return state if snapshot.kind.judged_by_pods else replace(state, message=f"{state.message}\n{said}.")
    if snapshot.sees("Pod"):
        advice = "No failed pod is left to say more; restartPolicy: Never keeps one."
    else:
        advice = (
            f"Look at its pods, which {'are on another cluster' if snapshot.is_remote else 'cannot be read'}."
        )
    return _failed(state, Reason.UNKNOWN, f"failed: {said}. {advice}")


def _success(state: JobState, snapshot: Snapshot, pods: Sequence[Pod]) -> JobState:
    if state.interruption and state.interruption.spoils(state.since):
        return interrupted(state, state.interruption)
    outputs = snapshot.kind.outputs(snapshot.job)
    text = f"is ready at {outputs['address']}." if "address" in outputs else "succeeded."
    if snapshot.kind.judged_by_pods and snapshot.sees("Pod") and all(pod.rank != 0 for pod in pods):
        text = "succeeded, but has no outputs: the pod of rank 0 is gone."

    results = [
        (pod, result_of(dig(container, "state", "terminated", default={})))
        for pod in reversed(pods)
        if pod.rank == 0 and pod.phase != "Failed"
        for container in pod.containers
        if dig(container, "state", "terminated", "exitCode") == 0
    ]
    if found := next(((pod, result) for pod, result in results if result != TerminationMessage()), None):
        pod, result = found
        if result.error is not None:
            exited = f"{pod} exited with code 0 but reported an error"
            failure = PodFailure(pod.name, pod.containers[0]["name"], 0, 0, pod.node)
            return _blame(state, reported(Reason.UNKNOWN, exited, failure, result))
        if result.unreadable:
            text = (
                f"succeeded, but has no outputs: {pod} wrote no valid JSON of at most {RESULT_LIMIT} bytes."
            )
        outputs = {**result.outputs, **outputs}
    return replace(state, phase=Phase.SUCCEEDED, message=f"{state.title} {text}", outputs=outputs)
