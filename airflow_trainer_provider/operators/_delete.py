"""Deletes a job, usually as a teardown."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import BaseOperator, XComArg

from airflow_trainer_provider._airflow.arguments import job_ref, spending_no_retries
from airflow_trainer_provider._airflow.backend import Backend
from airflow_trainer_provider._airflow.session import Session
from airflow_trainer_provider._cluster.api import Api
from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider.operators._job import JOB_XCOM
from airflow_trainer_provider.operators._templating import TextSafeTemplates

if TYPE_CHECKING:
    from airflow.sdk import Context


class DeleteJobOperator(TextSafeTemplates, BaseOperator):
    """Delete a job and wait until its pods are gone. A job that is already gone is no error.

    :param job: The job's name, or the output of the task that submitted it, even if that task then failed.
    :param kind: The kind of a job that is given by name.
    """

    template_fields: Sequence[str] = ("job", "namespace", "kubernetes_conn_id")
    ui_color = "#f6e0dc"

    def __init__(
        self,
        *,
        job: str | Mapping[str, Any] | XComArg,
        kind: str = "TrainJob",
        namespace: str | None = None,
        kubernetes_conn_id: str | None = "kubernetes_default",
        backend: Literal["kubernetes", "local"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job = job
        self.kind = kind
        self.namespace = namespace
        self.kubernetes_conn_id = kubernetes_conn_id
        self.backend = backend
        self._submitters = [task.task_id for task, _ in XComArg.iter_xcom_references(job)]

    def execute(self, context: "Context") -> None:
        jobs = self._jobs(context)
        if not jobs:
            self.log.info("No job was submitted, so there is none to delete.")
            return
        with spending_no_retries(), Session(Backend.choose(self.backend, self.kubernetes_conn_id)) as session:
            for ref in dict.fromkeys(job_ref(session, job, self.kind, self.namespace) for job in jobs):
                session.persist(partial(self._delete, ref=ref))

    def _jobs(self, context: "Context") -> list[Any]:
        """A task that failed has no output, but it did note which job it submitted."""
        ti = context["ti"]
        if self.job is None and self._submitters:
            noted = [ti.xcom_pull(task, key=JOB_XCOM, map_indexes=ti.map_index) for task in self._submitters]
            return [job for job in noted if job]
        if not isinstance(self.job, Sequence) or isinstance(self.job, str):
            return [self.job]
        jobs = list(self.job)
        for task in self._submitters if ti.map_index in (None, -1) else ():
            noted = ti.xcom_pull(task, key=JOB_XCOM)
            jobs += noted if isinstance(noted, Sequence) else [noted]
        return [job for job in jobs if job]

    async def _delete(self, api: Api, ref: JobRef) -> None:
        # Not at the top, where every parse of a DAG would pay for it.
        from airflow_trainer_provider._cluster.stopping import delete_job, wait_for_parts, wait_for_pods

        job = await api.get(ref.resource, ref.namespace, ref.name)
        if job and ref.matches(job):
            await delete_job(api, JobRef.to(job))
            await wait_for_parts(api, job)
            self.log.info("Deleted %s.", ref)
            return
        if not job:
            await wait_for_pods(api, ref.kind, ref.namespace, lambda name: name == ref.name)
        self.log.info("%s is already gone.", ref)
