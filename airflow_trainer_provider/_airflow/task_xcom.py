"""A task's XCom, from wherever its job is watched."""

from typing import Any, Self

from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._objects import Object


class TaskXCom:
    """A task's XCom in Airflow's own database, since a custom backend may keep a file for each write. Blocks."""

    def __init__(self, dag_id: str, run_id: str, task_id: str, map_index: int) -> None:
        self._task: Object = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}

    @classmethod
    def of(cls, claim: Claim) -> Self:
        return cls(claim.dag_id, claim.run_id, claim.task_id, claim.map_index)

    def get(self, key: str) -> Any:
        from airflow.sdk.bases.xcom import BaseXCom

        return BaseXCom.get_one(key=key, **self._task)

    def put(self, key: str, value: Object) -> None:
        from airflow.sdk.bases.xcom import BaseXCom

        BaseXCom.set(key, value, **self._task)
