"""Reads transformers' Trainer, and so TRL and ms-swift.

It prints its losses with an epoch to standard output, and its steps in a nameless bar to standard error. Where the
two are one stream, it blanks the bar just before a loss, which gives the loss its step. Where they are not, the
bar comes late, and the losses stay in epochs.
"""

import math
import re

from airflow_trainer_provider._lifecycle.bars import ANY_BAR, Bar
from airflow_trainer_provider._lifecycle.reading import Metrics, Reading, count, is_nan, metrics_of

SOURCE = "Hugging Face"

_LOG = re.compile(r"\{'(?:loss|train_runtime|eval_\w{1,60})': [^{}]*")
_PAIR = re.compile(r"'([^']{1,60})': '?([^,']{1,40})")
_HEADER = re.compile(
    r" (Num examples|Num Epochs|Total train batch size|Total optimization steps)[^=]{0,60}= ([\d,]{1,16})$"
)


class TrainerLog:
    def __init__(self, *, midway: bool) -> None:
        self._header: dict[str, float] = {}
        self._trains = midway  # So that a nameless bar is the Trainer's, and not some other loop's.
        self._paired = self._missed = False  # Losses have their steps. The last came without its bar.
        self._latest: Bar | None = None
        self._step = self._total = 0  # Of the training bar.
        self._other_total = 0  # Of the last bar that began beside it.
        self._logged = 0  # The step of the last loss.

    def header(self, text: str) -> Reading | None:
        """It is printed only with `log_level="info"`."""
        if not (found := _HEADER.search(text.rstrip())):
            return None
        header = self._header
        header[found[1]] = count(found[2].replace(",", "")) or 0
        if found[1] == "Num Epochs":
            return Reading(SOURCE, "epoch", total=header["Num Epochs"])
        if found[1] != "Total optimization steps":
            return None
        self._trains, self._step, self._total, self._logged = True, 0, int(header[found[1]]), 0
        rows, batch = header.get("Num examples"), header.get("Total train batch size")
        if not (rows and batch):
            return None
        # With `max_steps`, Num Epochs has been rounded up.
        return Reading(SOURCE, "epoch", total=self._total / math.ceil(rows / batch))

    def bar(self, bar: Bar) -> Reading | None:
        latest, self._latest = self._latest, bar
        if not self._trains or (latest and latest[:3] == bar[:3]):
            return None
        if not self._total or (bar.at and bar.total not in (self._total, self._other_total)):
            self._step, self._total = 0, bar.total
        elif not bar.at and (self._step or bar.total != self._total):
            self._other_total = bar.total
        if bar.total != self._total or bar.at < self._step:
            # The bar of an evaluation that has ended is drawn once more.
            return Reading("", activity="evaluating") if bar.at < bar.total else None
        if bar.at == self._step:
            return None
        self._step = bar.at
        return Reading(SOURCE if self._paired else ANY_BAR, "step", bar.at, bar.total)

    def log(self, text: str, *, bar_was_blanked: bool) -> Reading | None:
        if not (found := _LOG.search(text)):
            return None
        fields = dict(_PAIR.findall(found[0]))
        epoch = count(fields.pop("epoch", None))
        counted = fields.pop("global_step/max_steps", None) or fields.pop("iteration", "")
        metrics = _metrics(fields)
        step, _, total = counted.partition("/")
        if total:
            return Reading("ms-swift", "step", count(step), count(total), metrics)
        if "loss" in metrics:
            self._trains = True
            self._count_loss(self._latest if bar_was_blanked else None)
        if self._paired:
            return Reading(SOURCE, "step", self._step, self._total, metrics)
        return (
            None
            if epoch is None
            else Reading(SOURCE, "epoch", epoch, None, metrics, advanced="loss" in metrics)
        )

    def _count_loss(self, bar: Bar | None) -> None:
        missed, self._missed = self._missed, not bar
        # A bar that was held back can end at a blank by chance, but hardly twice running.
        if bar and bar.total and (self._paired or not missed):
            if bar.total != self._total or bar.at < self._logged:  # Another training has begun.
                self._logged = 0
            self._paired, self._step, self._total = True, bar.at, bar.total
        if self._paired:  # A bar is drawn at most ten times a second, so it can be behind.
            self._step = self._logged = max(self._step, self._logged + 1)


def _metrics(fields: dict[str, str]) -> Metrics:
    if "train_runtime" in fields:  # The summary. Its loss is the mean of the whole run.
        return {}
    metrics = metrics_of(fields.items())
    # By default the Trainer counts a NaN loss as 0. An fp16 overflow has a real loss, which only in RL can be 0.
    if metrics.get("loss") == 0 and is_nan(fields.get("grad_norm")) and "reward" not in fields:
        metrics["loss"] = None
    return metrics
