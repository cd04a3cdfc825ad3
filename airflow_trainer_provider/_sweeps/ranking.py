"""The leaderboard: every trial once, best first."""

from collections.abc import Sequence

from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._sweeps.rounds import Rounds
from airflow_trainer_provider._sweeps.search import Search
from airflow_trainer_provider._sweeps.space import label
from airflow_trainer_provider._sweeps.trials import Result

# While a sweep runs, a trial may be "unfinished", or "waiting" at a rung to learn whether it goes on.
_PLACES = {"succeeded": 0, "waiting": 1, "unfinished": 1, "pruned": 2, "failed": 3}


def leaderboard(search: Search, rounds: Rounds) -> Object:
    """`rounds` are those that have been planned so far."""

    def status(career: Sequence[Result]) -> str:
        last = career[-1]
        if last.score is None:
            return "failed" if last.error else "unfinished"
        if not last.trial.stop_at_step:
            return "succeeded"
        return "pruned" if len(career) < len(rounds) else "waiting"

    def place(career: Sequence[Result]) -> tuple[float, ...]:
        # Scores compare only within a rung: a pruned trial may have a better one than a finished trial.
        rungs = sum(result.has_ended for result in career)
        return _PLACES[status(career)], -rungs, search.cost(_score(career)), career[0].trial.number

    trials = [_entry(career, status(career)) for career in sorted(careers(rounds).values(), key=place)]
    return {
        "format": 1,
        "metric": search.metric,
        "mode": search.mode,
        "search": search.search,
        "trials": trials,
    }


def careers(rounds: Rounds) -> dict[int, list[Result]]:
    """Each trial's results. One that is trained again at a rung has none beyond it until that has ended."""
    found: dict[int, list[Result]] = {}
    for result in (result for each in rounds for result in each):
        career = found.setdefault(result.trial.number, [])
        if not career or career[-1].has_ended:
            career.append(result)
    return found


def as_lines(board: Object) -> list[str]:
    width = max(len(board["metric"]), 12)
    lines = [f"{'trial':>5}  {'status':<9}  {board['metric']:>{width}}  {'steps':>7}  values"]
    for entry in board["trials"]:
        score = "" if entry["score"] is None else f"{entry['score']:.6g}"
        steps = "" if entry["steps"] is None else entry["steps"]
        line = f"{entry['trial']:>5}  {entry['status']:<9}  {score:>{width}}  {steps:>7}  {label(entry['values'])}"
        lines.append(f"{line}  {entry['error']}" if entry["error"] else line)
    return lines


def _score(career: Sequence[Result]) -> float | None:
    return next((result.score for result in reversed(career) if result.has_ended), None)


def _entry(career: Sequence[Result], status: str) -> Object:
    last = career[-1]
    return {
        "trial": last.trial.number,
        "values": last.trial.values,
        "status": status,
        "score": _score(career),
        "steps": next((result.step for result in reversed(career) if result.step is not None), None),
        "error": last.error,
        "tasks": [
            {
                "task_id": result.task_id,
                "map_index": result.map_index,
                "score": result.score,
                "step": result.step,
            }
            for result in career
        ],
    }
