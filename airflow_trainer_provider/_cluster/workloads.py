"""Plans a job of whichever kind a manifest holds."""

import logging
from collections.abc import Sequence

from airflow_trainer_provider._cluster.api import Api
from airflow_trainer_provider._cluster.planning import JobPlan, plan_trainjob
from airflow_trainer_provider._manifests import checks, gpuctl
from airflow_trainer_provider._manifests.findings import title
from airflow_trainer_provider._manifests.loading import pick
from airflow_trainer_provider._manifests.options import JobOptions
from airflow_trainer_provider._manifests.structure import GPUCTL_KIND, RUNTIME_KINDS, WORKLOAD_KINDS
from airflow_trainer_provider._manifests.workloads import build_workload
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider.exceptions import InvalidInputError

log = logging.getLogger(__name__)

JOB_KINDS = (*WORKLOAD_KINDS, "TrainJob", GPUCTL_KIND)


def job_documents(documents: Sequence[Object], mapping: gpuctl.GpuctlMapping | None = None) -> list[Object]:
    """The manifest's one job as Kubernetes knows it, last, and before it a TrainJob's runtime."""
    job = pick(list(documents), JOB_KINDS, "The manifest")
    others = [document for document in documents if document is not job]
    for other in others:
        if job["kind"] != "TrainJob" or other["kind"] not in RUNTIME_KINDS:
            raise InvalidInputError(
                f"The manifest holds {title(other)} beside its job, and only the job would be created. "
                "Create that separately."
            )
    return gpuctl.convert(job, mapping) if job["kind"] == GPUCTL_KIND else [*others, job]


async def plan_job(
    api: Api, namespace: str, options: JobOptions, documents: list[Object], *, max_restarts: int = 0
) -> JobPlan:
    """Takes what `job_documents` gives."""
    if documents[-1]["kind"] == "TrainJob":
        return await plan_trainjob(api, namespace, options, documents, max_restarts=max_restarts)
    job = build_workload(options, documents[-1])
    for warning in checks.enforce(job):
        log.warning("%s", warning)
    return JobPlan(job)
