"""Joins the loss curves of a trial's rounds into one line."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._plugin.earlier_tries import earlier_tries
from airflow_trainer_provider._plugin.reuse import origins
from airflow_trainer_provider._plugin.views import Key, Run


class Piece(NamedTuple):
    """Where one round of a trial ran."""

    key: Key
    attempt: str = ""  # If it is not known, the task's present try.
    was_scored: bool = False
    reused: str | None = None  # The checkpoint that it found, and so did not train.


def curves_of(run: Run, trials: Mapping[int, Sequence[Piece]]) -> Object:
    """`trials` are by number, best first."""
    every = [piece for pieces in trials.values() for piece in pieces]
    views = _views(run, every)
    views |= _views_of_origins(run, [each for each in every if each.reused and not _loss(views[each])])
    unit = next((dig(view, "training", "unit") for view in views.values() if _loss(view)), None)
    losses = {piece: _loss(view) for piece, view in views.items() if dig(view, "training", "unit") == unit}
    lines = []
    for place, (number, pieces) in enumerate(trials.items()):
        points: list[Any] = []
        for curve in filter(None, map(losses.get, pieces)):
            points = [point for point in points if point[0] < curve[0][0]] + curve
        if points:
            is_whole = all(losses.get(piece) for piece in pieces if piece.was_scored)
            lines.append({"trial": number, "place": place, "points": points, "is_whole": is_whole})
    return {"unit": unit, "lines": lines}


def _views(run: Run, pieces: Sequence[Piece]) -> dict[Piece, Any]:
    jobs = run.jobs([piece.key for piece in pieces])
    present = {(job["task_id"], job["map_index"]): job["view"] for job in jobs if not job["earlier_try"]}
    by_attempt = {dig(job, "view", "attempt"): job["view"] for job in jobs}
    # A trial that repeats its result after a clear has no job: its curve is with its earlier tries.
    for key in {piece.key for piece in pieces if piece.attempt and piece.attempt not in by_attempt}:
        by_attempt |= {each["attempt"]: each["view"] for each in earlier_tries(run, key)}
    return {each: by_attempt.get(each.attempt) if each.attempt else present.get(each.key) for each in pieces}


def _views_of_origins(run: Run, pieces: Sequence[Piece]) -> dict[Piece, Any]:
    made = {task_id: origins(run, task_id) for task_id in {piece.key[0] for piece in pieces}}
    by_run: dict[str, dict[Piece, Piece]] = defaultdict(dict)
    for piece in pieces:
        if origin := made[piece.key[0]].get(str(piece.reused)):
            by_run[origin[0]][piece] = Piece(origin[1])
    found: dict[Piece, Any] = {}
    for run_id, trained_by in by_run.items():
        views = _views(Run(run.session, run.dag_id, run_id), list(trained_by.values()))
        found |= {piece: views[origin] for piece, origin in trained_by.items()}
    return found


def _loss(view: Any) -> list[Any]:
    return list(dig(view, "training", "curves", "loss", default=()))
