"""The `log-metrics` step: one MLflow run with a model's settings and scores, and its place in the registry."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..credentials import MLFLOW_VARIABLES
from ..evaluate.scores import flat_scores
from ..files import content_key
from ..locations import parse_source
from ..reporting import say
from ..step import Needs, Outputs, Step, option
from ..workspace import Workspace
from .mlflow import Server, check_uri


@dataclass(frozen=True, kw_only=True)
class LogMetrics(Step[Outputs], name="log-metrics"):
    needs = Needs("tools", "little", MLFLOW_VARIABLES)
    fenced = False

    tracking_uri: str = option(
        about="An MLflow server for the metrics.", called="mlflow_uri", check=check_uri
    )
    experiment: str = option("", "By default, the DAG's id.")
    register_as: str = option(
        "", "The model's name in MLflow's registry, if it is to be there.", max_length=256
    )
    params: dict[str, Any] = option({})
    sources: dict[str, str] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    place: dict[str, Any] = field(default_factory=dict)  # The model's path, and where it was published.
    pvc: str = ""
    dag_run: dict[str, str] = field(default_factory=dict)

    @classmethod
    def settings_from(cls, earlier: Mapping[str, Outputs]) -> dict[str, Any]:
        metrics = {**flat_scores(earlier["scores"]), "steps": earlier.get("checkpoint", {}).get("step")}
        published = earlier.get("published", {})
        place = {name: published[name] for name in ("destination", "revision") if published.get(name)}
        sources = {"model": earlier.get("base"), "dataset": earlier.get("dataset")}
        return {
            "sources": {name: each.get("source") or each["path"] for name, each in sources.items() if each},
            "metrics": {re.sub(r"[^\w./ -]", "_", name): value for name, value in metrics.items()},
            "place": {"path": earlier["model"]["path"], **place},
        }

    def run(self, workspace: Workspace) -> Outputs:
        server, (dag_id, run_id) = (
            Server(self.tracking_uri),
            map(self.dag_run.__getitem__, ("dag_id", "run_id")),
        )
        params, place = {**self.sources, **self.params, **self.training}, {"pvc": self.pvc, **self.place}
        tags = {"dag_id": dag_id, **place}
        run = server.run(self.experiment or dag_id, run_id, content_key(run_id, params, self.metrics, tags))
        if not (logged := run.status == "FINISHED"):
            run.log(params=params, tags=tags, metrics=self.metrics)
            run.set_status("FINISHED")
        say(f"The MLflow run is {run.url}")
        outputs: Outputs = {"run_id": run.id, "url": run.url, "cached": logged}
        if self.register_as:
            source = _source(place)
            outputs["version"] = server.register(self.register_as, source, run.id, place)
            say(f"{source} is version {outputs['version']} of {self.register_as} in MLflow's registry.")
        return outputs


def _source(place: Mapping[str, str]) -> str:
    """MLflow refuses a git server's URL, and any with nothing after its host. The tags name those."""
    location = parse_source(place.get("destination") or f"pvc://{place['path']}")
    if location.scheme == "hf" or (location.scheme == "s3" and location.path):
        return str(location)
    return f"pvc:///{location.path if location.scheme == 'pvc' else place['path']}"
