"""Where a sweep stands while it runs, and after a part of it was cleared."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_trainer_provider._sweeps.ranking import leaderboard
from airflow_trainer_provider._sweeps.standing import Standing
from airflow_trainer_provider._sweeps.trials import Result
from tests.pipelines.sweep.test_search import END, run, searching

BOARD = ("leaderboard", -1)


def finished(search, score=lambda values, step: values["x"] / step):
    """What Airflow holds once the sweep has ended."""
    rounds = run(search, score)
    plans = {f"plan_{n}": [each.trial.to_dict() for each in results] for n, results in enumerate(rounds, 1)}
    noted = {result.key: result for results in rounds for result in results}
    ended = {(plan, -1): "success" if trials else "skipped" for plan, trials in plans.items()}
    ended |= {key: "failed" if result.error else "success" for key, result in noted.items()}
    return Standing("", search, ended | {BOARD: "success"}, plans, noted, leaderboard(search, rounds))


def cleared(standing, *tasks):
    """Their XCom stays. A task is an id, or an id and a map index."""
    ended = {key: state for key, state in standing.ended.items() if key not in tasks and key[0] not in tasks}
    return replace(standing, ended=ended)


def rerun(standing, key, **changes):
    result = replace(standing.noted[key], attempt="again", **changes)
    return replace(standing, noted=standing.noted | {key: result}, ended=standing.ended | {key: "success"})


def table(standing):
    return [(each["trial"], each["status"], each["score"]) for each in standing.board["trials"]]


@pytest.fixture
def halved():
    return finished(searching({"x": [10, 20, 30, 40]}, rungs=[10], keep_one_in=2))


@given(scores=st.lists(st.none() | st.integers(-3, 3), min_size=1, max_size=20), keep=st.integers(2, 4))
def test_in_the_end_it_is_the_board_that_the_task_wrote(scores, keep):
    search = searching({"x": list(range(len(scores)))}, rungs=[1, 2], keep_one_in=keep)
    standing = finished(search, lambda values, step: scores[(values["x"] + step) % len(scores)])
    assert (standing.board, standing.outdated_task) == (standing.written, None)


def test_nobody_is_pruned_before_the_next_round_is_planned(halved):
    standing = cleared(halved, ("trials_1", 0), "plan_2", "trials_2", BOARD)
    assert table(standing) == [
        (1, "waiting", 2),
        (2, "waiting", 3),
        (3, "waiting", 4),
        (0, "unfinished", None),
    ]
    assert (standing.is_over, standing.outdated_task) == (False, None)


def test_a_survivor_keeps_its_rungs_score_until_it_has_another(halved):
    standing = cleared(halved, ("trials_2", 0), BOARD)
    assert table(standing) == [
        (1, "succeeded", 20 / END),
        (0, "unfinished", 1),
        (2, "pruned", 3),
        (3, "pruned", 4),
    ]


def test_a_run_that_was_stopped_prunes_nobody(halved):
    skipped = {key: "skipped" for key in halved.ended if key[0] not in ("plan_1", "trials_1")}
    standing = replace(halved, ended=halved.ended | skipped, written=None)
    assert {status for _, status, _ in table(standing)} == {"waiting"}
    assert (standing.is_over, standing.outdated_task) == (True, None)


def test_a_sweep_whose_first_plan_was_cleared_has_no_rounds(halved):
    assert cleared(halved, "plan_1").rounds == []


def test_a_trial_that_is_cleared_alone_names_the_first_task_that_is_out_of_date(halved):
    survivor = cleared(halved, ("trials_1", 0))
    assert table(survivor)[:2] == [(1, "succeeded", 20 / END), (0, "unfinished", None)]
    assert survivor.outdated_task == "plan_2"
    assert (
        rerun(halved, ("trials_1", 0)).outdated_task == "plan_2"
    )  # Its last round went on from the old try.
    assert rerun(halved, ("trials_1", 3), score=0.5).outdated_task == "plan_2"
    assert rerun(halved, ("trials_1", 3), score=9).outdated_task == "leaderboard"
    assert rerun(halved, ("trials_2", 1), score=0).outdated_task == "leaderboard"
    assert rerun(halved, ("trials_1", 3)).outdated_task is None


def test_a_mended_trial_needs_the_plan_that_had_found_no_survivor():
    hopeless = finished(searching({"x": [1]}, rungs=[10]), lambda *_: None)
    assert rerun(hopeless, ("trials_1", 0), error=None, score=1, step=10).outdated_task == "plan_2"


def test_a_repeated_result_remembers_where_it_ran_and_is_otherwise_stored_as_before(halved):
    result = halved.noted["trials_2", 1]
    assert "moved_from" not in result.repeated(1, 2).to_dict()
    moved = Result.from_dict(result.repeated(0, 2).to_dict())
    assert (moved.map_index, moved.ran_at, moved.repeated(5, 3).ran_at) == (0, 1, 1)
