"""Where a sweep stands now, whether it is running, has ended, or was partly cleared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._sweeps.history import RoundIds, confirmed, round_ids
from airflow_trainer_provider._sweeps.ranking import leaderboard
from airflow_trainer_provider._sweeps.rounds import survivors
from airflow_trainer_provider._sweeps.search import Search
from airflow_trainer_provider._sweeps.trials import Result, Trial

Key = tuple[str, int]  # A task's id and map index.


@dataclass(frozen=True)
class Standing:
    """An XCom outlasts a clear, so it counts only while its task is among those that have `ended`."""

    prefix: str  # Of its tasks' ids.
    search: Search
    ended: Mapping[Key, str]  # With their states.
    plans: Mapping[str, Sequence[Object]]
    noted: Mapping[Key, Result]
    written: Object | None = None  # The board that the leaderboard task stored.

    @cached_property
    def rounds(self) -> list[list[Result]]:
        found = []
        for ids in self._ids:
            if self.ended.get((ids.plan, -1)) != "success" or not (plan := self.plans.get(ids.plan)):
                break
            blanks = (Result(Trial.from_dict(each), ids.trials, index) for index, each in enumerate(plan))
            found.append([self._result(blank) for blank in blanks])
        return found

    @cached_property
    def board(self) -> Object:
        return leaderboard(self.search, self.rounds)

    @property
    def is_over(self) -> bool:
        return (self._last_task, -1) in self.ended

    @property
    def outdated_task(self) -> str | None:
        """The first task that drew a conclusion from results which have changed since."""
        for index in range(1, len(self.rounds)) if self.search.rungs else ():
            if [each.trial for each in self.rounds[index]] != survivors(self.search, self.rounds[:index]):
                return self._ids[index].plan
        if not (self.is_over and self.written) or _verdicts(self.written) == _verdicts(self.board):
            return None
        is_undecided = any(entry["status"] == "waiting" for entry in self.board["trials"])
        return self._ids[len(self.rounds)].plan if is_undecided else self._last_task

    @property
    def _ids(self) -> list[RoundIds]:
        return round_ids(self.prefix, self.search.rounds)

    @property
    def _last_task(self) -> str:
        return f"{self.prefix}leaderboard"

    def _result(self, blank: Result) -> Result:
        state = self.ended.get(blank.key) or self.ended.get((blank.task_id, -1))  # If it was never mapped.
        return confirmed(blank, self.noted.get(blank.key), state) if state else blank


def _verdicts(board: Object) -> list[list[Any]]:
    return [[dig(entry, key) for key in ("trial", "status", "score")] for entry in board["trials"]]
