"""What a run's page shows: why it failed, what it made, what that cost, and its jobs."""

import time
from typing import Any

from airflow.models.dagrun import DagRun
from airflow.utils.session import create_session
from sqlalchemy import select, true

from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._plugin import fleet_records
from airflow_trainer_provider._plugin.failures import failures
from airflow_trainer_provider._plugin.results import results
from airflow_trainer_provider._plugin.reuse import reuse_of
from airflow_trainer_provider._plugin.steps import (
    RESULT_XCOM,
    DoneStep,
    done_steps,
    is_step,
    named,
    outputs_in,
    stored,
)
from airflow_trainer_provider._plugin.sweep_view import sweeps
from airflow_trainer_provider._plugin.views import Key, Run, epoch

_MAX_JOBS = 60
_MAX_STEPS = 200
_MAX_LISTED = 12
_MAX_REUSED_CURVES = 8
_SKIPS_XCOM = "skipmixin_key"
_APPROVALS = ("Approval", "_Approval")  # The second is the first release's.


def run_view(dag_id: str, run_id: str) -> Object:
    """A run may have thousands of tasks. It shows the jobs last heard of, and the steps that ended last."""
    with create_session() as session:
        run, now = Run(session, dag_id, run_id), time.time()
        # Before the tasks, as a run fails after them.
        state = session.scalar(select(DagRun.state).where(DagRun.dag_id == dag_id, DagRun.run_id == run_id))
        tasks = sorted(run.tasks(lambda _: true()), key=lambda task: -(epoch(task.end_date) or now))
        steps = done_steps(run, [task for task in tasks if is_step(task) and task.end_date][:_MAX_STEPS])
        job_keys, boards = run.job_keys(), sweeps(run)
        reused, reusable = [step for step in steps if step.is_reused], sum(step.is_reusable for step in steps)
        return {
            "now": now,
            "state": state,
            "failures": failures(run, tasks),
            "approvals": _approvals(run, tasks),
            **results(steps),
            "outputs": [] if boards else _outputs(run, tasks, set(job_keys)),
            "cost": _cost(run, now) | {"steps": reusable, "reused": len(reused)},
            "sweeps": boards,
            "jobs": _jobs(run, job_keys[:_MAX_JOBS], reused),
            "job_count": len({*job_keys, *(step.key for step in reused)}),
        }


def _jobs(run: Run, keys: list[Key], reused: list[DoneStep]) -> list[Object]:
    """A step that was reused is among them, though it may have needed no job."""
    trainings = [step for step in reused if step.kind == "checkpoints"][:_MAX_REUSED_CURVES]
    reuses: dict[Key, Object] = {step.key: {"training": None} for step in reused}
    reuses |= {step.key: reuse_of(run, step) for step in trainings}
    jobs = run.jobs(list({*keys, *reuses}))
    for job in jobs:
        dig(job, "view", "status", default={}).pop("pods", None)
        job["reused"] = reuses.get((job["task_id"], job["map_index"]))
    return [job for job in jobs if job["view"] or job["reused"]]


def _outputs(run: Run, tasks: list[Any], with_jobs: set[Key]) -> list[Object]:
    """What the jobs of plain operators have reported."""
    plain = {
        key: task
        for task in tasks
        if (key := (task.task_id, task.map_index)) in with_jobs
        and task.state == "success"
        and not is_step(task)
    }
    returned = stored(run, RESULT_XCOM, list(plain)[:_MAX_LISTED])
    return [
        {"task": named(plain[key]), "values": values}
        for key in sorted(returned)
        if (values := outputs_in(returned[key]))
    ]


def _approvals(run: Run, tasks: list[Any]) -> list[Object]:
    asking = {(task.task_id, task.map_index): task for task in tasks if task.operator in _APPROVALS}
    answers, skips = (stored(run, name, list(asking)[:_MAX_LISTED]) for name in (RESULT_XCOM, _SKIPS_XCOM))
    found = []
    for key, task in asking.items():
        if task.state in ("deferred", "awaiting_input"):
            found.append({"task": named(task), "decision": "waiting"})
        elif task.state == "success" and (chosen := dig(answers.get(key), "chosen_options")):
            decision = "approved" if "Approve" in chosen else "rejected"
            by = dig(answers[key], "responded_by_user", "name")
            found.append({"task": named(task), "decision": decision, "by": by})
        elif task.state == "success" and key in skips:  # Skipping what follows ends it before it can return.
            found.append({"task": named(task), "decision": "rejected"})
    return found[:_MAX_LISTED]


def _cost(run: Run, now: float) -> Object:
    """In accelerator-seconds, over every try, as the fleet page counts them."""
    live = fleet_records.live_jobs(run.session, [run.dag_id], now, run.run_id)
    known_until = {job.attempt: job.known_until for job in live}
    cost = {"used": 0.0, "lost": 0.0, "tries": 0, "unrecorded": 0}
    for _, usage, ended in fleet_records.usage(run.session, [run.dag_id], 0, run.run_id):
        end = known_until.get(usage.attempt, ended) or usage.at
        cost["used"] += usage.used + usage.accelerators * max(0.0, end - usage.at)
        cost["lost"] += min(usage.lost, usage.used)
        cost["tries"] += 1
        cost["unrecorded"] += usage.unrecorded
    return cost
