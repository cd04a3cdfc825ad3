"""Gives each step its inputs: an earlier output as it is, or a task that is added to make one."""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import XComArg

from airflow_trainer_provider._manifests.arguments import PENDING
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.data.step import PrepareDataset
from airflow_trainer_provider._steps.engines.llamafactory import LLAMAFACTORY_IMAGE
from airflow_trainer_provider._steps.engines.options import TrainingOptions
from airflow_trainer_provider._steps.fetch_model import FetchModel
from airflow_trainer_provider._steps.step import Checkpoint, Dataset, Export, Metrics, Model, Outputs
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._checking import as_written
from airflow_trainer_provider.pipelines._outlook import Outlook
from airflow_trainer_provider.pipelines._request import Work
from airflow_trainer_provider.pipelines._results import Ancestry, ancestry_of
from airflow_trainer_provider.pipelines._script import Script
from airflow_trainer_provider.pipelines._tasks import Task, find_engine, literally
from airflow_trainer_provider.pipelines._training import stage_of, with_chat_template_quoted

Source = str | XComArg  # An address, or an earlier task's output.
Data = Source | Mapping[str, float | str]  # Or addresses with their weights.

_KINDS = {
    Model: "a whole model",
    Export: "an adapter or a GGUF file",
    Dataset: "a dataset",
    Checkpoint: "a checkpoint",
    Metrics: "an evaluation",
}


