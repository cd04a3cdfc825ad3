"""Says what a job is doing when that changes, and ever less often when it does not."""

import time
from collections.abc import Collection
from typing import Any, Protocol, runtime_checkable

from airflow_trainer_provider._cluster.wait_types import Outcome
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.progress_parsing import Reading
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._lifecycle.state import Cause, JobState, Reason

REMINDER_SECONDS = 600.0
_LONGEST_SILENCE = 4 * 3600.0


class Log(Protocol):
    def info(self, message: str, /, *args: Any) -> Any: ...

    def warning(self, message: str, /, *args: Any) -> Any: ...


@runtime_checkable
class HoldingLog(Protocol):
    """A log that would rather take a job's output a little later, with more of it."""

    def hold(self, line: str) -> None: ...

    def flush(self) -> None: ...


class Spectator(Protocol):
    """Is shown all that a waiter sees. Its times are by this machine's clock.

    It is called on the event loop, so it must be quick and never raise.
    """

    def saw(
        self, state: JobState, history: JobHistory, snapshot: Snapshot | None, position: int | None
    ) -> None: ...

    def heard(self, reading: Reading, speaker: str) -> None:
        """`speaker` is the label of the log's source, such as "rank 0"."""

    def stalled(self, since: float | None) -> None:
        """None while the job is not stalled."""

    def restarted(self, number: int, why: str) -> None: ...

    def missed(self, speakers: Collection[str]) -> None:
        """The job has ended, and the ends of these logs could not be read."""

    async def close(self, outcome: Outcome | None) -> None: ...


class StatusLog:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._holder = log if isinstance(log, HoldingLog) else None
        self._said = ""
        self._position: int | None = None
        self._patience = REMINDER_SECONDS
        self._since = self._last_word = time.monotonic()
        self._evictions: int | None = None
        self._setback: Cause | None = None
        self._trouble: str | None = None
        self._lacks: set[str] = set()

    def state(self, state: JobState, position: int | None = None, evictions: int | None = None) -> None:
        """Give it the history's `evictions`, as the state's count includes restarts in place."""
        evictions = state.evictions if evictions is None else evictions
        if state.setback and state.setback.reason is Reason.NODE_PRESSURE and state.setback != self._setback:
            self._log.warning("%s: %s", state.title, state.setback.text)
            self._setback = state.setback
        if self._evictions is not None and evictions > self._evictions:
            self._log.warning("Eviction %d. It is not a failure: the job will start again.", evictions)
        self._evictions = max(evictions, self._evictions or 0)
        self.waiting(state.message, blocked=state.blocked, position=position)

    def absent(self, job: object) -> None:
        self.waiting(f"{job} does not exist yet. Check its name and namespace if it should.")

    def waiting(self, text: str, *, blocked: bool = False, position: int | None = None) -> None:
        now, preface = time.monotonic(), ""
        if text != self._said:
            self._said, self._since, self._patience = text, now, REMINDER_SECONDS
        elif now - self._last_word >= self._patience:
            preface = f"After {(now - self._since) / 60:.0f} minutes: "
            self._patience = min(2 * self._patience, _LONGEST_SILENCE)
        elif not self._has_moved_far(position):
            return
        place = f" Position in the queue: {position}." if position else ""
        (self._log.warning if blocked else self._log.info)("%s", preface + text + place)
        self._last_word, self._position = now, position

    def _has_moved_far(self, position: int | None) -> bool:
        """Halved or more than doubled, so that a long queue does not write a line for each job that leaves."""
        if not position:
            return False
        return not self._position or not self._position / 2 < position <= 2 * self._position

    def warn(self, text: str) -> None:
        self._log.warning("%s", text)

    def job_output(self, line: str) -> None:
        if self._holder:
            self._holder.hold(line)
        else:
            self._log.info("%s", line)
        self._last_word = time.monotonic()

    def flush(self) -> None:
        """Call it before storing a place in the job's log, or a crash could lose lines that are still held."""
        if self._holder:
            self._holder.flush()

    def trouble(self, error: Exception | None) -> None:
        """Report that the cluster is out of sight, or back."""
        now = time.monotonic()
        if error and (not self._trouble or now - self._last_word >= REMINDER_SECONDS):
            self._log.warning("%s The job is left as it is, and waiting goes on.", error)
            self._last_word = now
        elif self._trouble and not error:
            self._log.info("Kubernetes is answering again.")
        self._trouble = str(error) if error else None

    def lack(self, what: str) -> None:
        """Report, once, something that waiting has to do without."""
        if what not in self._lacks:
            self._lacks.add(what)
            self._log.info("Carrying on with less: %s", what)
