"""What a job needs of each place: an accelerator, each step's RAM, and the PVC."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..engines.cadence import steps_in
from ..engines.run import KEPT_WHILE_TRAINING
from ..evaluate.devices import LARGE_BYTES
from .job import GIB, Footprint, Job, Need, fullest
from .llamafactory import llamafactory
from .megatron import bridge, mindspeed
from .shape import Shape

FOOTPRINTS: dict[str, Callable[[Shape, Job], Footprint]] = {
    "llamafactory": llamafactory,
    "megatron": bridge,
    "mindspeed": mindspeed,
}
ROOMY = 0.9  # A need above this share of its limit is close.

# Allowances for what is no tensor.
_CONTEXT = 1 * GIB
_COLLECTIVES = 2 * GIB
_FRAGMENTATION = 0.05
_PROCESS = 1 * GIB
_PROCESS_WITH_A_DEVICE = 4 * GIB


@dataclass(frozen=True, kw_only=True)
class Needs:
    footprint: Footprint
    gpu: Need | None
    ram: dict[str, Need]
    pvc: Need  # Beside the fetched model.


def needs_of(shape: Shape, job: Job) -> Needs:
    footprint = FOOTPRINTS[job.engine](shape, job)
    device = footprint.device
    overhead = _CONTEXT + _COLLECTIVES * (job.world_size > 1) + _FRAGMENTATION * device.expected
    return Needs(
        footprint=footprint,
        gpu=None if job.device == "cpu" else _with_overhead(device, overhead),
        ram=_ram(shape, job, footprint),
        pvc=_pvc(shape, job, footprint),
    )


def _ram(shape: Shape, job: Job, footprint: Footprint) -> dict[str, Need]:
    train, process = footprint.host, _PROCESS_WITH_A_DEVICE
    if job.device == "cpu":
        # Processes of other stages hold less than the fullest, so only one of them is certain.
        parts = {name: part * job.processes for name, part in footprint.device.parts.items()}
        train, process = Need(parts, footprint.device.least), _PROCESS
    if job.device == "cpu" or shape.stored_bytes <= LARGE_BYTES:
        evaluate = _with_overhead(
            Need({"weights": 4 * shape.parameters, "at work": shape.working_bytes}), _PROCESS
        )
    else:  # It only passes through on its way to the accelerators.
        evaluate = _with_overhead(Need({"at work": shape.working_bytes}), process)
    return {
        **({"convert": _with_overhead(footprint.convert, process)} if footprint.convert else {}),
        "train": _with_overhead(train, process * job.processes),
        # An engine that converts holds a device to export, too.
        "export": _with_overhead(footprint.export, process if footprint.convert else _PROCESS),
        "evaluate": evaluate,
    }


def _with_overhead(need: Need, overhead: float) -> Need:
    return Need({**need.parts, "overhead": overhead}, need.least)


def _pvc(shape: Shape, job: Job, footprint: Footprint) -> Need:
    """The fuller of two moments: a save, before an old checkpoint goes, and the export, after."""
    how, checkpoint = job.options, footprint.checkpoint
    steps = min(how.max_steps, how.stop_at_step or how.max_steps)
    # By the clock, any step may be saved.
    saves = math.ceil(steps / (steps_in(how.checkpoint_every) or 1)) or math.inf
    at_a_save = min(saves, max(how.keep_checkpoints, KEPT_WHILE_TRAINING) + 1)
    saving = {"checkpoints": at_a_save * checkpoint.expected}
    exporting = {
        "checkpoints": min(saves, how.keep_checkpoints) * checkpoint.expected,
        "export": shape.weight_bytes,
    }
    fuller = fullest(saving, exporting)
    # Without max_steps, the data may be so little that it is saved only once.
    return Need({"conversion": footprint.converted, **fuller}, (at_a_save if steps else 1) * checkpoint.least)
