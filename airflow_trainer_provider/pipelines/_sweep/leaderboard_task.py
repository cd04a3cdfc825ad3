"""The task that ranks the trials, saves the ranking on the PVC, and returns the best."""

import gzip
import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow.sdk import get_current_context

from airflow_trainer_provider._airflow.arguments import spending_no_retries
from airflow_trainer_provider._airflow.compat import AirflowFailException
from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._steps.bundle import FOLDER
from airflow_trainer_provider._steps.leaderboard import BOARD_FILE
from airflow_trainer_provider._sweeps.history import LEADERBOARD_XCOM, RoundIds
from airflow_trainer_provider._sweeps.ranking import as_lines, leaderboard
from airflow_trainer_provider._sweeps.space import label
from airflow_trainer_provider.pipelines._checking import See
from airflow_trainer_provider.pipelines._request import Request
from airflow_trainer_provider.pipelines._step import StepOperator
from airflow_trainer_provider.pipelines._sweep.history import History, read_history

if TYPE_CHECKING:
    from airflow.sdk import Context


class LeaderboardOperator(StepOperator):
    """Its job writes the CSV on the PVC. Without one there is no job."""

    def __init__(self, *, rounds: Sequence[RoundIds], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rounds = rounds

    def check(self, see: See) -> Request | None:
        return super().check(see) if see(self.setup["pvc"]) else None

    def execute(self, context: "Context") -> Object:
        context["ti"].xcom_push(LEADERBOARD_XCOM, self._board)
        for line in as_lines(self._board):
            self.log.info("%s", line)
        return self._best(super().execute(context) if self.setup["pvc"] else None)

    def resume_execution(self, next_method: str, next_kwargs: Object | None, context: "Context") -> Any:
        return self._best(super().resume_execution(next_method, next_kwargs, context))

    def _best(self, saving: Object | None) -> Object:
        """What the best trial's task returned, so that it can stand for a checkpoint, and who it was."""
        if csv := dig(saving, "outputs", "path"):
            self.log.info("The leaderboard is on the PVC, in %s.", csv)
        entries = self._board["trials"]
        best = entries[0]
        if best["status"] != "succeeded":
            errors = [entry["error"] for entry in entries if entry["error"]]
            cause = next(iter(errors), "Its last round was skipped. Clear that round's plan.")
            raise AirflowFailException(f"None of the sweep's {len(entries)} trials succeeded. {cause}")
        tally = ", ".join(
            f"{n} {status}" for status, n in Counter(each["status"] for each in entries).items()
        )
        self.log.info(
            "The best is trial %d, with %s. In all, %s.", best["trial"], label(best["values"]), tally
        )
        results = [
            each for past in self._history.rounds for each in past if each.trial.number == best["trial"]
        ]
        return results[-1].job | {key: best[key] for key in ("trial", "values", "score")} | {"csv": csv}

    @cached_property
    def _history(self) -> History:
        with spending_no_retries():
            return read_history(get_current_context()["ti"], self.rounds)

    @cached_property
    def _board(self) -> Object:
        return leaderboard(self._history.search, self._history.rounds)

    def _files(self) -> dict[str, bytes]:
        return {f"{FOLDER}/{BOARD_FILE}": gzip.compress(json.dumps(self._board).encode(), mtime=0)}
