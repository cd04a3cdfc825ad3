"""A task whose work takes several jobs, so that each holds only the accelerators that it uses."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from airflow_trainer_provider._airflow.metrics import emit
from airflow_trainer_provider._airflow.session import Session
from airflow_trainer_provider._airflow.tab import TabWriter
from airflow_trainer_provider._airflow.tasks import claim_for
from airflow_trainer_provider._cluster.api import ApiError, UnavailableError
from airflow_trainer_provider._cluster.logs import replay
from airflow_trainer_provider._cluster.wait_types import Outcome
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.errors import AlreadyTraining
from airflow_trainer_provider._steps.step import NEXT_JOB
from airflow_trainer_provider.operators import TrainJobOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

_OF_A_LOOKUP = {"cached", "checkpoint_bytes", "warning"}  # What it returns if it has found nothing.
# These add up from job to job, so only the last one's metrics hold them.
_CARRIED_ON: Object = dict.fromkeys(
    ("evictions", "restarts", "accelerator_seconds", "lost_accelerator_seconds"), 0
)


@dataclass(frozen=True)
class Turn:
    """How a task's next job differs from its step's usual one."""

    looks: bool = False  # It only looks for the output, and waits for another job that is making it.
    checkpoint_bytes: int = 0  # As a lookup expects it.
    accelerators: int | None = None  # It is one pod with so many.
    settings: Object = field(default_factory=dict)


class TakingTurns(TrainJobOperator):
    """Each job's outcome says what comes next, so nothing has to outlive a deferral.

    A task that has lost its place starts at its first turn, which finds on the PVC how far the work has come.
    """

    look_only: bool
    _turn = Turn()

    @property
    def _looks(self) -> bool:
        return self.look_only or self._turn.looks

    def execute_complete(self, context: "Context", event: Object) -> Object:
        outcome = Outcome.from_dict(event)
        if self._found_nothing(outcome.outputs) or outcome.outputs.keys() == {NEXT_JOB}:
            # A triggerer writes over a task's log file each time that the task is deferred to it.
            self.log.info("The log of %s, which is about to be replaced:", outcome.job)
            ranks = None if isinstance(self.log_ranks, str) else self.log_ranks
            with Session(self._backend()) as session, suppress(ApiError, UnavailableError):
                session.run(replay(session.api, outcome.job, ranks, lambda line: self.log.info("%s", line)))
        return super().execute_complete(context, event)

    def _found_nothing(self, outputs: Object) -> bool:
        return outputs.get("cached") is False and outputs.keys() <= _OF_A_LOOKUP and not self.look_only

    def _to_replace(self, outcome: Outcome) -> Outcome | None:
        outputs = outcome.outputs
        if AlreadyTraining.START in (outcome.error or "").partition("\n")[0]:
            self.log.info("That is no failure. This task waits for the other job, and holds no accelerator.")
            self._turn = Turn(looks=True)
        elif self._found_nothing(outputs):
            self.log.info("There is nothing to reuse, so this task trains now.")
            self._turn = Turn(checkpoint_bytes=outputs.get("checkpoint_bytes", 0))
        elif outputs.keys() == {NEXT_JOB}:
            wish = outputs[NEXT_JOB]
            self.log.info("The step goes on in another job. Accelerators: %d.", wish["accelerators"])
            self._turn = Turn(accelerators=wish["accelerators"], settings=wish["settings"])
        else:
            return super()._to_replace(outcome)
        # A replacement counts as an eviction, which this is not.
        return replace(outcome, evictions=outcome.evictions - 1)

    def _run_job(self, context: "Context", *, defer: bool, replacing: Outcome | None = None) -> Outcome:
        if replacing and not (replacing.error or replacing.replaceable):
            # Each turn has its own clocks, and so its own timeouts.
            claim = claim_for(context)
            TabWriter(claim).ended(replace(replacing, evictions=replacing.evictions + 1))
            emit(claim, replace(replacing, **_CARRIED_ON))
            replacing = replace(replacing, queued_seconds=0, run_seconds=0)
        return super()._run_job(context, defer=defer, replacing=replacing)
