"""What a person reads before they approve a model, as Markdown in which users' and models' text stays text."""

import re
from collections.abc import Iterator, Mapping

from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.evaluate.scores import is_lower_better, scores_of


def approval_page(places: Mapping[str, str | None], metrics: Object, rival: str) -> str:
    """`rival` names the model that the tuned one was compared with."""
    models = {key: name for key, name in {"base": rival, "tuned": "Tuned model"}.items() if metrics.get(key)}
    blocks = ["\n".join(_table(metrics, models))]
    if "base" not in models:
        blocks += ["There was no other model to compare it with."]
    if "prompt" in metrics:
        blocks += ["#### Asked", _block(metrics["prompt"])]
        for key, name in models.items():
            blocks += [f"#### {name}'s answer", _block(metrics[key]["answer"])]
    blocks += [f"**{name}:** {_span(place)}" for name, place in places.items() if place]
    return "\n\n".join(blocks)


def _table(metrics: Object, models: Mapping[str, str]) -> Iterator[str]:
    scores = [scores_of(metrics, key) for key in models]
    yield _row("Score", *models.values(), "Better is")
    yield _row(*["---"] * (len(models) + 2))
    for name in scores[-1]:
        values = [each.get(name) for each in scores]
        if any(value is not None for value in values):
            cells = ("none" if value is None else f"{value:.4f}" for value in values)
            yield _row(_escaped(name), *cells, "lower" if is_lower_better(metrics, name) else "higher")


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _escaped(text: str) -> str:
    return re.sub(r"[][\\`*_~<>&|!]", r"\\\g<0>", " ".join(text.split()))


def _span(text: str) -> str:
    """As code, since Airflow makes a link of any address in plain text, escaped or not."""
    ticks = "`" + _most_ticks(text)
    return f"{ticks} {' '.join(text.splitlines())} {ticks}"


def _block(text: str) -> str:
    """Airflow runs a block's lines together unless it names a language."""
    fence = "```" + _most_ticks(text)
    return f"{fence}text\n{text}\n{fence}" if text.strip() else "*Nothing.*"


def _most_ticks(text: str) -> str:
    return max(re.findall("`+", text), key=len, default="")
