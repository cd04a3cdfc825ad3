"""A run's sweeps, ranked from their trials' own results by the code that their leaderboard task uses."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from airflow_trainer_provider._airflow.tasks import ENDED
from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._plugin.steps import RESULT_XCOM, outputs_in
from airflow_trainer_provider._plugin.sweep_curves import Piece, curves_of
from airflow_trainer_provider._plugin.views import Key, Run, value_of
from airflow_trainer_provider._sweeps.history import LEADERBOARD_XCOM, SEARCH_XCOM, TRIAL_XCOM, round_ids
from airflow_trainer_provider._sweeps.ranking import careers
from airflow_trainer_provider._sweeps.search import Search
from airflow_trainer_provider._sweeps.standing import Standing
from airflow_trainer_provider._sweeps.trials import Result
from airflow_trainer_provider.exceptions import InvalidInputError

_TRIALS_DRAWN = 12
_MOST_FOLLOWED = 60  # Trials in flight whose jobs are looked at.
_BEGUN = ("running", "deferred", "up_for_reschedule", "up_for_retry")
# Any task may use our keys for something of its own.
_NOT_OURS = (InvalidInputError, LookupError, TypeError, ValueError)


def sweeps(run: Run) -> list[Object]:
    searches = _by_prefix(run, SEARCH_XCOM, "plan_1")
    boards = _by_prefix(run, LEADERBOARD_XCOM, "leaderboard")
    found = []
    for prefix in sorted(searches.keys() | boards.keys()):
        with suppress(*_NOT_OURS):
            if prefix not in searches:
                sweep = _as_written(run, prefix, boards[prefix])
            else:
                sweep = _live(run, prefix, searches[prefix]["search"], boards.get(prefix))
            if sweep:
                found.append(sweep | {"name": prefix.removesuffix(".")})
    return found


def _live(run: Run, prefix: str, settings: Object, written: Object | None) -> Object | None:
    search = Search.model_construct(**settings)  # A worker has checked them, and only it needs Optuna.
    plans, trials = zip(*round_ids(prefix, search.rounds), strict=True)
    # The states come first, as a task notes its result before it ends.
    states = _states(run, *plans, *trials, f"{prefix}leaderboard")
    planned = run.xcoms(RESULT_XCOM, lambda xcom: xcom.task_id.in_(plans))
    standing = Standing(
        prefix,
        search,
        ended={key: state for key, state in states.items() if state in ENDED},
        plans={row.task_id: value_of(row) for row in planned},
        noted=dict(_noted(run, trials)),
        written=written,
    )
    if not standing.rounds:
        return None
    results, best = careers(standing.rounds), standing.board["trials"][:_TRIALS_DRAWN]
    unfinished = [career[-1] for career in results.values() if not career[-1].has_ended]
    return standing.board | {
        "rungs": search.rungs,
        "keep_one_in": search.keep_one_in,
        "total": search.total,
        "is_over": standing.is_over,
        "outdated_task": standing.outdated_task,
        "doing": dict(_doing(run, unfinished, states)),
        "reused": [number for number, career in results.items() if _reused(career[-1])],
        "curves": curves_of(run, {each["trial"]: _pieces(standing, results[each["trial"]]) for each in best}),
    }


def _as_written(run: Run, prefix: str, board: Object) -> Object | None:
    """For a leaderboard whose sweep's first plan cannot be read."""
    task_id = f"{prefix}leaderboard"
    if _states(run, task_id).get((task_id, -1)) not in ENDED:
        return None
    trials = [{"tasks": [], **each} for each in board["trials"]]
    pieces = {
        each["trial"]: [Piece((task["task_id"], task["map_index"])) for task in each["tasks"]]
        for each in trials[:_TRIALS_DRAWN]
    }
    whole = {"trials": trials, "total": len(trials), "is_over": True}
    return board | whole | {"rungs": [], "doing": {}, "curves": curves_of(run, pieces)}


def _pieces(standing: Standing, career: list[Result]) -> list[Piece]:
    """After a clear, a task may still hold the job of the trial that had its map index before."""
    return [
        Piece((each.task_id, each.ran_at), each.attempt, each.score is not None, _reused(each))
        for each in career
        if (noted := standing.noted.get(each.key)) and noted.trial == each.trial
    ]


def _reused(result: Result) -> str | None:
    outputs = outputs_in(result.job)
    return outputs.get("path") if outputs.get("cached") is True else None


def _doing(run: Run, unfinished: list[Result], states: dict[Key, str | None]) -> Iterator[tuple[int, Object]]:
    """By their numbers, how far the trials are that have begun."""
    begun = [each for each in unfinished if states.get(each.key) in _BEGUN]
    jobs = run.jobs([each.key for each in begun[:_MOST_FOLLOWED]])
    views = {(job["task_id"], job["map_index"]): job["view"] for job in jobs if not job["earlier_try"]}
    for each in begun:
        view = views.get(each.key)
        status = {name: dig(view, "status", name) for name in ("phase", "blocked", "reason")}
        progress = {name: dig(view, "training", name) for name in ("unit", "at")}
        yield each.trial.number, {"task_state": states[each.key], **status, **progress}


def _by_prefix(run: Run, key: str, task: str) -> dict[str, Object]:
    rows = run.xcoms(key, lambda xcom: xcom.task_id.endswith(task))
    values = {row.task_id.removesuffix(task): value_of(row) for row in rows}
    return {prefix: value for prefix, value in values.items() if dig(value, "format") == 1}


def _states(run: Run, *task_ids: str) -> dict[Key, str | None]:
    return {(row.task_id, row.map_index): row.state for row in run.tasks(lambda ti: ti.task_id.in_(task_ids))}


def _noted(run: Run, task_ids: tuple[str, ...]) -> Iterator[tuple[Key, Result]]:
    for row in run.xcoms(TRIAL_XCOM, lambda xcom: xcom.task_id.in_(task_ids)):
        with suppress(*_NOT_OURS):
            read = _result if isinstance(row.value, str) else _result.__wrapped__
            yield (row.task_id, row.map_index), read(row)


@lru_cache(maxsize=4096)
def _result(row: Any) -> Result:
    """Remembered, as a custom XCom backend may keep each in a file. The row says when it was written."""
    return Result.from_dict(value_of(row))
