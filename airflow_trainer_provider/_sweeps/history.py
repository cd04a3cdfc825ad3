"""Where a sweep's tasks leave their plans and results, and when those can be believed."""

from dataclasses import replace
from typing import NamedTuple

from airflow_trainer_provider._sweeps.trials import Result

SEARCH_XCOM = "search"
TRIAL_XCOM = "trial"
LEADERBOARD_XCOM = "leaderboard"


class RoundIds(NamedTuple):
    plan: str
    trials: str


def round_ids(prefix: str, count: int) -> list[RoundIds]:
    return [RoundIds(f"{prefix}plan_{n}", f"{prefix}trials_{n}") for n in range(1, count + 1)]


def confirmed(blank: Result, noted: Result | None, state: str | None) -> Result:
    """What a task noted, if that is of the planned trial and agrees with the task's state. Else a failure."""
    if noted and noted.trial == blank.trial:
        if (state == "success" and noted.score is not None) or (state == "failed" and noted.error):
            return noted
    elif noted and state == "success":
        return replace(blank, error="Its task last ran under another plan. Clear it.")
    if state == "upstream_failed":
        return replace(
            blank, error="It did not start, as a task that it needs has failed. See that task's log."
        )
    return replace(blank, error=f"Its task is in state {state} and left no result. See its log, or clear it.")
