"""Spaces, and the trials that each kind of search plans in them."""

import json
import math
import statistics
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_trainer_provider._manifests.options import parse_arguments
from airflow_trainer_provider._sweeps import search as search_module
from airflow_trainer_provider._sweeps.ranking import leaderboard
from airflow_trainer_provider._sweeps.rounds import plan_round
from airflow_trainer_provider._sweeps.search import Search
from airflow_trainer_provider._sweeps.space import identity
from airflow_trainer_provider._sweeps.trials import Result
from airflow_trainer_provider.exceptions import InvalidInputError

UNIT = {"min": 0, "max": 1}
END = 100


def searching(space, **settings):
    return parse_arguments(Search, {"space": space, "rounds": 4, **settings})


def run(search, score=lambda values, step: 0.0):
    """Every round of a sweep whose trials score so, where None is a failure."""
    rounds = []
    for index in range(search.rounds):
        results = []
        for slot, trial in enumerate(plan_round(search, "sweep", rounds)):
            step = trial.stop_at_step or END
            value = score(trial.values, step)
            ending = {"error": "It broke."} if value is None else {"score": value, "step": step}
            results.append(Result(trial, f"trials_{index + 1}", slot, attempt=f"{index}/{slot}", **ending))
        rounds.append(results)
    return rounds


def tried(rounds):
    return [result.trial.values for results in rounds for result in results]


def standings(search, rounds):
    entries = leaderboard(search, rounds)["trials"]
    return [(each["values"]["x"], each["status"], each["score"], each["steps"]) for each in entries]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"space": {}}, "space: is {}. Name what to vary"),
        ({"space": None}, "space: is null. Name what to vary"),
        ({"space": [1, 2]}, "space: is [1, 2]"),
        ({"space": '{"x": [1, 2}'}, "is not JSON"),
        ({"space": "[" * 100_000}, "is not JSON"),
        ({"space": '{"x": [1], "x": [2]}'}, 'sets "x" twice'),
        ({"space": {"x": []}}, "space.x: is []. Give a list"),
        ({"space": {"x": 0.1}}, "space.x: is 0.1. Give a list"),
        ({"space": {"x": [1, 1.0]}}, "space.x: lists 1.0 twice"),
        ({"space": {"x": [math.nan]}}, "space.x: holds NaN"),
        ({"space": {"x": [[1]]}}, "space.x: holds [1]"),
        ({"space": {"x": [None]}}, "space.x: holds null"),
        ({"space": {"x": ["a" * 201]}}, "text of at most 200 characters"),
        ({"space": {"a\nb": [1]}}, "is no name"),
        ({"space": {1: [1]}}, "1 is no name"),
        ({"space": {f"x{n}": [1] for n in range(21)}}, "has 21 parameters"),
        ({"space": {"x": {"min": 1, "maxx": 2}}}, "Did you mean max?"),
        ({"space": {"x": {"min": 1}}}, "max is null"),
        ({"space": {"x": {"min": "1,5", "max": 1}}}, 'min is "1,5"'),
        ({"space": {"x": {"min": 1, "max": 1}}}, "Make min less than max"),
        ({"space": {"x": UNIT | {"log": True}}}, "Make min more than 0"),
        ({"space": {"x": UNIT | {"log": "false"}}}, 'log is "false"'),
        ({"space": {"x": {"min": 0.5, "max": 2, "integer": True}}}, "Make both whole"),
        ({"space": {"x": UNIT}}, "space.x: a grid cannot hold a range"),
        ({"space": {name: list(range(100)) for name in "abcdef"}}, "gives 1,000,000,000,000 trials"),
        ({"space": {"x": {"min": 0, "max": 1024, "integer": True}}}, "gives 1,025 trials"),
        ({"space": {"x": UNIT}, "search": "random", "trials": 1025}, "Lower trials"),
        ({"search": "random"}, "must be told how many"),
        ({"search": "bayes"}, "'grid', 'random' or 'tpe'"),
        ({"search": "tpe", "trials": 4, "rungs": [2]}, "TPE learns from finished trials"),
        ({"search": "tpe", "trials": 4, "rounds": 1}, "at least 2"),
        ({"rungs": [4, 2]}, "rising order"),
        ({"rungs": [0]}, "rungs.0"),
        ({"rungs": [1, 2, 3, 4]}, "take 5 rounds, and the DAG has 4"),
        ({"keep_one_in": 1}, "keep_one_in"),
    ],
)
def test_a_sweep_that_cannot_run_is_refused_with_the_reason(settings, message):
    with pytest.raises(InvalidInputError) as refusal:
        searching(**{"space": {"x": [1]}, **settings})
    assert message in str(refusal.value).splitlines()[0]


