"""What a waiter is asked to wait for, and what it answers. Both cross between worker and triggerer as JSON."""

from dataclasses import dataclass, field
from typing import Literal

from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._lifecycle.assess import deleted
from airflow_trainer_provider._lifecycle.job_history import JobHistory
from airflow_trainer_provider._lifecycle.ledger import Ledger
from airflow_trainer_provider._lifecycle.policy import Judgement, Limits, Until, judge
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._stored import as_json, dump, later, load


@dataclass(frozen=True)
class Assignment:
    """Without a `claim` the waiter only looks: it writes nothing and deletes nothing."""

    job: JobRef
    limits: Limits
    until: Until = "finished"
    claim: Claim | None = None
    log_ranks: list[int] | Literal["all"] = field(default_factory=list)
    takes_later_fields: bool = later(False)  # In its outcome. A worker of the first release fails on them.

    def judge(
        self, snapshot: Snapshot | None, history: JobHistory | None, now: float, busy_at: float = 0.0
    ) -> Judgement:
        """A `snapshot` of None means that the job is gone."""
        seen = snapshot or deleted(self.job.kind, self.job.namespace, self.job.name)
        return judge(seen, history, self.limits, now, self.until, busy_at)

    def to_dict(self) -> Object:
        return as_json(self)

    @classmethod
    def from_dict(cls, stored: Object) -> "Assignment":
        return load(cls, stored)


@dataclass(frozen=True)
class Sequel:
    """What a task's next job has to know of this one, beside its counts."""

    is_restart: bool = False  # Which has been counted, and is no eviction.
    avoided: tuple[str, ...] = ()
    step: float | None = None
    fruitless: int = 0
    faults: tuple[str, ...] = ()
    pace: Object | None = None


@dataclass(frozen=True)
class Outcome:
    job: JobRef
    phase: str
    reason: str | None = None
    queued_seconds: float = 0.0
    run_seconds: float = 0.0
    evictions: int = 0
    outputs: Object = field(default_factory=dict)
    error: str | None = None
    retryable: bool = True
    replaceable: bool = False  # Another job should take its place, after a drain or to restart it.
    deadline: float | None = None  # Which that job would inherit.
    restarts: int = later(0)
    accelerator_seconds: float = later(0.0)
    lost_accelerator_seconds: float = later(0.0)
    queue: str | None = later(None)
    # What went wrong and where, as far as that is known.
    cause: str | None = later(None)
    node: str | None = later(None)
    rank: int | None = later(None)
    exit_code: int | None = later(None)
    sequel: Sequel = later(Sequel())

    def result(self) -> Object:
        """What a task returns."""
        return {
            "format": 1,
            **dump(self.job),
            "phase": self.phase,
            "queued_seconds": round(self.queued_seconds, 1),
            "run_seconds": round(self.run_seconds, 1),
            "evictions": self.evictions,
            "restarts": self.restarts,
            "accelerator_seconds": round(self.accelerator_seconds, 1),
            "lost_accelerator_seconds": round(self.lost_accelerator_seconds, 1),
            "outputs": self.outputs,
        }

    def inheritance(self) -> JobHistory:
        """The history with which the job starts that takes this one's place."""
        evictions, run = self.evictions + (not self.sequel.is_restart), self.run_seconds
        ledger = Ledger(
            spent_before=self.accelerator_seconds,
            run_before=run,
            lost=self.lost_accelerator_seconds,
            step=self.sequel.step,
            run_at_step=run,
        )
        return JobHistory(
            past_queued=self.queued_seconds,
            past_run=run,
            evictions=evictions,
            inherited_evictions=evictions,
            restarts=self.restarts,
            fruitless=self.sequel.fruitless,
            avoided=self.sequel.avoided,
            ledger=ledger.cut(run),
            pace=self.sequel.pace or {},
        )

    def to_dict(self) -> Object:
        return {"format": 1, **as_json(self)}

    @classmethod
    def from_dict(cls, stored: Object) -> "Outcome":
        return load(cls, stored)