class Wiring:
    _setup: Object

    def export(self, checkpoint: Source, **task: Any) -> XComArg:
        raise NotImplementedError

    def _task(self, name: str, keywords: Mapping[str, Any], *, image: Any = None, **setup: Any) -> Task:
        """`image` is the default for this step."""
        keywords, site = dict(keywords), dict(self._setup["site"])
        task_id, resources, own_image = (keywords.pop(key, None) for key in ("task_id", "resources", "image"))
        if "queue_name" in keywords:
            site["queue_name"] = keywords.pop("queue_name")
        if own_image and name in ("fetch_model", "prepare_dataset", "publish", "log_metrics", "prune"):
            site["tools_image"] = own_image
        usual = self._setup["image"] or LLAMAFACTORY_IMAGE
        setup = {**self._setup, "site": site, "image": own_image or image or usual, **setup}
        return Task(name, task_id, setup, resources, keywords, usual)

    def _training(
        self,
        engine: str | Script,
        model: Source,
        dataset: Data,
        training: Any,
        num_nodes: Any,
        task: Object,
        *,
        prepared: bool = False,
        check_fit: Any = True,
    ) -> tuple[Task, Object, Ancestry]:
        """Adds what comes before training. Returns the training's task, its operator's arguments and its ancestry."""
        found, image = find_engine(engine, task.get("image"))
        own = self._task("train", task, image=image, num_nodes=num_nodes)
        given = ancestry_of(model)
        is_converted = given.engine is found and given.kind is Checkpoint and "dataset" not in given.earlier
        base = given.earlier["base"] if is_converted else self._model(model, own)
        inputs: Object = {"model": base, "dataset": dataset if prepared else self._dataset(dataset, own)}
        training = with_chat_template_quoted(training)
        if issubclass(found.options, TrainingOptions) and not prepared:
            _tell_stage(inputs["dataset"], stage_of(training))
        earlier, literal = {"base": base, "dataset": inputs["dataset"]}, None
        if isinstance(engine, Script):
            literal = {"command": literally("command", engine.command)}
            brought = own.add_own_code(engine.code, engine.requirements, {})
            inputs, earlier = inputs | brought, earlier | brought
        if found.preprocess:
            inputs["tokens"] = own.helper("preprocess").add(
                Work(found.preprocess, found), {}, inputs, training
            )
        if is_converted:
            inputs["converted"] = model
        elif found.convert:
            converting = own.helper("convert")
            inputs["converted"] = converting.add(Work(found.convert, found), {}, {"model": base}, training)
            if found.preprocess:  # No accelerator is asked for until the model is known to fit.
                inputs["tokens"] >> inputs["converted"]
        arguments = own.operator_arguments(Work(found.train, found, literal), {}, inputs, training)
        outlook = Outlook(found, training, check_fit, {"train": arguments["setup"]})
        arguments["outlooks"].append(outlook)
        if found.convert:  # Its lookup shares the list.
            conversion = inputs["converted"].operator
            conversion.outlooks.append(outlook)
            outlook.setups["convert"] = conversion.setup
        ancestry = Ancestry(
            engine=found,
            image=image,
            training=training,
            num_nodes=num_nodes,
            earlier=earlier,
            outlook=outlook,
            queue_name=task.get("queue_name"),
        )
        return own, arguments, ancestry

    def _model(self, model: Source, user: Task, *, is_baseline: bool = False) -> XComArg:
        """A whole model on this PVC. An address is fetched first, and a checkpoint exported."""
        if self._is_here("model", model, Model, Checkpoint):
            assert isinstance(model, XComArg)
            if ancestry_of(model).kind is Model:
                return model
            exporting = user.helper("export_baseline" if is_baseline else "export")
            return self.export(model, **exporting.as_keywords())
        fetching = user.fetcher("fetch_baseline" if is_baseline else "fetch_model")
        return fetching.add(Work(FetchModel), {"model": model, "missing_ok": is_baseline or None})

    def _dataset(self, dataset: Data, user: Task) -> XComArg:
        if self._is_here("dataset", dataset, Dataset):
            assert isinstance(dataset, XComArg)
            return dataset
        return user.fetcher("prepare_dataset").add(Work(PrepareDataset), data_arguments(dataset))

    def _of_checkpoint(
        self, checkpoint: Source, engine: str | Script | None, model: Source | None, task: Object
    ) -> Ancestry:
        if self._is_here("checkpoint", checkpoint, Checkpoint):
            if engine is not None or model is not None:
                raise InvalidInputError("That checkpoint's task tells its engine and model. Drop both.")
            return ancestry_of(checkpoint)
        if engine is None or model is None:
            raise InvalidInputError(
                "To export a checkpoint from an address, give its engine and its base model."
            )
        found, image = find_engine(engine, task.get("image"))
        own = self._task("export", task, image=image)
        earlier = {"base": self._model(model, own)}
        if isinstance(engine, Script):
            earlier |= own.add_own_code(engine.code, engine.requirements, {})
        return Ancestry(engine=found, image=image, earlier=earlier)

    def _of_scores(self, scores: XComArg) -> Ancestry:
        if not self._is_here("scores", scores, Metrics):
            raise InvalidInputError("Invalid argument: scores: must be the output of evaluate.")
        return ancestry_of(scores)

    def _is_export(self, value: Source) -> bool:
        return ancestry_of(value).kind is Export and self._is_here("model", value, Export)

    def _is_here(self, name: str, value: Any, *kinds: type[Outputs]) -> bool:
        """Whether it is a step's output on this PVC, which must then be of one of the `kinds`."""
        ancestry = ancestry_of(value)
        if ancestry.kind not in _KINDS:
            return False
        if ancestry.kind not in kinds:
            raise InvalidInputError(
                f"Invalid argument: {name}: is {_KINDS[ancestry.kind]}, and must be {_KINDS[kinds[0]]}."
            )
        pvcs = ancestry.pvc, self._setup["pvc"]
        if pvcs[0] != pvcs[1] and as_written(pvcs) is not PENDING:
            raise InvalidInputError(
                f"Invalid argument: {name}: lies on the PVC {pvcs[0]}. Publish it, and pass that."
            )
        return True


def data_arguments(dataset: Data) -> Object:
    """A mix travels as pairs, as Airflow renders no template in a dict's keys."""
    if isinstance(dataset, Mapping):
        return {"mix": [[address, weight] for address, weight in dataset.items()]}
    return {"dataset": dataset}


def _tell_stage(dataset: Any, stage: Any) -> None:
    """So that the task which prepares it reads it for that stage, or refuses it."""
    task = dataset.operator
    first = task.arguments.get("stage")
    if stage and not first:
        task.arguments = {**task.arguments, "stage": stage}
    elif stage and first != stage and as_written([first, stage]) is not PENDING:
        raise InvalidInputError(
            f"Invalid argument: dataset: {task.task_id} prepares it for the stage {first}, and this training's "
            f"is {stage}. Prepare it once for each."
        )