def test_tpe_without_optuna_is_refused_before_the_first_round(monkeypatch):
    monkeypatch.setattr(search_module, "find_spec", lambda name: None)
    with pytest.raises(InvalidInputError, match="with its `tpe` extra"):
        searching({"x": UNIT}, search="tpe", trials=4)


@pytest.mark.parametrize("written", [json.dumps, repr, lambda space: dict(reversed(space.items()))])
def test_a_space_gives_the_same_trials_however_a_form_hands_it_over(written):
    space = {"a": [True, 1, "1", "it's"], "b": {"min": 1e-5, "max": 1.0, "log": True}}
    from_a_form = searching(written(space), search="random", trials="9", seed="3", rungs="null")
    direct = searching(space, search="random", trials=9, seed=3)
    assert identity(tried(run(from_a_form))) == identity(tried(run(direct)))


def test_a_grid_tries_every_combination_once_in_its_first_round():
    rounds = run(searching({"b": ["x", "y"], "a": {"min": 1, "max": 2, "integer": True}}, trials=1))
    assert tried(rounds) == [{"a": a, "b": b} for a in (1, 2) for b in "xy"]
    assert list(map(len, rounds)) == [4, 0, 0, 0]


@pytest.mark.parametrize("kind", ["random", "tpe"])
def test_the_seed_decides_the_trials(kind):
    def trials(seed):
        return tried(run(searching({"x": UNIT}, search=kind, trials=8, seed=seed), lambda v, _: v["x"]))

    assert trials(1) == trials(1)
    assert not any(values in trials(2) for values in trials(1))


@pytest.mark.parametrize("kind", ["random", "tpe"])
def test_a_small_space_is_used_up_without_a_repeat(kind):
    space = {"a": [True, 1, "1"], "b": {"min": 1, "max": 4, "integer": True, "log": True}}
    rounds = run(searching(space, search=kind, trials=50), lambda values, _: values["b"])
    assert sorted(map(identity, tried(rounds))) == sorted(map(identity, tried(run(searching(space)))))


@given(low=st.floats(1e-12, 1e12), ratio=st.floats(1.000001, 1000), log=st.booleans(), seed=st.integers())
def test_draws_are_different_and_within_their_range(low, ratio, log, seed):
    span = {"min": low, "max": low * ratio, "log": log}
    drawn = [each["x"] for each in tried(run(searching({"x": span}, search="random", trials=20, seed=seed)))]
    assert len(set(drawn)) == 20
    assert all(span["min"] <= x <= span["max"] for x in drawn)


def test_draws_are_even_over_decades_and_over_integers():
    space = {"rate": {"min": 1e-6, "max": 1e-3, "log": True}, "n": {"min": 1, "max": 3, "integer": True}}
    drawn = tried(run(searching(space, search="random", trials=900)))
    for kinds in ([each["n"] for each in drawn], [math.floor(math.log10(each["rate"])) for each in drawn]):
        assert all(260 < count < 340 for _, count in Counter(kinds).most_common(3))


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_tpe_ends_nearer_the_best_value_than_chance_does(mode, sign):
    def miss(values):
        return math.dist(values.values(), (0.3, 0.3, 0.3))

    def last_round(kind, seed):
        search = searching(dict.fromkeys("xyz", UNIT), search=kind, trials=24, seed=seed, mode=mode)
        return statistics.median(map(miss, tried(run(search, lambda values, _: sign * miss(values)))[-6:]))

    tpe, chance = (sum(last_round(kind, seed) for seed in range(5)) for kind in ("tpe", "random"))
    assert tpe < 0.75 * chance


