"""Why a job failed: the cause, the pod that had it first, and the line that says so."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from airflow_trainer_provider._cluster.api import Api
from airflow_trainer_provider._cluster.logs import log_tail
from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._lifecycle.diagnosis import advise, without_advice
from airflow_trainer_provider._lifecycle.fields import number_label
from airflow_trainer_provider._lifecycle.kinds.jobset import ATTEMPT_LABEL
from airflow_trainer_provider._lifecycle.pods import Pod, glimpsed, ranked, result_of
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import Cause, JobState, PodFailure, Reason
from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._steps.faults import PASSING, RESTART_CODE, Blame, Fault, Finding, find_fault

_READ_LINES = 1000  # Eight ranks' tracebacks and torchrun's summary may follow the first error.
_SHOWN_LINES = 40
_MOST_PEERS = 128
_AT_ONCE = 8
_PEERS_SECONDS = 20.0

_BY_REASON = {
    Reason.OOM_KILLED: Fault.HOST_MEMORY,
    Reason.EPHEMERAL_STORAGE: Fault.DISK_FULL,
    Reason.IMAGE_PULL: Fault.IMAGE,
}
_BY_SCARCITY = {"memory": Fault.HOST_MEMORY, "ephemeral-storage": Fault.DISK_FULL, "inodes": Fault.DISK_FULL}
# After any other, such as an eviction, a log shows only how the ranks took it.
_LOG_TELLS = (Reason.EXIT_CODE, Reason.CRASH_LOOP, Reason.UNKNOWN)


@dataclass(frozen=True)
class Postmortem:
    cause: Fault | None = None
    line: str | None = None
    advice: str | None = None
    pod: str | None = None
    node: str | None = None
    rank: int | None = None  # The pod's.
    exit_code: int | None = None
    log: Sequence[str] = ()

    def explain(self, error: str) -> str:
        """`error` with the advice in its first line, then the line that matters, and the log around it."""
        headline, *details = error.split("\n")
        where = f"pod {self.pod}" + (f" on node {self.node}" if self.node else "")
        is_news = self.line and self.line[:100].rstrip(".") not in headline
        first = [f"The first error, in {where}: {self.line}"] if is_news else []
        if self.advice:
            origin = "" if f"pod {self.pod} " in headline else f" It began in {where}."
            headline = f"{without_advice(headline)}{origin} {self.advice}"
        return "\n".join([headline, *first, *details, *self._excerpt()])

    def _excerpt(self) -> list[str]:
        """The log's end, or the part that leads to the line where a summary has pushed that out of sight."""
        end = len(self.log)
        found = [at for at, text in enumerate(self.log) if self.line and self.line.lstrip(".") in text]
        if found and found[-1] < end - _SHOWN_LINES:
            end = found[0] + 4
        shown = [text[:500] for text in self.log[max(0, end - _SHOWN_LINES) : end]]
        title = f"The log of {self.pod} " + ("ends:" if end >= len(self.log) else "around it:")
        return [title, *shown] if shown else []


@dataclass(frozen=True)
class _Witness:
    failure: PodFailure
    log: Sequence[str]
    finding: Finding | None

    @property
    def blame(self) -> int:
        return self.finding.blame if self.finding else Blame.SUMMARY


