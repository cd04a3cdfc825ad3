"""What a pipeline's task is asked to do, read from its arguments and checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_trainer_provider._manifests.arguments import declared, from_text, read
from airflow_trainer_provider._manifests.options import parse_options
from airflow_trainer_provider._manifests.quantities import accelerators
from airflow_trainer_provider._manifests.site import place
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.data.step import PrepareDataset
from airflow_trainer_provider._steps.engines.base import Engine
from airflow_trainer_provider._steps.engines.train import Train
from airflow_trainer_provider._steps.step import Step
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._checking import See
from airflow_trainer_provider.pipelines._results import address_of
from airflow_trainer_provider.pipelines._setup import Setup, check_hardware, read_setup, read_training


@dataclass(frozen=True)
class Work:
    """What a task does. No part of it is a template."""

    step: type[Step[Any]]
    engine: Engine | None = None
    literal: Mapping[str, Any] | None = None  # Arguments that are not rendered, such as a command.
    around: type[Step[Any]] | None = None  # Runs `step`, a training, and then does more.
    needs: str | None = None  # A run in which this argument is empty skips the task.


@dataclass(frozen=True)
class Request:
    setup: Setup
    settings: Object
    around: Object


def read_request(
    work: Work, given: Object, raw_setup: Mapping[str, Any], raw_training: Any, see: See
) -> Request | None:
    """`given` are the step's own options. None if this run has no use for the task."""
    step, engine, around = work.step, work.engine, work.around
    if work.needs and from_text(given[work.needs]) in (None, "", 0):
        return None
    given = given | {name: address_of(given[name]) for name in ("model", "dataset") if name in given}
    if step is PrepareDataset:
        given = _with_mix(given)
    outer = read(around, {name: given.pop(name, None) for name in declared(around)}) if around else {}
    setup, options = read_setup(raw_setup, see), engine.options if engine else None
    settings = read(step, given, beside=options if options and issubclass(step, options) else None)
    if step.needs.holds in ("one accelerator", "all nodes") and accelerators({"limits": setup.resources}):
        raise InvalidInputError("Invalid argument: resources: the site says how many devices a pod holds.")
    _check_measuring((outer or settings).get("accelerators"), setup)
    if engine:
        check_hardware(engine, setup)
        training = read_training(engine, raw_training, see, setup if issubclass(step, Train) else None)
        settings |= training if issubclass(step, engine.options) else step.own({"training": training})
    return Request(setup, settings, outer)


def devices(setup: Setup) -> Object:
    """What a step that is `Measuring` is told. One whose pod has been given devices makes do with those."""
    given = place(setup.site, "no accelerator", "image", resources=setup.resources)
    spare = 0 if accelerators(parse_options(given).resources_per_node) else setup.accelerators
    return {"device": setup.device, "spare": spare, "gpu_memory": setup.gpu_memory}


def _check_measuring(wanted: int | None, setup: Setup) -> None:
    if wanted and setup.knows_devices and wanted > (spare := devices(setup)["spare"]):
        raise InvalidInputError(
            f"Invalid argument: evaluation_accelerators is {wanted}, and may be at most {spare}: the site's "
            "accelerators_per_node, or 0 on a CPU and where the step's resources hold devices."
        )


def _with_mix(given: Object) -> Object:
    """A mix comes as pairs, or in place of the dataset where a template or another task gave it."""
    if isinstance(given.get("dataset"), Mapping):
        return given | {"dataset": None, "mix": given["dataset"]}
    if not (given.get("dataset") or given.get("mix")):
        raise InvalidInputError("Invalid argument: dataset: is missing. Set it.")
    if not isinstance(pairs := given.get("mix"), list):
        return given
    if len(mix := {address_of(address): weight for address, weight in pairs}) < len(pairs):
        raise InvalidInputError(
            "Invalid argument: dataset: two of its addresses are the same. Name each once."
        )
    return given | {"mix": mix}
