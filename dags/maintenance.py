"""Stops jobs whose task has ended, and deletes old finished jobs and unused runtimes and ConfigMaps.

A task stops its own job. This is for when it could not, as when its worker was killed on its last try.
Where the param `pvc` is set, it also frees the room of what has long gone unused there.
"""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, Param, task

from airflow_trainer_provider.operators import CollectJobsOperator
from airflow_trainer_provider.pipelines import Pipeline, Site

KINDS = "Out of checkpoints, downloads, datasets, tokens, conversions, packages and exports."
PARAMS: dict[str, Any] = {
    "pvc": Param(
        "", "A pipeline's claim to prune. Set its default for scheduled runs.", type=["string", "null"]
    ),
    "keep_days": Param(14, "Days since a folder's last use.", type=["string", "number"], examples=[]),
    "kinds": Param(["checkpoints"], KINDS, type="array"),
    "dry_run": Param(False, "Only report the sizes, and what would go.", type="boolean"),
    "queue": Param("", "The Kueue LocalQueue. By default, [trainer] queue_name.", type=["string", "null"]),
}
SITE = Site(queue_name="{{ params.queue or '' }}")


@task.short_circuit
def has_pvc(params: Any = None) -> bool:
    return bool(params["pvc"])


with DAG(
    "trainer_maintenance",
    schedule="@hourly",
    catchup=False,
    max_active_runs=1,
    is_paused_upon_creation=True,
    params=PARAMS,
    doc_md=__doc__,
    tags=["training"],
):
    # For several namespaces: CollectJobsOperator.partial(...).expand(namespace=["ml", "research"])
    CollectJobsOperator(task_id="collect", older_than=timedelta(days=7))
    has_pvc() >> Pipeline(pvc="{{ params.pvc }}", site=SITE).prune(
        "{{ params.keep_days }}", kinds="{{ params.kinds | tojson }}", dry_run="{{ params.dry_run }}"
    )
