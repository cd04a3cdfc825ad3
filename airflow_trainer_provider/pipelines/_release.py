"""Asks a person whether a model may go out, and tells other DAGs when it has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import Context

from airflow_trainer_provider._airflow.compat import AirflowSkipException
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.evaluate.scores import flat_scores
from airflow_trainer_provider._steps.step import option
from airflow_trainer_provider.pipelines._approval_page import approval_page
from airflow_trainer_provider.pipelines._worker_task import WorkerTask


@dataclass(frozen=True, kw_only=True)
class Question:
    approval: bool = option(False, "Hold the model back until a person approves it in Airflow.")
    destination: str = option("")


class Approval(WorkerTask, ApprovalOperator):
    template_fields: Sequence[str] = WorkerTask.template_fields
    declares = Question

    def __init__(self, *, subject: str = "Release the tuned model?", **kwargs: Any) -> None:
        super().__init__(subject=subject, **kwargs)

    def act(self, context: Context, given: Object) -> Any:
        if not given["approval"]:
            raise AirflowSkipException("approval is not set.")
        self.body = self._case(given["destination"])
        return ApprovalOperator.execute(self, context)

    def _case(self, destination: str) -> str:
        base, baseline, dataset = map(self.outputs, ("base", "baseline", "dataset"))
        if baseline.get("path") == base.get("path"):
            baseline = {}
        made = {"Base model": base, "Baseline": baseline, "Dataset": dataset}
        places = {name: each.get("source") or f"pvc://{each['path']}" for name, each in made.items() if each}
        rival = "Baseline" if baseline else "Base model"
        return approval_page(places | {"Destination": destination}, self.outputs("scores"), rival)


@dataclass(frozen=True, kw_only=True)
class News:
    pvc: str = option()
    destination: str = option("")


class Announcement(WorkerTask):
    declares = News

    def act(self, context: Context, given: Object) -> Object:
        path = self.outputs("model")["path"]
        published = self.outputs("published") if given["destination"] else {}
        news = {
            "format": 1,
            "location": published.get("destination", f"pvc://{path}"),
            "revision": published.get("revision") or None,
            "pvc": given["pvc"],
            "path": path,
            "metrics": flat_scores(self.outputs("scores")),
        }
        context["outlet_events"][self.outlets[0]].extra = news
        return {"format": 1, "outputs": news}