async def examine(
    api: Api, namespace: str, state: JobState, snapshot: Snapshot | None, mask: Mask | None = None
) -> Postmortem:
    """Of the job's failure or, while it goes on, of its last setback. Never raises for a log that is gone."""
    mask = mask or Mask()
    known = Cause(state.reason or Reason.UNKNOWN, state.message, state.failure, state.bad_input)
    if not state.failure and state.setback and state.reason not in _BY_REASON:
        known = state.setback
    certain = _BY_REASON.get(known.reason) or _scarcity(known)
    if not (failure := known.failure):
        return Postmortem(certain, node=next(iter(state.lost_nodes), None))

    seen = mask.snapshot(snapshot)
    pods = {pod.name: pod for pod in [*glimpsed(seen), *ranked(seen)]} if seen else {}

    async def hear(failure: PodFailure, remembered: str = "") -> _Witness:
        pod, container = pods.get(failure.pod), failure.container
        log = await log_tail(api, namespace, failure.pod, container, _READ_LINES) if container else []
        log = mask.value(log)
        finding = await asyncio.to_thread(_finding, log, _ending(pod, container), remembered)
        if finding and failure.exit_code == RESTART_CODE and finding.fault not in {*PASSING, Fault.HARDWARE}:
            finding = None  # It asked for a restart, and is taken at its word.
        return _Witness(failure, log, finding)

    witness = await hear(failure, known.text)
    if certain or known.reason not in _LOG_TELLS:
        return _postmortem(replace(witness, finding=None), certain)
    if witness.blame >= Blame.CRASH and not known.bad_input:
        peers = list(_peers(pods.get(failure.pod), list(pods.values())))[:_MOST_PEERS]
        heard = [witness]
        try:
            async with asyncio.timeout(_PEERS_SECONDS):
                for start in range(0, len(peers), _AT_ONCE):
                    heard += await asyncio.gather(*map(hear, peers[start : start + _AT_ONCE]))
                    if any(each.blame <= Blame.RAISED for each in heard):
                        break
        except TimeoutError:
            pass  # A lost node's log never comes.
        witness = min(heard, key=lambda each: each.blame)
    is_unexplained = witness.failure.exit_code in (None, 0, RESTART_CODE, 137, 143)
    found = _postmortem(witness, None if is_unexplained else Fault.PROGRAM)
    # A step that reports its own error has said what to do.
    has_advised = known.bad_input or (found.cause is Fault.PROGRAM and (found.line or "")[:60] in known.text)
    return replace(found, advice=None) if has_advised else found


def _postmortem(witness: _Witness, otherwise: Fault | None) -> Postmortem:
    failure, finding = witness.failure, witness.finding
    facts = Postmortem(
        otherwise, None, None, failure.pod, failure.node, failure.rank, failure.exit_code, witness.log
    )
    return (
        replace(facts, cause=finding.fault, line=finding.line, advice=advise(finding)) if finding else facts
    )


def _scarcity(known: Cause) -> Fault | None:
    scarce = re.search(r"ran low on ([\w-]+)", known.text) if known.reason is Reason.NODE_PRESSURE else None
    return _BY_SCARCITY.get(scarce[1]) if scarce else None


def _ending(pod: Pod | None, container: str | None) -> Object:
    statuses = (
        [each for each in pod.init_containers + pod.containers if each["name"] == container] if pod else []
    )
    ends = (dig(each, key, "terminated") for each in statuses for key in ("state", "lastState"))
    return next(filter(None, ends), {})


def _finding(log: Sequence[str], ending: Object, remembered: str) -> Finding | None:
    """From the log. Where that is gone, from the termination message, or from what we quoted of that."""
    if ending.get("reason") == "OOMKilled":
        return Finding(Fault.HOST_MEMORY, "Its container was OOMKilled.", Blame.KNOWN)
    quoted = re.search(r"exited with code \d+(?: \(\w+\))?: (.*)", remembered, re.DOTALL)
    reported = result_of(ending).error or (quoted and quoted[1])
    message = f"error: {reported}" if reported else str(ending.get("message") or "")
    return find_fault(log) or find_fault(message.split("\n"))


def _peers(first: Pod | None, pods: Sequence[Pod]) -> Iterator[PodFailure]:
    """The other ranks of the same start. Those that failed on their own come first, as the likeliest causes."""
    attempt = number_label(first.obj, ATTEMPT_LABEL) if first else None
    found = [
        PodFailure(pod.name, each["name"], pod.rank, _ending(pod, each["name"]).get("exitCode"), pod.node)
        for pod in pods
        if pod is not first and pod.rank is not None and pod.phase != "Succeeded"
        if number_label(pod.obj, ATTEMPT_LABEL) == attempt
        for each in pod.containers[:1]
    ]
    yield from sorted(found, key=lambda peer: peer.exit_code in (None, RESTART_CODE, 137, 143))
