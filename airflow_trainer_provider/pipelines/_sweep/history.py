"""Reads a sweep's rounds back from Airflow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from airflow_trainer_provider._airflow.compat import AirflowFailException, AirflowSkipException
from airflow_trainer_provider._manifests.options import parse_arguments
from airflow_trainer_provider._sweeps.history import SEARCH_XCOM, TRIAL_XCOM, RoundIds, confirmed
from airflow_trainer_provider._sweeps.search import Search
from airflow_trainer_provider._sweeps.trials import Result, Trial


class History(NamedTuple):
    sweep: str
    search: Search
    rounds: list[list[Result]]


def read_history(ti: Any, rounds: Sequence[RoundIds]) -> History:
    """An XCom outlasts a clear, so it counts only where its task's state agrees."""
    states = _states(ti, [each.plan for each in rounds])
    if states.get(rounds[0].plan) == "skipped":
        raise AirflowSkipException(f"{rounds[0].plan} was skipped, so there is no sweep.")
    results = []
    for ids in rounds:
        state = states.get(ids.plan)
        planned = ti.xcom_pull(ids.plan, map_indexes=-1) if state == "success" else None
        if planned is None and state != "skipped":
            how = "has no plan" if state == "success" else f"is in state {state}"
            raise AirflowFailException(
                f"The sweep is not whole, as {ids.plan} {how}. See its log, and clear it."
            )
        results.append(
            _results(ti, ids.trials, [Trial.from_dict(each) for each in planned]) if planned else []
        )
    stored = ti.xcom_pull(rounds[0].plan, key=SEARCH_XCOM, map_indexes=-1)
    return History(stored["sweep"], parse_arguments(Search, stored["search"]), results)


def noted_results(ti: Any, task_id: str) -> dict[int, Result]:
    """What the last try at each map index noted."""
    pulled = ti.xcom_pull([task_id], key=TRIAL_XCOM)
    return {each["map_index"]: Result.from_dict(each) for each in pulled or () if each}


def _results(ti: Any, task_id: str, planned: Sequence[Trial]) -> list[Result]:
    states, noted = _states(ti, [task_id]), noted_results(ti, task_id)
    return [
        confirmed(
            Result(trial, task_id, index),
            noted.get(index),
            states.get(f"{task_id}_{index}") or states.get(task_id),
        )
        for index, trial in enumerate(planned)
    ]


def _states(ti: Any, task_ids: list[str]) -> dict[str, str | None]:
    runs = ti.get_task_states(dag_id=ti.dag_id, task_ids=task_ids, run_ids=[ti.run_id])
    return dict(runs.get(ti.run_id, {}))
