"""Reads tqdm's bars. A bar counts as training only if its name or a loss in it says so."""

import re
from typing import NamedTuple

from airflow_trainer_provider._lifecycle.reading import LOSSES, Metrics, Reading, metrics_of

ANY_BAR = "a progress bar"

_COUNT = re.compile(r"\| (\d{1,12})/(\d{1,12}|\?) \[[\d:]{1,12}<[\d:?]{1,12}")
_OTHER_UNIT = re.compile(r", +[\d.?]{1,12} ?(?!(?:it|step|batch)e?s?/s|s/(?:it|step|batch))[A-Za-z]{1,20}/")
_LAUNCHER = re.compile(r"(?:\[[^\]]{1,40}\]:? ?|\([^)]{1,80}\) |\d{1,6}: ){0,4}")  # torchrun, Ray, Slurm
_EPOCH = re.compile(r"Epoch (\d{1,9})(?:/(\d{1,9}))?")
_TORCHTUNE = re.compile(r"\d{1,9}\|(\d{1,12})\|Loss: (\S{1,40})")
_EVALUATION = re.compile(r"val(?:id\w*)?\b|eval(?:uat\w*)?\b|sanity|test(?:ing)?\b|predict", re.IGNORECASE)
_WHOLE_RUN = ("Train", "Training Progress")  # ms-swift, verl


class Bar(NamedTuple):
    name: str
    at: int
    total: int  # 0 if it has none.
    postfix: str


def read_bar(text: str) -> Bar | None:
    """None also for a bar that counts bytes, files or rows, and for one that was cut short."""
    if not (found := _COUNT.search(text)):
        return None
    postfix, closed, _ = text[found.end() :].partition("]")
    if not closed or _OTHER_UNIT.match(postfix):
        return None
    name = text[: found.start()].rpartition("|")[0]
    if name.endswith("%"):
        name = name[:-1].rstrip("0123456789")
    name = name[launcher.end() if (launcher := _LAUNCHER.match(name)) else 0 :].strip(": ")
    return Bar(name, int(found[1]), 0 if found[2] == "?" else int(found[2]), postfix)


class NamedBars:
    """Most start again with each epoch, so steps are summed over them."""

    def __init__(self) -> None:
        self._epochs = 0  # Of the whole run, if the log has said.
        self._epoch: int | None = None
        self._last: Bar | None = None
        self._before = 0  # Steps of earlier epochs.
        self._step = 0
        self._losses: Metrics = {}

    def read(self, bar: Bar) -> Reading | None:
        if found := _TORCHTUNE.fullmatch(bar.name):
            return self._torchtune(int(found[1]), found[2], bar.total)
        if bar.name == "Writing model shards":
            return Reading("", activity="saving")
        if _EVALUATION.match(bar.name):
            return Reading("", activity="evaluating")
        epoch = _EPOCH.fullmatch(bar.name)
        if bar.at and (epoch or bar.name in (*_WHOLE_RUN, "Training") or "loss=" in bar.postfix):
            return self._training(bar, epoch)
        return None

    def lasts(self, epochs: int) -> Reading | None:
        """torchtune says how many epochs there are before the first, and Lightning after the last."""
        self._epochs = epochs
        return Reading("Lightning", total=epochs * self._last.total or None) if self._last else None

    def _torchtune(self, step: int, loss: str, per_epoch: int) -> Reading | None:
        if step == self._step:
            return None
        self._step = step
        return Reading(
            "torchtune", "step", step, self._epochs * per_epoch or None, metrics_of([("loss", loss)])
        )

    def _training(self, bar: Bar, epoch: re.Match[str] | None) -> Reading | None:
        last, self._last = self._last, bar
        was, self._epoch = self._epoch, int(epoch[1]) if epoch else None
        if last and (bar.at < last.at if self._epoch is None else self._epoch - 1 == was):
            self._before += last.total or last.at
        elif epoch and self._epoch != was:  # It has resumed, or we have only now begun to listen.
            self._before = max(int(epoch[1]) - bool(epoch[2]), 0) * bar.total
        moved, self._step = self._before + bar.at != self._step, self._before + bar.at
        metrics = self._new_metrics(bar, moved)
        if not moved and not metrics.keys() & LOSSES:
            return None
        if epoch:
            total = int(epoch[2] or self._epochs) * bar.total
        else:
            total = bar.total if bar.name in _WHOLE_RUN and not self._before else 0
        return Reading("Lightning" if epoch and not epoch[2] else ANY_BAR, "step", self._step, total, metrics)

    def _new_metrics(self, bar: Bar, moved: bool) -> Metrics:
        """A bar shows its last loss until there is another, and is first moved and then given the step's loss."""
        postfix = bar.postfix.replace("nan.0", "nan").replace("inf.0", "inf")  # Lightning pads even these.
        metrics = metrics_of(each.partition("=")[::2] for each in postfix.split(", ") if "=" in each)
        metrics.pop("v_num", None)
        shown, self._losses = self._losses, {name: metrics[name] for name in LOSSES if name in metrics}
        for name, value in self._losses.items():
            is_nan_again = moved and name == "loss" and value is None
            if (name, value) in shown.items() and not is_nan_again:
                del metrics[name]
        return metrics
