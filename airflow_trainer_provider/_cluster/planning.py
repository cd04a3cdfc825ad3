"""Works out, by reading only, exactly what a submission would create on this cluster."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from airflow_trainer_provider._cluster.api import HIDDEN, Api, ForbiddenError, list_all
from airflow_trainer_provider._cluster.pod_security import fit_to_namespace
from airflow_trainer_provider._cluster.resources import CLUSTER_RUNTIMES, RUNTIMES, TRAINJOBS
from airflow_trainer_provider._cluster.tolerations import tolerations_at_risk
from airflow_trainer_provider._manifests import checks
from airflow_trainer_provider._manifests.avoidance import avoiding, avoiding_by_runtime
from airflow_trainer_provider._manifests.configmaps import files_config_map
from airflow_trainer_provider._manifests.dialects import NEWEST, Dialect, detect_dialect, translate
from airflow_trainer_provider._manifests.options import JobOptions
from airflow_trainer_provider._manifests.restarts import add_launcher, can_restart, restarting
from airflow_trainer_provider._manifests.saving import allow_saving
from airflow_trainer_provider._manifests.structure import RUNTIME_KINDS
from airflow_trainer_provider._manifests.trainjob import RuntimeRef, build_trainjob, wanted_runtime
from airflow_trainer_provider._objects import Object, name_of
from airflow_trainer_provider.exceptions import InvalidInputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobPlan:
    job: Object  # Its name, if it has one, is only the start of the real one.
    runtime: Object | None = None
    prerequisites: list[Object] = field(default_factory=list)
    dialect: Dialect = NEWEST

    def avoiding(self, nodes: Collection[str]) -> "JobPlan":
        """The same job, kept off these nodes."""
        if not nodes:
            return self
        if not (self.runtime and self.dialect is Dialect.V2_0):
            return replace(self, job=avoiding(self.job, self.runtime, nodes, self.dialect))
        job, runtime = avoiding_by_runtime(self.job, self.runtime, nodes)
        files = [obj for obj in self.prerequisites if obj["kind"] not in RUNTIME_KINDS]
        return JobPlan(job, runtime, [*files, translate(runtime, self.dialect)], self.dialect)


async def plan_trainjob(
    api: Api, namespace: str, options: JobOptions, documents: list[Object], *, max_restarts: int = 0
) -> JobPlan:
    dialect = await served_dialect(api)
    prerequisites = [files_config_map(options.files)] if options.files else []
    restarts_in_place = False
    runtime = wanted_runtime(options, documents)
    if isinstance(runtime, RuntimeRef):
        runtime = await _find_runtime(api, namespace, runtime)
    else:
        runtime = await fit_to_namespace(api, namespace, runtime)
        if restarts_in_place := max_restarts > 0 and can_restart(runtime):
            runtime = restarting(runtime, max_restarts)
        prerequisites.append(checked(runtime, dialect))
    job = build_trainjob(options, documents, runtime)
    _warn(checks.enforce(job, runtime))
    _warn(allow_saving(job, runtime, dialect))
    _warn(await tolerations_at_risk(api, namespace, job, runtime))
    # A job with files runs a step, which brings the launcher along.
    if restarts_in_place and not options.files and (files := add_launcher(job)):
        prerequisites.append(files_config_map(files))
    return JobPlan(translate(job, dialect), runtime, prerequisites, dialect)


def checked(runtime: Object, dialect: Dialect) -> Object:
    _warn(checks.enforce(runtime))
    return translate(runtime, dialect)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


async def served_dialect(api: Api) -> Dialect:
    try:
        return detect_dialect(await api.read(f"/openapi/v3/apis/{TRAINJOBS.group}/{TRAINJOBS.versions[0]}"))
    except HIDDEN as error:
        if isinstance(error, ForbiddenError):
            log.warning("Assuming Trainer %s, as the cluster's schema cannot be read: %s", NEWEST, error)
        return NEWEST  # A wrong guess is caught, since objects are created strictly.


async def _find_runtime(api: Api, namespace: str, ref: RuntimeRef) -> Object:
    resources = [resource for resource in (RUNTIMES, CLUSTER_RUNTIMES) if ref.kind in (None, resource.kind)]
    for resource in resources:
        if runtime := await api.get(resource, namespace, ref.name):
            return runtime
    kinds = " or ".join(resource.kind for resource in resources)
    known = await _runtime_names(api, namespace)
    choice = f"Use one of {', '.join(known)}, or create" if known else "Create"
    raise InvalidInputError(
        f'There is no {kinds} "{ref.name}" for namespace {namespace}. {choice} it with TrainingRuntimeOperator.'
    )


async def _runtime_names(api: Api, namespace: str) -> Sequence[str]:
    names: list[str] = []
    for resource in (RUNTIMES, CLUSTER_RUNTIMES):
        with suppress(*HIDDEN):
            names += [f"{name_of(obj)} ({resource.kind})" for obj in await list_all(api, resource, namespace)]
    return names[:10]
