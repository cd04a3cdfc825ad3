"""Adds a pipeline's tasks to the current DAG."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.bases.decorator import get_unique_task_id

from airflow_trainer_provider._manifests.arguments import PENDING
from airflow_trainer_provider._manifests.findings import shown, suggestion
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.catalog import engines
from airflow_trainer_provider._steps.engines.base import Engine
from airflow_trainer_provider._steps.engines.script import SCRIPT
from airflow_trainer_provider._steps.own_code.code import FetchCode
from airflow_trainer_provider._steps.own_code.requirements import InstallRequirements, requirement_lines
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._checking import Checked, as_written
from airflow_trainer_provider.pipelines._request import Work
from airflow_trainer_provider.pipelines._results import Ancestry
from airflow_trainer_provider.pipelines._script import Script
from airflow_trainer_provider.pipelines._step import DECIDED, StepOperator


@dataclass(frozen=True)
class Task:
    """One call of a `Pipeline`'s method: a task, and the helpers that come before it."""

    name: str  # Its id, unless it has been given one.
    task_id: str | None
    setup: Mapping[str, Any]
    resources: Any
    keywords: Mapping[str, Any]  # Airflow's, and the operator's.
    pipelines_image: Any = None

    def helper(self, name: str, *, shares: Collection[str] = ()) -> "Task":
        """It has the same queue and image, and of the keywords those that it `shares`."""
        keywords = {key: value for key, value in self.keywords.items() if key in shares}
        task_id = self.task_id and f"{self.task_id}_{name}"
        return replace(self, name=name, task_id=task_id, resources=None, keywords=keywords)

    def fetcher(self, name: str) -> "Task":
        """A helper in the pipeline's image, as a script's may hold no client for git, S3 or the Hub."""
        return replace(self.helper(name), setup={**self.setup, "image": self.pipelines_image})

    def as_keywords(self) -> Object:
        """For a public method that adds this task."""
        return {"task_id": self.new_id(), "queue_name": self.setup["site"]["queue_name"]}

    def new_id(self) -> str:
        return self.task_id or get_unique_task_id(self.name)

    def operator_arguments(
        self,
        work: Work,
        arguments: Mapping[str, Any] | None = None,
        inputs: Mapping[str, Any] | None = None,
        training: Any = None,
    ) -> Object:
        """What `StepOperator` takes beside its id, or `StepOperator.partial`."""
        site = {name: self.setup["site"][name] for name in ("kubernetes_conn_id", "namespace")}
        return {
            "work": work,
            "setup": {**self.setup, "resources": self.resources},
            "arguments": {name: value for name, value in (arguments or {}).items() if value is not None},
            "training": training,
            "outlooks": [],
            "inputs": {name: value for name, value in (inputs or {}).items() if value is not None},
            **{name: value for name, value in site.items() if value is not None},
        }

    def add(self, work: Work, *parts: Any, ancestry: Ancestry | None = None, **more: Any) -> XComArg:
        """Takes the arguments of `operator_arguments`."""
        return self.add_with(self.operator_arguments(work, *parts, **more), ancestry)

    def add_with(self, arguments: Object, ancestry: Ancestry | None = None) -> XComArg:
        """A step that holds accelerators first looks for its output without them, in a task of its own."""
        work, task_id = arguments["work"], self.new_id()
        if work.needs and arguments["arguments"].get(work.needs) in (None, "", 0):
            raise InvalidInputError(
                f"Invalid argument: {work.needs}: is empty or 0. Set it, or drop the step."
            )
        for name in self.keywords.keys() & set(DECIDED):
            raise InvalidInputError(f"Invalid argument: {name}: the step {self.name} decides it. Drop it.")
        lookup = None
        if work.step.needs.holds in ("one accelerator", "all nodes"):
            lookup = StepOperator(task_id=f"{task_id}_lookup", look_only=True, **arguments)
        task = StepOperator(
            task_id=task_id,
            lookup_task_id=lookup.task_id if lookup else None,
            own_keywords=tuple(self.keywords),
            **{**arguments, **self.keywords},
        )
        task.ancestry = replace(ancestry or Ancestry(), kind=work.step.makes(), pvc=self.setup["pvc"])
        if lookup:
            lookup >> task
        return checked(task)

    def add_own_code(
        self, code: Any, requirements: Any, inherited: Mapping[str, XComArg]
    ) -> dict[str, XComArg]:
        """Brings both to the PVC. Returns `code` and `packages`, over those in `inherited`."""
        made = {name: inherited[name] for name in ("code", "packages") if name in inherited}
        if code:
            source = {"code": os.fspath(code) if isinstance(code, os.PathLike) else code}
            made["code"] = self.fetcher("fetch_code").add(Work(FetchCode), source)
        if lines := requirement_lines(requirements):
            installing = Work(InstallRequirements, literal={"requirements": literally("requirements", lines)})
            helper = self.helper("install_requirements", shares=("env", "secret_env"))  # A private index.
            made["packages"] = helper.add(installing, {}, made)
        return made


def checked(task: Checked) -> XComArg:
    try:
        task.check(as_written)
    except InvalidInputError as error:
        raise InvalidInputError(f"{error} (in the task {task.task_id})") from None
    return task.output


def literally(name: str, words: Sequence[str]) -> list[str]:
    if isinstance(words, str) or as_written(list(words)) is PENDING:
        raise InvalidInputError(
            f"Invalid argument: {name}: must be a list of words, with no template. "
            "Pass values to train in training, and to evaluate in env."
        )
    return list(words)


def find_engine(engine: str | Script, image: Any = None) -> tuple[Engine, Any]:
    """And its image, which is `image` if that is set."""
    if isinstance(engine, Script):
        return SCRIPT, image or engine.image
    if engine not in engines():
        raise InvalidInputError(f"There is no engine {shown(engine)}. {suggestion(str(engine), engines())}")
    if not (image := image or engines()[engine].image):
        raise InvalidInputError(f"The {engine} engine has no public image. Pass yours as image.")
    return engines()[engine], image
