"""The fleet page's data beside a page of Airflow's own task list, with a month of made-up tasks in PostgreSQL."""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import httpx

from airflow_trainer_provider._lifecycle.curve import MAX_POINTS
from airflow_trainer_provider._lifecycle.tries import USAGE_XCOM, with_usage
from airflow_trainer_provider._objects import Object
from benchmarks.results import record, show, target
from tests.support.airflow import Airflow

TASKS, LIVE, DAG_COUNT, ROUNDS = 10_000, 100, 20, 15
FLEET = "/trainer/fleet/fleet"
PEER = "/api/v2/dags/~/dagRuns/~/taskInstances?limit=100&order_by=-start_date"
DAGS = f"""
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

for number in range({DAG_COUNT}):
    with DAG(f"dag_{{number}}", default_args={{"owner": f"team_{{number % 5}}"}}):
        EmptyOperator(task_id="train")
"""
# Each task is the only one of its run.
INSERT = """
with given as (
    select *, to_timestamp(began) as start_date, to_timestamp(ended) as end_date
    from jsonb_to_recordset(%s::jsonb) as given (id uuid, dag_id text, began float, ended float, xcoms jsonb)
), runs as (
    insert into dag_run (dag_id, run_id, run_type, state, run_after, start_date, log_template_id)
    select dag_id, id, 'manual', 'success', start_date, start_date, (select max(id) from log_template) from given
    returning id, run_id
), tasks as (
    insert into task_instance (
        id, dag_id, run_id, task_id, state, start_date, end_date, try_number, pool, pool_slots, dag_version_id
    )
    select id, dag_id, id, 'train', case when ended is null then 'deferred' else 'success' end,
        start_date, end_date, 1, 'default_pool', 1, (select id from dag_version where dag_id = given.dag_id)
    from given
)
insert into xcom (dag_run_id, dag_id, run_id, task_id, key, value, timestamp)
select runs.id, dag_id, run_id, 'train', key, value, coalesce(end_date, now())
from given join runs on run_id = given.id::text, jsonb_each(xcoms)
returning 1
"""


def made_up(past: int) -> Iterator[Object]:
    """Every task has a full curve. The last `LIVE` of them are still running."""
    chance, now = random.Random(0), time.time()
    for number in range(past + LIVE):
        is_live, seconds = number >= past, chance.uniform(60, 7200)
        began = now - seconds - (0 if is_live else chance.uniform(0, 28 * 86_400))
        attempt, accelerators = str(uuid.UUID(int=chance.getrandbits(128))), chance.choice((1, 8, 16))
        status = {
            "job": {"kind": "TrainJob", "namespace": "ml", "name": f"train-{number}"},
            "queue": f"queue_{number % 3}",
            "accelerators": accelerators,
            "queued_seconds": 0,
        }
        if is_live:
            status |= {"phase": "running", "clock": "run", "since": began, "run_seconds": 0}
        else:
            status |= {
                "phase": "succeeded",
                "clock": "stopped",
                "since": began + seconds,
                "run_seconds": seconds,
            }
        curve = [[step, *(round(chance.random(), 6) for _ in range(3)), 1] for step in range(MAX_POINTS)]
        view = {"format": 1, "attempt": attempt, "status": status, "training": {"curves": {"loss": curve}}}
        yield {
            "id": attempt,
            "dag_id": f"dag_{number % DAG_COUNT}",
            "began": began,
            "ended": None if is_live else began + seconds,
            "xcoms": {"training": view} | ({} if is_live else {USAGE_XCOM: with_usage(None, view)}),
        }


def fill(airflow: Airflow, tasks: list[Object]) -> float:
    """Returns the accelerator-seconds of the tasks that have ended."""
    for first in range(0, len(tasks), 500):
        airflow.sql(INSERT, json.dumps(tasks[first : first + 500]))
    airflow.sql("analyze; select 1")
    return float(sum(task["xcoms"][USAGE_XCOM]["tries"][0]["used"] for task in tasks if task["ended"]))


def measure(client: httpx.Client, used: float) -> dict[str, float]:
    """The median seconds of each, asked in turn."""
    fleet = client.get(FLEET).raise_for_status().json()
    running = sum(job["accelerators"] * job["run_seconds"] for job in fleet["holding"]["jobs"])
    assert fleet["holding"]["count"] == LIVE
    assert abs(fleet["total"]["used"] - running - used) < 1e-6 * used
    seconds: dict[str, list[float]] = {"fleet": [], "task_list": []}
    for _ in range(ROUNDS):
        for taken, path in zip(seconds.values(), (FLEET, PEER), strict=True):
            taken.append(client.get(path).raise_for_status().elapsed.total_seconds())
    return {name: round(statistics.median(taken), 3) for name, taken in seconds.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=TASKS)
    tasks = parser.parse_args().tasks
    with tempfile.TemporaryDirectory() as scratch:
        (dags := Path(scratch, "dags")).mkdir()
        (dags / "fleet.py").write_text(DAGS)
        with (
            closing(Airflow(Path(scratch, "airflow"), dags)) as airflow,
            httpx.Client(base_url=airflow.url, timeout=120) as client,
        ):
            airflow.start()
            login = client.post("/auth/token", json={"username": "admin", "password": airflow.password})
            client.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
            used = fill(airflow, list(made_up(tasks)))
            today = measure(client, used)
            airflow.sql("delete from xcom where key = %s; analyze; select 1", USAGE_XCOM)
            earlier = measure(client, used)
    rows: list[list[str | float | None]] = [
        ["Stored by today's code", *today.values()],
        ["Stored by earlier releases", *earlier.values()],
    ]
    if tasks != TASKS:
        print(*rows, sep="\n")
        return 0
    name = f"The fleet page with {TASKS:,} past tasks, over a page of Airflow's task list"
    ratio = today["fleet"] / today["task_list"]
    met = record("fleet", [target(name, ratio, 3)], {"today": today, "earlier_releases": earlier})
    show([f"Seconds, with {TASKS:,} past tasks", "The fleet page", "100 rows of Airflow's task list"], rows)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
