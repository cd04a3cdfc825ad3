"""The log lines that can be understood alone. Each parser is called only for a line that holds its marker."""

import json
import re
from collections.abc import Callable
from typing import get_args

from airflow_trainer_provider._lifecycle.reading import Activity, Reading, count, is_nan, metrics_of, number

_decode = json.JSONDecoder().raw_decode

_MEGATRON = re.compile(r"iteration +(\d{1,12})/ *(\d{1,12}) \|(.*)")
_MEGATRON_VALIDATION = re.compile(
    r"validation loss at iteration (\d{1,12})(?: on validation set)? \| lm loss value: (\S+)"
)
_NEMO = re.compile(r"Training epoch (\d{1,9}), iteration (\d{1,12})/(\d{1,12}|inf) \|(.*)")
_TORCHTITAN = re.compile(r"(validate )?\bstep: +(\d{1,12})  (loss: .*)")
_TORCHTITAN_TOTAL = re.compile(r", total steps (\d{1,12})")
_TORCHTITAN_PAIR = re.compile(r"\b(\w{1,20}): +([\d.,-]{1,30}|nan|inf)")
_TORCHTUNE = re.compile(r"\bStep (\d{1,12}) \| (\w{1,40}:\S.*)")
_DEEPSPEED = re.compile(r"step=(\d{1,12}), skipped=(\d{1,12}), lr=\[([^,\]]{0,40})")
_DEEPSPEED_PIPELINE = re.compile(r"steps: (\d{1,12}) loss: (\S{1,40}) ")
_VERL = re.compile(r"\bstep:(\d{1,12}) - (.*)")
_VERL_TOTAL = re.compile(r"Total training steps: (\d{1,12})")
_VERL_FIRST = ("critic/score/mean", "actor/grad_norm", "response_length/mean")  # Of about a hundred.
_SAVING = re.compile(r"(?<!Skip )[Ss]aving (?:(?:the|a|full|model|only) ){0,3}checkpoint(?! took)")


def _ours(text: str) -> Reading | None:
    try:
        data, _ = _decode(text, text.index("{"))
    except (RecursionError, ValueError):
        return None
    step, total = count(data.pop("step", None)), count(data.pop("total", None))
    activity = data.get("activity") if data.get("activity") in get_args(Activity) else None
    if data.pop("airflow_trainer", None) != 1 or (step is None and not activity):
        return None
    metrics, skipped = metrics_of(data.items()), data.get("skipped") is True
    return Reading(
        "airflow_trainer", "step", step, total or None, metrics, activity=activity, skipped=skipped
    )


def _fields(text: str) -> dict[str, str]:
    return {name.strip(): value for name, _, value in (each.partition(":") for each in text.split("|"))}


def _megatron(text: str) -> Reading | None:
    """It leaves out a loss that is NaN. For a skipped step, some versions leave it out and some print 0."""
    if found := _MEGATRON.search(text):
        fields = _fields(found[3])
        reading = Reading("Megatron", "step", int(found[1]), int(found[2]), metrics_of(fields.items()))
        skipped, nan = (number(fields.get(f"number of {kind} iterations")) for kind in ("skipped", "nan"))
        if skipped and reading.metrics.get("loss") == 0:
            del reading.metrics["loss"]
        if "loss" in reading.metrics:
            reading.passing_nan = bool(nan)
        elif nan or (not skipped and is_nan(fields.get("grad norm"))):
            reading.metrics["loss"] = None
        else:
            reading.skipped = bool(skipped)
        return reading
    if found := _MEGATRON_VALIDATION.search(text):
        return Reading("Megatron", "step", int(found[1]), None, metrics_of([("validation_loss", found[2])]))
    return None


def _nemo(text: str) -> Reading | None:
    """It counts from 0, to `max_steps` or else to the end of the epoch, and does not say which."""
    if not (found := _NEMO.search(text)):
        return None
    fields = _fields(found[4])
    done = count(fields.pop("global_step", found[2]))
    step, total = None if done is None else done + 1, (count(found[3]) or 0) + 1
    may_be_all = step is not None and (step < total or (step == total and found[1] != "0"))
    return Reading("NeMo", "step", step, total if may_be_all else 0, metrics_of(fields.items()))


def _torchtitan(text: str) -> Reading | None:
    if not (found := _TORCHTITAN.search(text)):
        return None
    metrics = metrics_of((name, value.replace(",", "")) for name, value in _TORCHTITAN_PAIR.findall(found[3]))
    if metrics.get("loss") == -1:  # On a pipeline stage that computes none.
        del metrics["loss"]
    if found[1]:
        metrics = {"validation_loss": metrics["loss"]} if "loss" in metrics else {}
    return Reading("torchtitan", "step", int(found[2]), None, metrics)


def _torchtune(text: str) -> Reading | None:
    if not (found := _TORCHTUNE.search(text)):
        return None
    metrics = metrics_of(each.partition(":")[::2] for each in found[2].split())
    return Reading("torchtune", "step", int(found[1]), None, metrics)


def _deepspeed(text: str) -> Reading | None:
    if found := _DEEPSPEED_PIPELINE.search(text):
        return Reading("DeepSpeed", "step", int(found[1]), None, metrics_of([("loss", found[2])]))
    if found := _DEEPSPEED.search(text):
        metrics = metrics_of([("learning_rate", found[3]), ("skipped_steps", found[2])])
        return Reading("DeepSpeed", "step", int(found[1]), None, metrics)
    return None


def _verl(text: str) -> Reading | None:
    if not (found := _VERL.search(text)):
        return None
    plain = found[2].replace("np.float64(", "").replace("np.float32(", "")
    fields = {
        name: value.rstrip(")") for name, _, value in (each.partition(":") for each in plain.split(" - "))
    }
    first = [(name, fields[name]) for name in _VERL_FIRST if name in fields]
    return Reading("verl", "step", int(found[1]), None, metrics_of([*first, *fields.items()]))


def _total(source: str, pattern: re.Pattern[str]) -> Callable[[str], Reading | None]:
    return lambda text: Reading(source, total=int(found[1])) if (found := pattern.search(text)) else None


def _saving(text: str) -> Reading | None:
    return Reading("", activity="saving") if _SAVING.search(text) else None


def _says(activity: Activity) -> Callable[[str], Reading]:
    return lambda _: Reading("", activity=activity)


FORMATS: tuple[tuple[str, Callable[[str], Reading | None]], ...] = (
    ('"airflow_trainer"', _ours),
    ("Training epoch ", _nemo),
    ("Validation: iteration ", _says("evaluating")),  # NeMo
    ("iteration ", _megatron),
    ("  loss: ", _torchtitan),
    (", total steps ", _total("torchtitan", _TORCHTITAN_TOTAL)),
    ("Step ", _torchtune),
    (", skipped=", _deepspeed),
    ("iter time (s)", _deepspeed),
    ("step:", _verl),
    ("Total training steps: ", _total("verl", _VERL_TOTAL)),
    ("aving ", _saving),
    ("Staging the checkpoint", _says("saving")),  # torchtitan
    ("Starting checkpoint save", _says("saving")),  # torchtune
    (" is about to be saved", _says("saving")),  # DeepSpeed
    ("local_global_step_folder: ", _says("saving")),  # verl
    ("test_gen_batch meta info", _says("evaluating")),  # verl
    ("* Running Evaluation *", _says("evaluating")),  # transformers
    ("Evaluating on ", _says("evaluating")),  # Megatron
    ("Evaluating iter ", _says("evaluating")),
)
