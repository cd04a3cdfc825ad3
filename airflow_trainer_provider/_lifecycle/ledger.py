"""Counts the accelerator-seconds that a task's jobs spend, and those that buy no new step."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Ledger:
    """`run` is a reading of the job's run clock.

    When a job is cut short, all is lost from its last new step to its next: the hang, loading the checkpoint,
    and the steps that it repeats.
    """

    accelerators: int = 0
    spent_before: float = 0.0  # By the jobs that this one replaces,
    run_before: float = 0.0  # which ran for so long.
    lost: float = 0.0
    step: float | None = None  # The furthest so far.
    run_at_step: float = 0.0
    run_at_cut: float | None = None  # Set while it has been cut short since that step.

    def spent(self, run: float) -> float:
        return self.spent_before + self.accelerators * max(0.0, run - self.run_before)

    def stepped(self, step: float, run: float) -> Self:
        if self.step is not None and step <= self.step:
            return self
        moved = replace(self, step=step, run_at_step=max(run, self.run_at_step))
        if self.run_at_cut is None or run <= self.run_at_cut:  # Its last steps may be read after the cut.
            return moved
        return replace(moved, run_at_cut=None, lost=self.lost_by(run))

    def cut(self, run: float) -> Self:
        """Of a job that prints no steps, there is no telling how much it keeps."""
        return self if self.step is None else replace(self, run_at_cut=run)

    def lost_by(self, run: float | None) -> float:
        """If nothing came of the time from its last new step until `run`."""
        return self.lost + self.accelerators * max(0.0, (run or 0.0) - self.run_at_step)
