"""The public steps, from which any pipeline is composed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from airflow.sdk import Asset, XComArg

from airflow_trainer_provider._manifests.arguments import PENDING
from airflow_trainer_provider._manifests.site import Site
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.data.step import PrepareDataset
from airflow_trainer_provider._steps.deliver.prune import Prune
from airflow_trainer_provider._steps.deliver.publish import Publish
from airflow_trainer_provider._steps.deliver.tracking import LogMetrics
from airflow_trainer_provider._steps.evaluate.benchmarks import HARNESS
from airflow_trainer_provider._steps.evaluate.scores import LOSSES, MEASURES
from airflow_trainer_provider._steps.evaluate.step import Evaluate
from airflow_trainer_provider._steps.export.adapter import ExportAdapter
from airflow_trainer_provider._steps.export.gguf import ExportGguf
from airflow_trainer_provider._steps.fetch_model import FetchModel
from airflow_trainer_provider._steps.step import Checkpoint, Dataset, Model
from airflow_trainer_provider._stored import dump
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._checking import as_written
from airflow_trainer_provider.pipelines._gate import Gate, Judge
from airflow_trainer_provider.pipelines._release import Announcement, Approval
from airflow_trainer_provider.pipelines._request import Work
from airflow_trainer_provider.pipelines._results import Ancestry, ancestry_of
from airflow_trainer_provider.pipelines._script import Script
from airflow_trainer_provider.pipelines._tasks import Task, checked, find_engine, literally
from airflow_trainer_provider.pipelines._training import known, with_chat_template_quoted
from airflow_trainer_provider.pipelines._wiring import Data, Source, Wiring, data_arguments

PYTHON_IMAGE = "python:3.12-slim"


class Pipeline(Wiring):
    """Steps that share a PVC. Each method adds a task to the current DAG and returns its output.

    Each also takes `task_id`, and where it runs a pod its own `resources`, `queue_name` and `image`. Other keywords,
    such as `retries`, go to its task. Text may be a Jinja template. See docs/steps.md.

    :param pvc: The claim that holds every step's output.
    :param site: The hardware, the queue and the cluster's other settings. By default, one NVIDIA GPU.
    :param secret: The Secret with the credentials for sources, destinations and trackers.
    :param secret_keys: Its keys, where they are not named as the variables are: `{"GIT_TOKEN": "password"}`.
    :param image: For the steps that belong to no engine, unless the site has a `tools_image`.
    :param force: Do every step again, and train from the start.
    """

    def __init__(
        self,
        *,
        pvc: str,
        site: Site | None = None,
        secret: str | None = None,
        secret_keys: Mapping[str, str] | None = None,
        image: str | None = None,
        force: bool | str = False,
    ) -> None:
        # The site as a plain dict, which Airflow copies to render. It would render an object in place.
        self._setup: Object = {"pvc": pvc, "site": dump(site or Site()), "image": image, "force": force}
        self._setup |= {"secret": secret, "secret_keys": secret_keys}

    def fetch_model(self, model: Source, **task: Any) -> XComArg:
        """Bring a Hugging Face model to the PVC."""
        self._is_here("model", model, Model)
        return self._task("fetch_model", task).add(Work(FetchModel), {"model": model})

    def prepare_dataset(
        self,
        dataset: Data,
        *,
        kind: str | None = None,
        seed: int | str | None = None,
        validation_split: float | str | None = None,
        columns: Mapping[str, str] | None = None,
        **task: Any,
    ) -> XComArg:
        """Read rows in any of the supported shapes, and write the training and validation splits.

        :param dataset: An address, or several with their weights: `{"s3://data/a/": 0.7, "hf://org/b": 0.3}`.
        :param kind: "chat", "preference", "labelled" or "text". By default, what the training's stage takes.
        :param seed: Decides how a mix is drawn.
        """
        self._is_here("dataset", dataset, Dataset)
        arguments: Object = {
            "kind": kind,
            "seed": seed,
            "validation_split": validation_split,
            "columns": columns,
        }
        arguments |= data_arguments(dataset)
        return self._task("prepare_dataset", task).add(Work(PrepareDataset), arguments)

    def convert(
        self,
        model: Source,
        *,
        engine: str = "megatron",
        training: Mapping[str, Any] | None = None,
        **task: Any,
    ) -> XComArg:
        """Convert a Hugging Face model to Megatron's format. MindSpeed reads its parallelism from `training`."""
        found, image = find_engine(engine, task.get("image"))
        if not found.convert:
            raise InvalidInputError(f"The {found.name} engine trains on Hugging Face's format. Drop convert.")
        own = self._task("convert", task, image=image)
        base = self._model(model, own)
        ancestry = Ancestry(engine=found, image=image, earlier={"base": base})
        training = with_chat_template_quoted(training)
        return own.add(Work(found.convert, found), {}, {"model": base}, training, ancestry=ancestry)

    def train(
        self,
        engine: str | Script,
        model: Source,
        dataset: Data,
        *,
        training: Mapping[str, Any] | None = None,
        num_nodes: int | str = 1,
        keep_days: float | str | None = None,
        check_fit: bool | str = True,
        **task: Any,
    ) -> XComArg:
        """Train, or carry on from the last checkpoint. What the engine needs first is added before it.

        :param training: The engine's options, such as `learning_rate`.
        :param keep_days: No `prune` removes its checkpoints until they have been unused for so long. 0 is for ever.
        :param check_fit: If false, a training that cannot fit, or whose export would fail, gets only a warning.
        """
        own, arguments, ancestry = self._training(
            engine, model, dataset, training, num_nodes, task, check_fit=check_fit
        )
        return own.add_with(arguments | {"arguments": {"keep_days": keep_days}}, ancestry)

    def export(
        self,
        checkpoint: Source,
        *,
        step: int | str | None = None,
        format: Literal["merged", "adapter", "gguf"] = "merged",
        quantize: str | None = None,
        engine: str | Script | None = None,
        model: Source | None = None,
        **task: Any,
    ) -> XComArg:
        """Make a Hugging Face model, a PEFT adapter or a GGUF file of a checkpoint.

        :param step: Export the kept checkpoint of this step, and not the last.
        :param quantize: For "gguf", a type of llama-quantize's such as "Q4_K_M".
        :param engine: For a pvc:// address, the engine that wrote the checkpoint. `model` is its base model.
        """
        if format not in ("merged", "adapter", "gguf") or (quantize and format != "gguf"):
            raise InvalidInputError(
                'format is "merged", "adapter" or "gguf", and only the last takes quantize.'
            )
        if format == "gguf":
            return self._gguf(checkpoint, quantize, task, step=step, engine=engine, model=model)
        ancestry = self._of_checkpoint(checkpoint, engine, model, task)
        found = ancestry.engine
        assert found
        own = self._task("export", task, image=ancestry.image)
        if format == "adapter" and not found.may_train_an_adapter(known(ancestry.training)):
            raise InvalidInputError(
                'That training makes no adapter. Train with LoRA, or use format="merged".'
            )
        earlier = ancestry.earlier
        inputs = {"model": earlier["base"], "checkpoint": checkpoint, "packages": earlier.get("packages")}
        if isinstance(checkpoint, XComArg):
            ancestry = replace(ancestry, earlier={**earlier, "checkpoint": checkpoint})
        work = Work(ExportAdapter) if format == "adapter" else Work(found.export, found)
        exported = own.add(work, {"step": step}, inputs, ancestry=ancestry)
        return exported if format == "adapter" else _foreseen("export", exported)

    def evaluate(
        self,
        model: Source,
        dataset: Data | None = None,
        *,
        baseline: Source | Literal[False] | None = None,
        benchmarks: Sequence[str] = (),
        harness_args: Sequence[str] = (),
        command: Sequence[str] = (),
        lower_is_better: Sequence[str] = (),
        code: str | os.PathLike[str] | None = None,
        requirements: str | Sequence[str] | None = None,
        evaluation_rows: int | str | None = None,
        evaluation_accelerators: int | str | None = None,
        max_length: int | str | None = None,
        prompt: str | None = None,
        **task: Any,
    ) -> XComArg:
        """Measure a model and its baseline alike: their losses on `dataset`, `benchmarks` and `command`.

        :param dataset: By default, the one that it was trained on.
        :param baseline: By default, the model that it was trained from. An address that holds none yet is no error.
        :param benchmarks: Tasks of lm-evaluation-harness, as TASK or TASK:METRIC. `code` may define more.
        :param code: By default, that of the `Script` that trained the model.
        :param command: A program, run in `code`, that writes scores. `lower_is_better` names those that are so.
        :param requirements: For pip. By default the harness, if there are benchmarks.
        :param evaluation_accelerators: By default none for a small model, and else as many as it needs.
        """
        own = self._task("evaluate", task)
        tuned = self._model(model, own)
        ancestry = ancestry_of(tuned)
        queue = {}
        if task.keys() & {"queue_name", "node_selector"}:  # There may be no accelerators where it was put.
            evaluation_accelerators = 0 if evaluation_accelerators is None else evaluation_accelerators
        if ancestry.queue_name and "queue_name" not in task:
            queue = {"accelerator_queue": ancestry.queue_name}
        own = self._task("evaluate", task, image=ancestry.image, **queue)
        inputs: Object = {"tuned": tuned, "base": ancestry.earlier.get("base") if baseline is None else None}
        if baseline is not None and baseline is not False:
            inputs["base"] = self._model(baseline, own, is_baseline=True)
            if ancestry_of(baseline).kind not in (Model, Checkpoint):
                tuned >> inputs["base"]  # What an address holds may change while the model trains.
        inputs["dataset"] = (
            ancestry.earlier.get("dataset") if dataset is None else self._dataset(dataset, own)
        )
        if inputs["dataset"] is None and not (benchmarks or command):
            raise InvalidInputError(
                "There is nothing to measure. Give evaluate a dataset, benchmarks or a command."
            )
        if (harness_args and not benchmarks) or ((code or requirements) and not (benchmarks or command)):
            raise InvalidInputError(
                "harness_args needs benchmarks, and code or requirements that or a command."
            )
        wanted = [HARNESS] if requirements is None and benchmarks else requirements
        inputs |= own.add_own_code(code, wanted, ancestry.earlier)
        arguments = {"evaluation_rows": evaluation_rows, "prompt": prompt, "benchmarks": benchmarks}
        arguments["evaluation_accelerators"] = evaluation_accelerators
        arguments["max_length"] = max_length or known(ancestry.training).get("max_length")
        words = {"command": command, "harness_args": harness_args, "lower_is_better": lower_is_better}
        work = Work(Evaluate, literal={name: literally(name, value) for name, value in words.items()})
        names = (*_measures(inputs["dataset"]), *benchmarks)
        scores = None if command or as_written(benchmarks) is PENDING else names
        measured = {"model": tuned, **({"baseline": inputs["base"]} if inputs["base"] is not None else {})}
        ancestry = replace(ancestry, earlier={**ancestry.earlier, **measured}, scores=scores)
        return _foreseen("evaluate", own.add(work, arguments, inputs, ancestry=ancestry))

    def gate(
        self,
        scores: XComArg,
        *,
        above: Mapping[str, float | str] | None = None,
        below: Mapping[str, float | str] | None = None,
        better: Sequence[str] = (),
        check: Judge | None = None,
        **task: Any,
    ) -> XComArg:
        """Fail, and so hold back what follows, unless every condition holds.

        :param above: Scores by name, each with the number that it must exceed. `below` is the other way round.
        :param better: The scores that must beat the baseline's, once its address holds a model.
        :param check: Given the model's scores and the baseline's as two dicts, returns whether it may pass.
        """
        if not (above or below or better or check):
            raise InvalidInputError("A gate needs a condition. Give it above, below, better or check.")
        if better and "baseline" not in self._of_scores(scores).earlier:
            raise InvalidInputError("Invalid argument: better: the evaluation has no baseline. Give it one.")
        return self._gate(scores, {"above": above, "below": below, "better": better}, check, task)

    def approve(
        self, scores: XComArg, *, destination: str | None = None, when: bool | str = True, **task: Any
    ) -> XComArg:
        """Show the scores and both models' answers under Required Actions, and wait. Reject skips what follows.

        :param destination: Shown, to say where the model would go.
        :param when: A run in which it is false skips this task.
        """
        earlier = self._of_scores(scores).earlier
        inputs = {
            "scores": scores,
            **{name: earlier[name] for name in ("base", "baseline", "dataset") if name in earlier},
        }
        arguments = {"approval": when, "destination": destination}
        return checked(Approval(arguments=arguments, inputs=inputs, **_named("approve", task)))

    def publish(self, model: Source, destination: str, **task: Any) -> XComArg:
        """Write an export to a git branch, S3, the Hub or the PVC. A run in which `destination` is empty skips it."""
        own = self._task("publish", task)
        export = model if self._is_export(model) else self._model(model, own)
        ancestry = Ancestry(earlier={"model": export}, destination=destination)  # type: ignore[dict-item]
        work = Work(Publish, needs="destination")
        return own.add(work, {"destination": destination}, {"model": export}, ancestry=ancestry)

    def log_metrics(
        self,
        scores: XComArg,
        mlflow_uri: str,
        *,
        experiment: str | None = None,
        register_as: str | None = None,
        published: XComArg | None = None,
        **task: Any,
    ) -> XComArg:
        """Log the settings and scores as one MLflow run.

        :param register_as: Also add the model to MLflow's registry, under this name.
        :param published: The output of `publish`, whose destination the registry then points to.
        """
        ancestry = self._of_scores(scores)
        params = {"image": ancestry.image, "num_nodes": ancestry.num_nodes} if ancestry.engine else {}
        arguments = {
            "mlflow_uri": mlflow_uri,
            "experiment": experiment,
            "register_as": register_as,
            "params": params,
        }
        earlier = {name: ancestry.earlier.get(name) for name in ("model", "base", "dataset", "checkpoint")}
        work = Work(LogMetrics, ancestry.engine, needs="mlflow_uri")
        own = self._task("log_metrics", task, image=self._setup["image"] or PYTHON_IMAGE)
        return own.add(
            work, arguments, {**earlier, "scores": scores, "published": published}, ancestry.training
        )

    def announce(self, model: Source, asset: Asset, *, scores: XComArg | None = None, **task: Any) -> XComArg:
        """Emit the Asset's event, with the model's location and `scores`. `model` may be the output of `publish`."""
        ancestry = ancestry_of(model)
        if ancestry.destination is not None:
            inputs: Object = {"model": ancestry.earlier["model"], "published": model}
        else:
            inputs = {
                "model": model if self._is_export(model) else self._model(model, self._task("announce", {}))
            }
        if scores is not None:
            inputs["scores"] = self._of_scores(scores) and scores
        arguments = {"pvc": self._setup["pvc"], "destination": ancestry.destination}
        return checked(
            Announcement(arguments=arguments, inputs=inputs, outlets=[asset], **_named("announce", task))
        )

    def prune(
        self,
        keep_days: float | str = 14,
        *,
        kinds: Sequence[str] | str = ("checkpoints",),
        dry_run: bool | str = False,
        keep: Sequence[Source] = (),
        **task: Any,
    ) -> XComArg:
        """Remove what no job has used for `keep_days`, and report the sizes of all that the PVC holds.

        :param kinds: Out of checkpoints, downloads, datasets, tokens, conversions, packages and exports.
        :param dry_run: Only report.
        :param keep: Outputs or pvc:// addresses that stay anyway.
        """
        own = self._task("prune", task, image=self._setup["image"] or PYTHON_IMAGE)
        arguments = {"keep_days": keep_days, "kinds": kinds, "dry_run": dry_run}
        inputs = {f"keep[{index}]": each for index, each in enumerate(keep)}
        return own.add(Work(Prune, needs="keep_days"), arguments, inputs)

    def _gguf(self, source: Source, quantize: str | None, task: Object, **checkpoint: Any) -> XComArg:
        if not task.get("image"):
            raise InvalidInputError('format="gguf" needs an image that holds llama.cpp. Pass it as image.')
        own = self._task("export", task)
        if ancestry_of(source).kind is Checkpoint or any(value is not None for value in checkpoint.values()):
            merged = self.export(source, **own.helper("merge").as_keywords(), **checkpoint)
        else:
            merged = self._model(source, own)
        return own.add(Work(ExportGguf), {"quantize": quantize}, {"model": merged})

    def _gate(self, scores: XComArg, conditions: Object, judge: Judge | None, task: Object) -> XComArg:
        names, inputs = self._of_scores(scores).scores, {"scores": scores}
        gate = Gate(
            arguments=conditions, inputs=inputs, judge=judge, known_scores=names, **_named("gate", task)
        )
        return checked(gate)


def _named(name: str, keywords: Mapping[str, Any]) -> Object:
    return {**keywords, "task_id": Task(name, keywords.get("task_id"), {}, None, {}).new_id()}


def _foreseen(step: str, output: Any) -> XComArg:
    """Has the estimate before its training cover this step too."""
    if outlook := ancestry_of(output).outlook:
        outlook.setups.setdefault(step, output.operator.setup)
    return output


def _measures(dataset: Any) -> tuple[str, ...]:
    """Those that an evaluation on it may give."""
    if dataset is None:
        return ()
    return LOSSES if dataset.operator.arguments.get("stage") in ("sft", "pretrain") else MEASURES
