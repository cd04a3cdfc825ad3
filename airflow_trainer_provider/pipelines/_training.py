"""What a pipeline must know of a user's `training` before its templates are rendered."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from airflow_trainer_provider.pipelines._checking import is_known_ahead

_CHAT_TEMPLATE = re.compile(r"\{%.*\bmessages\b", re.DOTALL)
# One string in Jinja's braces. A subclass of str would say so too, but Airflow's DAG processor cannot send one.
_QUOTED = re.compile(r"""\{\{ (['"])(?:\\.|(?!\1)[^\\])*\1 \}\}""")


def known(training: Any) -> Mapping[str, Any]:
    """The options, unless all of them are one template or another task's output."""
    return training if isinstance(training, Mapping) else {}


def stage_of(training: Any) -> Any:
    """Perhaps as a template. None where only the training's own task can tell."""
    if not isinstance(training or {}, Mapping):
        return None
    stage = known(training).get("stage") or "sft"
    return stage if is_known_ahead(stage) else None


def with_interval_as_text(options: Any) -> Any:
    """JSON has no timedelta. `options` are a training's, or a sweep's space with its lists of values."""

    def spelt(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [spelt(each) for each in value]
        return f"{value.total_seconds():.15g}s" if isinstance(value, timedelta) else value

    if "checkpoint_every" not in known(options):
        return options
    return {**options, "checkpoint_every": spelt(options["checkpoint_every"])}


def with_chat_template_quoted(training: Any) -> Any:
    """A chat template is Jinja too, and is for the tokenizer to render."""
    text = known(training).get("chat_template")
    if type(text) is str and _CHAT_TEMPLATE.search(text) and not _QUOTED.fullmatch(text):
        return {**training, "chat_template": f"{{{{ {text!r} }}}}"}
    return training
