"""Clears a namespace of what this Airflow left behind."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import BaseOperator

from airflow_trainer_provider._airflow.arguments import seconds, spending_no_retries
from airflow_trainer_provider._airflow.backend import Backend
from airflow_trainer_provider._airflow.session import Session
from airflow_trainer_provider._airflow.settings import deployment, setting
from airflow_trainer_provider._airflow.tasks import ENDED, task_state
from airflow_trainer_provider._objects import Object, name_of
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.operators._templating import TextSafeTemplates

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_trainer_provider._cluster.garbage import Garbage


class CollectJobsOperator(TextSafeTemplates, BaseOperator):
    """Stop this Airflow's jobs whose task has ended, and delete what `airflow-trainer gc` would.

    RayClusters, and jobs submitted with `wait=False`, are meant to outlive their task and are not stopped.

    :param older_than: How long a finished job is kept.
    :param cluster_runtimes: Whether to collect ClusterTrainingRuntimes too.
    :param delete: False only reports what would be deleted.
    """

    template_fields: Sequence[str] = ("namespace", "kubernetes_conn_id")
    ui_color = "#f6e0dc"

    def __init__(
        self,
        *,
        older_than: float | timedelta = timedelta(days=7),
        cluster_runtimes: bool = False,
        delete: bool = True,
        namespace: str | None = None,
        kubernetes_conn_id: str | None = "kubernetes_default",
        backend: Literal["kubernetes", "local"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(delete, bool):  # The text "False" would be true.
            raise InvalidInputError(f"delete is {delete!r}. Give it True or False: it is not templated.")
        self.older_than = seconds("older_than", older_than)
        self.cluster_runtimes = cluster_runtimes
        self.delete = delete
        self.namespace = namespace
        self.kubernetes_conn_id = kubernetes_conn_id
        self.backend = backend

    def execute(self, context: "Context") -> Object:
        # Not at the top, where every parse of a DAG would pay for it.
        from airflow_trainer_provider._cluster.garbage import remove

        collected = []
        with spending_no_retries(), Session(Backend.choose(self.backend, self.kubernetes_conn_id)) as session:
            for garbage in self._garbage(session, session.namespace(self.namespace)):
                if self.delete and not session.persist(partial(remove, garbage=garbage)):
                    self.log.info("Passed over %s, as it has just changed.", garbage)
                    continue
                self.log.info("%s %s.", "Deleted" if self.delete else "Would delete", garbage)
                collected.append(garbage.to_dict())
        if not collected:
            self.log.info("Nothing was collected.")
        return {"format": 1, "deleted": self.delete, "objects": collected}

    def _garbage(self, session: Session, namespace: str) -> Iterator["Garbage"]:
        from airflow_trainer_provider._cluster.garbage import Garbage, find_garbage, live_jobs

        ours = deployment()
        for job, claim in session.persist(lambda api: live_jobs(api, namespace, ours)):
            state = task_state(claim)
            if state == "removed" and not setting("deployment"):
                self.log.warning(
                    "Leaving %s %s: its task is unknown here, so it may be another Airflow's. "
                    "Give each Airflow its own [trainer] deployment to have such jobs stopped.",
                    job["kind"],
                    name_of(job),
                )
            elif state in ENDED:
                yield Garbage(job, f"its task {claim.dag_id}.{claim.task_id} of {claim.run_id} is {state}")
        older_than = float("inf") if self.older_than is None else self.older_than
        yield from session.persist(
            lambda api: find_garbage(api, namespace, older_than, cluster_runtimes=self.cluster_runtimes)
        )
