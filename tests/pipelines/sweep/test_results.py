"""What counts as a trial's result, and how the results are saved."""

import csv
import gzip
import json
from dataclasses import replace

import pytest

from airflow_trainer_provider._steps.leaderboard import BOARD_FILE
from airflow_trainer_provider._sweeps.history import confirmed
from airflow_trainer_provider._sweeps.trials import Result, Trial, read_score
from airflow_trainer_provider.exceptions import InvalidInputError
from tests.support.steps import run_step

WHOLE = Trial("sweep", 3, {"x": 1})
AT_A_RUNG = replace(WHOLE, from_step=2, stop_at_step=4, continues="attempt")
BLANK = Result(WHOLE, "trials_1", 3)
SCORED, FAILED = replace(BLANK, score=0.0), replace(BLANK, error="It broke.")


@pytest.mark.parametrize(
    ("trial", "outputs", "expected"),
    [(WHOLE, {"loss": 0}, (0.0, None)), (AT_A_RUNG, {"loss": -1.5, "step": 4}, (-1.5, 4))],
)
def test_a_score_is_read_with_its_step(trial, outputs, expected):
    assert read_score(trial, outputs, "loss") == expected


@pytest.mark.parametrize(
    ("trial", "outputs", "message"),
    [
        (WHOLE, {"los": 1}, 'reported ["los"] and no loss'),
        (WHOLE, {"loss": None}, "is not finite"),
        (WHOLE, {"loss": "0.1"}, "Report a number"),
        (WHOLE, {"loss": True}, "Report a number"),
        (WHOLE, {"loss": 10**400}, "Report a number"),
        (AT_A_RUNG, {"loss": 1}, "did not say how far it trained"),
        (AT_A_RUNG, {"loss": 1, "step": 8}, "scored at step 8 in a round that trains from step 2 to 4"),
        (AT_A_RUNG, {"loss": 1, "step": 1}, "scored at step 1"),
    ],
)
def test_a_score_that_cannot_be_compared_is_refused(trial, outputs, message):
    with pytest.raises(InvalidInputError) as refusal:
        read_score(trial, outputs, "loss")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("noted", "state", "error"),
    [
        (SCORED, "failed", "in state failed and left no result"),
        (SCORED, "upstream_failed", "did not start"),
        (FAILED, "success", "in state success and left no result"),
        (BLANK, "failed", "in state failed and left no result"),
        (None, "skipped", "in state skipped"),
        (replace(SCORED, trial=AT_A_RUNG), "success", "last ran under another plan"),
    ],
)
def test_a_note_that_the_plan_or_the_tasks_state_contradicts_is_a_failure(noted, state, error):
    result = confirmed(BLANK, noted, state)
    assert result.score is None
    assert error in result.error


def test_a_note_counts_when_the_tasks_state_agrees():
    assert (confirmed(BLANK, SCORED, "success"), confirmed(BLANK, FAILED, "failed")) == (SCORED, FAILED)


def test_a_stored_result_may_gain_keys_and_is_refused_in_a_newer_format():
    stored = json.loads(json.dumps(SCORED.to_dict()))
    assert Result.from_dict(stored | {"later": 1}) == SCORED
    with pytest.raises(InvalidInputError, match="Upgrade"):
        Result.from_dict(stored | {"format": 2})


def test_the_csv_keeps_text_as_text_and_numbers_as_numbers(tmp_path):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1"]
    plain = ['a,"b";=c\nd', "学习", ""]
    entry = {"status": "failed", "score": -0.5, "steps": None}
    trials = [
        {"trial": n, "values": {"=name": text, "score": -2}, "error": text, **entry}
        for n, text in enumerate(formulas + plain)
    ]
    board = gzip.compress(json.dumps({"trials": trials}).encode())
    saved = run_step("leaderboard", tmp_path, {}, files={BOARD_FILE: board}).outputs
    with (tmp_path / saved["path"]).open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["trial", "status", "score", "steps", "values.=name", "values.score", "error"]
    texts = [f"'{text}" for text in formulas] + plain
    assert rows == [[n, "failed", -0.5, "", text, -2, text] for n, text in enumerate(texts)]