def test_tpe_steers_clear_of_what_failed():
    def late_failures(kind, seed):
        search = searching({"x": UNIT}, search=kind, trials=24, seed=seed)
        rounds = run(search, lambda values, _: None if values["x"] > 0.5 else 1.0)
        return sum(each["x"] > 0.5 for each in tried(rounds)[12:])

    assert (
        sum(late_failures("tpe", n) for n in range(5)) < sum(late_failures("random", n) for n in range(5)) / 2
    )


def test_tpe_carries_on_after_a_round_in_which_all_failed():
    rounds = run(searching({"x": UNIT}, search="tpe", trials=10), lambda *_: None)
    assert list(map(len, rounds)) == [3, 3, 2, 2]


def test_tpe_keeps_the_trials_that_it_has_begun_when_an_earlier_score_changes():
    search = searching({"x": UNIT}, search="tpe", trials=16)
    first, second, *_ = run(search, lambda values, _: values["x"])
    begun = [result.trial for result in second]
    changed = [[replace(result, score=-result.score) for result in first]]
    assert plan_round(search, "sweep", changed) != begun
    assert plan_round(search, "sweep", changed, begun) == begun
    assert plan_round(search, "another", changed, begun) == plan_round(search, "another", changed)


def test_halving_continues_the_best_of_each_rung_from_where_they_stopped():
    rounds = run(searching({"x": list(range(9))}, rungs=[10, 30]), lambda values, _: abs(values["x"] - 4))
    plans = [[(r.trial.number, r.trial.from_step, r.trial.stop_at_step) for r in each] for each in rounds]
    assert plans[1:] == [[(3, 10, 30), (4, 10, 30), (5, 10, 30)], [(4, 30, 0)], []]
    assert rounds[2][0].trial.continues == rounds[1][1].attempt


def test_scores_are_compared_only_within_a_rung():
    scores = {(0, 2): 1, (1, 2): 2, (2, 2): 3, (3, 2): 4, (4, 2): 5, (5, 2): 6}
    scores |= {(0, 4): None, (1, 4): 8, (2, 4): 7, (2, END): 9}
    search = searching({"x": list(range(6))}, rungs=[2, 4], keep_one_in=2)
    assert standings(search, run(search, lambda values, step: scores[values["x"], step])) == [
        (2, "succeeded", 9, END),
        (1, "pruned", 8, 4),
        (3, "pruned", 4, 2),
        (4, "pruned", 5, 2),
        (5, "pruned", 6, 2),
        (0, "failed", None, 2),
    ]


def test_a_pruned_trial_does_not_win_when_the_finalists_fail():
    search = searching({"x": [1, 2]}, rungs=[2], mode="max")
    rounds = run(search, lambda values, step: values["x"] if step == 2 else None)
    assert standings(search, rounds) == [(1, "pruned", 1, 2), (2, "failed", None, 2)]


@given(scores=st.lists(st.none() | st.integers(-3, 3), min_size=1, max_size=30), keep=st.integers(2, 5))
def test_every_trial_is_ranked_once_and_the_best_one_wins(scores, keep):
    search = searching({"x": list(range(len(scores)))}, rungs=[1, 2], keep_one_in=keep)
    ranked = standings(search, run(search, lambda values, _: scores[values["x"]]))
    assert sorted(x for x, *_ in ranked) == list(range(len(scores)))
    assert [status == "failed" for _, status, *_ in sorted(ranked)] == [score is None for score in scores]
    if good := [score for score in scores if score is not None]:
        assert ranked[0] == (scores.index(min(good)), "succeeded", min(good), END)
