"""What a run's steps have made: its models and where they went, their scores, and their data."""

from collections.abc import Iterator

from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._plugin.steps import DoneStep
from airflow_trainer_provider._steps.data.prepare import REPORT
from airflow_trainer_provider._steps.evaluate.scores import is_lower_better, scores_of

_ROLES = (
    "base",
    "baseline",
    "either",
    "tuned",
)  # Earlier releases did not note which of the first two it was.


def results(steps: list[DoneStep]) -> Object:
    """`steps` come latest first."""
    made = _Made(steps)
    models = made.models()
    order = [model.get("task") for model in models]

    def as_its_model(comparison: Object) -> int:
        return order.index(comparison["model"]) if comparison["model"] in order else len(order)

    return {
        "models": models,
        "comparisons": sorted(made.comparisons(), key=as_its_model),
        "datasets": [
            {**each.outputs, "task": each.task, "report": _place(each, f"{each.path}/{REPORT}")}
            for each in made.of_kind("datasets")
        ],
        "tracked": [each.outputs for each in made.of_kind("tracking")],
        "warnings": [
            {"task": each.task, "text": str(each.outputs["warning"])}
            for each in steps
            if each.outputs.get("warning") and each.kind != "datasets"
        ],
    }


class _Made:
    def __init__(self, steps: list[DoneStep]) -> None:
        self._steps = steps
        self._exports = self.of_kind("models")
        # Where a model was exported and then fetched, the export knows more.
        self._by_path = {each.path: each for each in (*steps, *self._exports) if each.path}

    def of_kind(self, kind: str) -> list[DoneStep]:
        return [each for each in self._steps if each.kind == kind]

    def models(self) -> list[Object]:
        """Published ones first. A run that has exported nothing shows its checkpoints."""
        models = {each.key: self._model(each) for each in self._exports or self.of_kind("checkpoints")}
        for publication in self.of_kind("publications"):
            model = self._model_of(publication, "model")
            entry = models.setdefault((model or publication).key, self._model(model) if model else {})
            entry.setdefault("publications", []).append(_publication(publication))
        return sorted(models.values(), key=lambda model: "publications" not in model)

    def comparisons(self) -> list[Object]:
        """Evaluations that measured one model alike share a table, so base and baseline stand side by side."""
        tables: list[Object] = []
        for evaluation in self.of_kind("evaluations"):
            columns = dict(self._columns(evaluation))
            model = self._model_of(evaluation, "tuned")
            alike = {
                "model": (model or evaluation).task,
                "tuned": columns["tuned"],
                **{key: evaluation.outputs.get(key) for key in ("prompt", "train_rows", "validation_rows")},
            }
            free = (each for each in tables if each["columns"].keys() & columns.keys() == {"tuned"})
            if table := next((each for each in free if alike.items() <= each.items()), None):
                table["columns"] |= columns
                continue
            lower = [name for name in columns["tuned"]["scores"] if is_lower_better(evaluation.outputs, name)]
            tables.append(alike | {"columns": columns, "lower_is_better": lower})
        for table in tables:
            del table["tuned"]
            table["columns"] = [table["columns"][role] for role in _ROLES if role in table["columns"]]
        return tables

    def _columns(self, evaluation: DoneStep) -> Iterator[tuple[str, Object]]:
        metrics, rival = evaluation.outputs, evaluation.input("base")
        tuned = self._model_of(evaluation, "tuned")
        is_base = tuned and rival == tuned.input("model")
        role = "either" if not evaluation.note else "base" if is_base else "baseline"
        for key, name, source in [("base", role, self._source(rival)), ("tuned", "tuned", None)]:
            if measured := metrics.get(key):
                scores = {name: each for name, each in scores_of(metrics, key).items() if each is not None}
                yield (
                    name,
                    {"role": name, "source": source, "scores": scores, "answer": measured.get("answer")},
                )

    def _model_of(self, step: DoneStep, name: str) -> DoneStep | None:
        if step.note:
            return self._by_path.get(step.input(name) or "")
        return self._exports[0] if len(self._exports) == 1 else None

    def _model(self, step: DoneStep) -> Object:
        outputs = step.outputs
        is_export = step.kind != "checkpoints"  # A script's checkpoint may report anything.
        file = outputs.get("file") if is_export else None
        kind = "GGUF file" if file else "Adapter" if "base_model" in outputs else "Model"
        return {
            "task": step.task,
            "kind": kind if is_export else "Checkpoint",
            "place": _place(step, f"{step.path}/{file}" if file else str(step.path)),
            "made_from": self._source(step.input("model")),
            "parameters": outputs.get("parameters") if is_export else None,
            "reused": step.is_reused,
        }

    def _source(self, path: str | None) -> str | None:
        maker = self._by_path.get(path or "")
        return (maker and maker.outputs.get("source")) or (path and f"pvc://{path}")


def _publication(step: DoneStep) -> Object:
    destination = step.outputs["destination"]
    is_on_pvc = destination.startswith("pvc://")
    place = _place(step, destination.removeprefix("pvc://")) if is_on_pvc else {"address": destination}
    return {"place": place, "revision": step.outputs.get("revision"), "unchanged": step.is_reused}


def _place(step: DoneStep, path: str) -> Object:
    pvc, folder = (step.note.pvc, step.note.folder) if step.note else (None, None)
    return {"address": f"pvc://{path}", "pvc": pvc, "folder": folder and f"{folder}/{path}"}
