"""Finds how far training has got in a container's log, or in a TrainJob's status."""

import re

from airflow_trainer_provider._lifecycle.bars import ANY_BAR, NamedBars, read_bar
from airflow_trainer_provider._lifecycle.hugging_face import TrainerLog
from airflow_trainer_provider._lifecycle.log_formats import FORMATS
from airflow_trainer_provider._lifecycle.reading import Activity, Reading, count, metrics_of
from airflow_trainer_provider._objects import Object, dig

__all__ = ["SOURCES", "Activity", "Reader", "Reading", "read_status"]

# When a job reports in several ways, the last of these that it uses is believed.
SOURCES = (
    *(ANY_BAR, "trainerStatus", "DeepSpeed", "Lightning", "torchtune", "torchtitan", "Hugging Face"),
    *("Megatron", "NeMo", "ms-swift", "verl", "airflow_trainer"),
)

_MAX_TEXT = 8 * 1024
_COLOURS = re.compile(r"\x1b\[[0-9;]{0,40}[A-Za-z]")
_EPOCHS = re.compile(r"(?:^epochs: |`max_epochs=)(\d{1,9})\b")  # torchtune's config, Lightning's last words


class Reader:
    """Reads one container's lines and drawings, in order. `midway` says that training began before the first."""

    def __init__(self, *, midway: bool = False) -> None:
        self._trainer, self._bars = TrainerLog(midway=midway), NamedBars()
        self._places: dict[tuple[str, str], float] = {}
        self._place: tuple[float, str] | None = None  # Of the last advance.
        self._validation_loss: float | None = 0
        self._since_bar = ""  # "bar" after a nameless bar, and "blank" once that has been wiped.

    def read(self, text: str) -> Reading | None:
        """Most lines say nothing of progress, so each pattern is tried only after a plain search."""
        if not text:
            return None
        text = text[:_MAX_TEXT]
        if "\x1b" in text:
            text = _COLOURS.sub("", text)
        if not (reading := self._parse(text)):
            return None
        if reading.at is not None:
            # Two sources may tell of one step, with a save announced in between.
            key, place = (reading.source, reading.unit), (reading.at, reading.unit)
            if reading.at != self._places.get(key, 0) and place != self._place:
                reading.advanced, self._place = True, place
            self._places[key] = reading.at
        if reading.source == "NeMo":  # It repeats its last validation loss on every line.
            last, self._validation_loss = self._validation_loss, reading.metrics.get("validation_loss", 0)
            if last == self._validation_loss:
                reading.metrics.pop("validation_loss", None)
        return reading

    def _parse(self, text: str) -> Reading | None:
        before, self._since_bar = self._since_bar, ""
        if text.isspace():
            self._since_bar = before and "blank"
            return None
        said = self._line(text, bar_was_blanked=before == "blank")
        # A line may follow on from an unfinished bar. If it gives a place of its own, the bar is not needed.
        if (said and said.source) or "| " not in text or not (bar := read_bar(text)):
            return said
        if bar.name or "loss=" in bar.postfix:
            shown = self._bars.read(bar)
        else:
            shown, self._since_bar = self._trainer.bar(bar), "bar"
        if said and shown:
            shown.activity = said.activity
        return shown or said

    def _line(self, text: str, *, bar_was_blanked: bool) -> Reading | None:
        if "{'" in text and (reading := self._trainer.log(text, bar_was_blanked=bar_was_blanked)):
            return reading
        for marker, parse in FORMATS:
            if marker in text and (reading := parse(text)):
                return reading
        if "epochs" in text and (found := _EPOCHS.search(text)):
            return self._bars.lasts(int(found[1]))
        return self._trainer.header(text) if " = " in text else None


def read_status(job: Object) -> Reading | None:
    if not (status := dig(job, "status", "trainerStatus")):
        return None
    metrics = metrics_of((each.get("name", ""), each.get("value")) for each in status.get("metrics") or ())
    done, remaining = (count(status.get(key)) for key in ("progressPercentage", "estimatedRemainingSeconds"))
    return Reading("trainerStatus", "percent", done, 100, metrics, remaining)
