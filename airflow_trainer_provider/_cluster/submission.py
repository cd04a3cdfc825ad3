"""Gives a task's try exactly one job: the one that an earlier try left, or else a new one."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from airflow_trainer_provider._cluster.api import (
    Api,
    ConflictError,
    NotFoundError,
    QuotaFullError,
    RejectedError,
    list_all,
)
from airflow_trainer_provider._cluster.jobs import JobRef, read_job, read_snapshot
from airflow_trainer_provider._cluster.masking import FindSecrets, mask_annotation
from airflow_trainer_provider._cluster.orders import Order
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.planning import JobPlan
from airflow_trainer_provider._cluster.prerequisites import FILES_DELETED, provide, restore_files
from airflow_trainer_provider._cluster.resources import BY_KIND
from airflow_trainer_provider._cluster.stopping import (
    LostPods,
    claimed_by,
    delete_job,
    wait_for_parts,
    wait_for_pods,
)
from airflow_trainer_provider._cluster.wait_types import Outcome
from airflow_trainer_provider._lifecycle.assess import assess
from airflow_trainer_provider._lifecycle.job_history import JobHistory, advance
from airflow_trainer_provider._lifecycle.state import Phase
from airflow_trainer_provider._manifests.names import is_named_for, job_name
from airflow_trainer_provider._manifests.renaming import renamed
from airflow_trainer_provider._objects import (
    MASK_ANNOTATION,
    OWNER_LABEL,
    RECORD_ANNOTATION,
    Object,
    annotations_of,
    dig,
    labels_of,
    name_of,
)
from airflow_trainer_provider.exceptions import InvalidInputError, TrainerError

log = logging.getLogger(__name__)


async def submit(
    api: Api,
    kind: str,
    namespace: str,
    claim: Claim,
    make_plan: Callable[[], Awaitable[JobPlan]],
    replacing: Outcome | None = None,
    *,
    order: Order | None = None,
    find_secrets: FindSecrets = lambda value: (),
    lost_pods: LostPods | None = None,
) -> Object:
    """Safe to repeat from any point. A job is adopted without a plan, whatever has changed around it since.

    `lost_pods` is for a task that restarts its jobs, so that even its first try may have left pods behind.
    """
    found = await list_all(api, BY_KIND[kind], namespace, labels=f"{OWNER_LABEL}={claim.owner}")
    if claim.deadline:  # From this worker's clock to the cluster's, which whoever waits next can read too.
        claim = replace(claim, deadline=claim.deadline - time.time() + api.now())
    earlier = [(job, theirs) for job in found if (theirs := Claim.of(job))]
    for job, theirs in earlier:
        handed_back = replacing.reason if replacing and replacing.job == JobRef.to(job) else None
        if theirs.attempt == claim.attempt and handed_back == FILES_DELETED:
            await restore_files(api, job, await make_plan())
            return job
        if theirs.attempt == claim.attempt and not (replacing and replacing.job == JobRef.to(job)):
            log.info("Found %s, which this try already has.", JobRef.to(job))
            return job
        if theirs.attempt > claim.attempt:
            raise TrainerError(
                f"{JobRef.to(job)} belongs to a later try of this task, so this try stops here."
            )
    unwanted = []
    for job, theirs in earlier:
        if not claim.is_retry_of(theirs) or (
            order and await order.supersedes(api, job)
        ):  # Cleared, or drained.
            unwanted.append(job)
        elif adopted := await _adopt(api, JobRef.to(job), claim, find_secrets):
            log.info("Adopted %s from try %d.", JobRef.to(job), theirs.try_number)
            return adopted

    for job in unwanted:
        if await delete_job(api, JobRef.to(job)):
            log.info("Deleted %s, to start it afresh.", JobRef.to(job))

    history = replacing.inheritance() if replacing else _after_failures(earlier, claim)
    if history.avoided:
        log.warning(
            "The new job keeps off these nodes, which have failed it: %s.", ", ".join(history.avoided)
        )
    plan = (await make_plan()).avoiding(history.avoided)
    name = job_name(
        plan.job,
        plan.runtime,
        fallback=f"{claim.dag_id}-{claim.task_id}",
        owner=claim.owner,
        try_number=claim.try_number,
        restarts=history.restarts,  # A pod that is left on a lost node keeps its host name.
    )
    if earlier or replacing or lost_pods or claim.try_number > 1:
        # An earlier try's job may be gone while its pods still write their checkpoint.
        await wait_for_pods(api, kind, namespace, partial(is_named_for, claim.owner), lost_pods or "wait")

    job = renamed(plan.job, plan.runtime, name)
    notes = mask_annotation(job, plan.runtime, find_secrets) | (order.annotations() if order else {})
    if replacing:
        claim = replace(claim, deadline=replacing.deadline)
    if history != JobHistory():
        notes[RECORD_ANNOTATION] = history.dumps()
    job = placed(job, namespace, name, claim.labels(), claim.annotations() | notes)
    return await _create_once(api, job, plan, claim)


def placed(job: Object, namespace: str, name: str, labels: Object, annotations: Object) -> Object:
    """A planned job as it is created. We choose its name, so that a create which is sent twice makes one job."""
    metadata = {key: value for key, value in job.get("metadata", {}).items() if key != "generateName"}
    metadata |= {"name": name, "namespace": namespace, "labels": labels_of(job) | labels}
    return job | {"metadata": metadata | {"annotations": annotations_of(job) | annotations}}


async def create(api: Api, job: Object, plan: JobPlan) -> Object:
    """Create a placed job, after its runtime and files."""
    ref = JobRef(job["kind"], job["metadata"]["namespace"], name_of(job))
    try:
        await provide(api, ref.namespace, job, plan)
        return await api.create(ref.resource, ref.namespace, job)
    except QuotaFullError:
        raise
    except (RejectedError, NotFoundError) as error:
        raise InvalidInputError(f"Kubernetes refused {ref}: {error}") from None


def _after_failures(earlier: list[tuple[Object, Claim]], claim: Claim) -> JobHistory:
    """A retry starts afresh, but for the nodes to avoid. Clearing the task forgives those too."""
    histories = (JobHistory.of(job) for job, theirs in earlier if claim.is_retry_of(theirs))
    return JobHistory(avoided=tuple(sorted({node for history in histories for node in history.avoided})))


async def _adopt(api: Api, ref: JobRef, claim: Claim, find_secrets: FindSecrets) -> Object | None:
    """Write our try on a job that is live or has succeeded."""
    while snapshot := await read_snapshot(api, ref):
        state = assess(snapshot)
        verdict = advance(JobHistory.of(snapshot.job), state, api.now()).verdict or state
        if verdict.phase is Phase.FAILED and not state.terminal:
            await delete_job(api, ref)  # It failed, and Trainer is running it again.
        if verdict.phase is Phase.FAILED or dig(snapshot.job, "metadata", "deletionTimestamp"):
            return None
        unchanged = {"resourceVersion": snapshot.job["metadata"]["resourceVersion"]}
        notes = claim.annotations()
        if MASK_ANNOTATION not in annotations_of(snapshot.job):  # The first release wrote none.
            notes |= mask_annotation(snapshot.job, None, find_secrets)
        with suppress(ConflictError, NotFoundError):
            changes = {"metadata": unchanged | {"annotations": notes}}
            return await api.patch(ref.resource, ref.namespace, ref.name, changes)
    return None


async def _create_once(api: Api, job: Object, plan: JobPlan, claim: Claim) -> Object:
    ref = JobRef(job["kind"], job["metadata"]["namespace"], name_of(job))
    if not await read_job(api, ref):
        await wait_for_parts(api, job | {"metadata": job["metadata"] | {"uid": ""}})
    try:
        created = await create(api, job, plan)
    except ConflictError:
        # Either our own create arrived and its reply was lost, or the name is somebody else's.
        existing = await api.get(ref.resource, ref.namespace, ref.name)
        if not existing or not claimed_by(existing, claim.attempt):
            raise TrainerError(
                f"{ref} exists and does not belong to this task, so it is left alone. Give the task another name=."
            ) from None
        created = existing
    log.info("Created %s.", ref)
    return created
