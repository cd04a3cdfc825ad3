"""Stops jobs, and sees that their accelerators really are free."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

from airflow_trainer_provider._cluster.api import HIDDEN, Api, ConflictError, ForbiddenError, list_all
from airflow_trainer_provider._cluster.jobs import JobRef, read_job, read_parts
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.resources import BY_KIND, PODS
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.kinds import KINDS
from airflow_trainer_provider._lifecycle.pods import holds_resources, is_lost
from airflow_trainer_provider._objects import OWNER_LABEL, Object, dig, labels_of, name_of
from airflow_trainer_provider.exceptions import TrainerError

log = logging.getLogger(__name__)

# What to do about an earlier job's pods on a lost node, which may still run there.
LostPods = Literal["wait", "leave", "delete"]

_GONE_SECONDS = 1800.0
_LOST = (
    " Node {} is lost, and a pod there may still write checkpoints. If the machine is off, delete the Node, "
    "or the pod with --force. force_delete_lost_pods=True does so unasked."
)


async def delete_job(api: Api, ref: JobRef, only_if: Callable[[Object], bool] = lambda job: True) -> bool:
    """Delete the job if `only_if` holds for it at the moment of deletion. Says whether it did."""
    while (job := await read_job(api, ref)) and only_if(job):
        unchanged = {key: job["metadata"][key] for key in ("uid", "resourceVersion")}
        with suppress(ConflictError):
            await api.delete(ref.resource, ref.namespace, ref.name, preconditions=unchanged)
            return True
    return False


def claimed_by(job: Object, attempt: str) -> bool:
    claim = Claim.of(job)
    return claim is not None and claim.attempt == attempt


async def stop_attempt(api: Api, kind: str, namespace: str, claim: Claim) -> list[JobRef]:
    """Delete the unfinished job that still bears this try, if there is one."""

    def ours_and_live(job: Object) -> bool:
        return claimed_by(job, claim.attempt) and JobHistory.of(job).verdict is None

    jobs = await list_all(api, BY_KIND[kind], namespace, labels=f"{OWNER_LABEL}={claim.owner}")
    return [ref for ref in map(JobRef.to, jobs) if await delete_job(api, ref, ours_and_live)]


async def wait_for_pods(
    api: Api, kind: str, namespace: str, belongs: Callable[[str], bool], lost_pods: LostPods = "wait"
) -> None:
    """Wait until no pod holds resources for a job whose name `belongs`."""

    async def remaining() -> list[Object]:
        pods = [
            pod
            for label in KINDS[kind].pod_labels
            for pod in await list_all(api, PODS, namespace, labels=label)
            if belongs(KINDS[kind].job_name(label, labels_of(pod)[label])) and holds_resources(pod)
        ]
        return [pod for pod in pods if not (is_lost(pod) and await _can_pass(api, pod, lost_pods))]

    try:
        await _until_gone(remaining)
    except HIDDEN as error:
        log.warning("Cannot tell whether the pods have stopped: %s", error)


async def _can_pass(api: Api, pod: Object, lost_pods: LostPods) -> bool:
    if lost_pods != "delete":
        return lost_pods == "leave"
    meta, node = pod["metadata"], dig(pod, "spec", "nodeName")
    try:
        await api.delete(
            PODS, meta["namespace"], meta["name"], preconditions={"uid": meta["uid"]}, force=True
        )
    except ForbiddenError as error:
        raise TrainerError(
            f"Pod {meta['name']} of lost node {node} could not be force-deleted: {error}"
        ) from None
    log.warning("Force-deleted pod %s of lost node %s.", meta["name"], node)
    return True


async def wait_for_parts(api: Api, job: Object) -> None:
    """Wait until nothing is left of a deleted job, which a new one of the same name would take for its own."""

    async def remaining() -> list[Object]:
        return (await read_parts(api, job))[0]

    await _until_gone(remaining)


async def _until_gone(remaining: Callable[[], Awaitable[list[Object]]]) -> None:
    began, reported = time.monotonic(), ""
    while objects := await remaining():
        names = ", ".join(f"{obj['kind']} {name_of(obj)}" for obj in objects)
        waited = time.monotonic() - began
        saving = max(dig(obj, "metadata", "deletionGracePeriodSeconds", default=0) for obj in objects)
        if waited > _GONE_SECONDS + saving:
            raise TrainerError(
                f"{names} did not stop within {waited / 60:.0f} minutes. "
                "If a node is gone, remove its pods with `kubectl delete pod --force`."
            )
        lost = ", ".join(sorted({dig(obj, "spec", "nodeName") for obj in objects if is_lost(obj)}))
        if (news := f"Waiting for {names} to stop." + (_LOST.format(lost) if lost else "")) != reported:
            log.info("%s", reported := news)
        await asyncio.sleep(min(0.5 + waited / 10, 10))
