"""Pods that hold a job up on their way out: those of a lost node, and those that are stopping."""

from collections.abc import Sequence

from airflow_trainer_provider._lifecycle.pods import Pod
from airflow_trainer_provider._lifecycle.state import Explanation, Phase, Reason

_MOST_NODES_NAMED = 3


class Departures:
    """`everyone` includes the pods of earlier generations, as a JobSet starts no new ones until they are gone."""

    def __init__(self, everyone: Sequence[Pod], current: Sequence[Pod], admitted_at: float | None) -> None:
        self._current, self._admitted_at = current, admitted_at or 0
        idle = [pod for pod in everyone if not pod.is_live]
        self.lost_pods = [pod for pod in idle if pod.is_lost]
        self.lost_nodes = _nodes(self.lost_pods)
        # Some controllers do not wait for the old pod before they start another.
        taken = {pod.place for pod in current if pod.is_live} if idle else set()
        self._lost = [pod for pod in self.lost_pods if pod.place not in taken]
        self._stopping = [pod for pod in idle if pod.is_stopping and pod.place not in taken]

    @property
    def killed_at(self) -> float | None:
        """When the last of those that are stopping has used up its grace period."""
        return max((pod.killed_at for pod in self._stopping if pod.killed_at), default=None)

    def lost(self) -> Explanation | None:
        if not self._lost:
            return None
        text = (
            f"has lost {_named(_nodes(self._lost))} with {_counted(self._lost)}, which may still be running "
            "and so is not replaced. Bring the node back, or once it is certainly off, remove the pod with "
            "`kubectl delete pod --force`. "
            "force_delete_lost_pods=True does that without asking."
        )
        return Explanation(self._phase(self._lost), Reason.NODE_LOST, text)

    def stopping(self) -> Explanation | None:
        if not self._stopping:
            return None
        grace = max(pod.grace for pod in self._stopping)
        text = (
            f"waits for {_counted(self._stopping)} to stop on {_named(_nodes(self._stopping))}. "
            f"A pod may take its grace period ({grace} s) to save. If it takes longer, look at its node."
        )
        return Explanation(self._phase(self._stopping), Reason.STOPPING, text)

    def _phase(self, leaving: Sequence[Pod]) -> Phase:
        """The phase that the job was in, so that its clock runs on. Pods of an earlier round delay a start."""
        current = {pod.name for pod in self._current}
        of_this_round = all(
            pod.name in current and (pod.started_at or 0) >= self._admitted_at for pod in leaving
        )
        all_ran = all(pod.phase != "Pending" for pod in self._current)
        return Phase.RUNNING if of_this_round and all_ran else Phase.STARTING


def _nodes(pods: Sequence[Pod]) -> tuple[str, ...]:
    return tuple(sorted({pod.node for pod in pods if pod.node}))


def _named(nodes: Sequence[str]) -> str:
    if len(nodes) < 2:
        return f"node {nodes[0]}" if nodes else "its node"
    more = len(nodes) - _MOST_NODES_NAMED
    return f"nodes {', '.join(nodes[:_MOST_NODES_NAMED])}" + (f" and {more} more" if more > 0 else "")


def _counted(pods: Sequence[Pod]) -> str:
    return f"{pods[0]} and {len(pods) - 1} more" if len(pods) > 1 else str(pods[0])
