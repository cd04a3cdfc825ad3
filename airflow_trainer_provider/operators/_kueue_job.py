"""Creates a job of a kind other than TrainJob, and follows it to its end."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_trainer_provider._cluster.api import Api
from airflow_trainer_provider._manifests.gpuctl import parse_mapping
from airflow_trainer_provider._manifests.options import parse_options, queues_in
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.operators._default_queue import or_default_queue
from airflow_trainer_provider.operators._documents import Manifest, documents_of, namespace_in
from airflow_trainer_provider.operators._job import JobOperator

if TYPE_CHECKING:
    from airflow_trainer_provider._cluster.planning import JobPlan

_JOB_ARGUMENTS = ("name", "queue_name", "priority_class", "labels", "annotations")


class KueueJobOperator(JobOperator):
    """Create a Job, JobSet, PyTorchJob, RayJob or RayCluster, and wait through admission to completion.

    A RayCluster is complete when it is ready, and stays until a DeleteJobOperator removes it. Arguments win over
    the manifest, and all of those below are templated. The rest are TrainJobOperator's: see docs/workloads.md.

    :param manifest: One job, or one gpuctl `kind: training` file: a dict, YAML, or the name of a YAML file.
    :param name: The start of the job's name. By default the manifest's, or else the DAG and task ids.
    :param queue_name: The Kueue LocalQueue, or several to try in turn. By default, `[trainer] queue_name`.
    :param priority_class: The Kueue WorkloadPriorityClass.
    :param gpuctl_mapping: What a gpuctl file's `priorities`, `pools` and `gpu_types` mean on this cluster.
    """

    template_fields: Sequence[str] = (
        "manifest",
        *_JOB_ARGUMENTS,
        "gpuctl_mapping",
        *JobOperator.template_fields,
    )

    def __init__(
        self,
        *,
        manifest: Manifest,
        name: str | None = None,
        queue_name: str | Sequence[str] | None = None,
        priority_class: str | None = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        gpuctl_mapping: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.manifest = manifest
        self.name = name
        self.queue_name = queue_name
        self.priority_class = priority_class
        self.labels = labels
        self.annotations = annotations
        self.gpuctl_mapping = gpuctl_mapping

    def _documents(self) -> list[Object]:
        # Not at the top, where every parse of a DAG would pay for it.
        from airflow_trainer_provider._cluster.workloads import job_documents

        return job_documents(documents_of(self.manifest), parse_mapping(self.gpuctl_mapping))

    def _queues(self) -> Sequence[str]:
        return queues_in(self.queue_name)

    def _target(self) -> tuple[str, str | None]:
        documents = self._documents()
        kind = documents[-1]["kind"]
        if kind != "TrainJob" and self._backend().local_home:
            raise InvalidInputError(
                f'The local backend runs only TrainJobs, and this is a {kind}. Use backend="kubernetes": '
                "`airflow-trainer sandbox up` starts a cluster on this machine."
            )
        return kind, namespace_in(documents)

    async def _plan(self, api: Api, namespace: str) -> "JobPlan":
        from airflow_trainer_provider._cluster.workloads import plan_job

        documents = self._documents()
        options = parse_options({argument: getattr(self, argument) for argument in _JOB_ARGUMENTS})
        options = or_default_queue(options, documents)
        return await plan_job(api, namespace, options, documents, max_restarts=self.max_restarts)
