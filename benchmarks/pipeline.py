"""What deferring costs a pipeline of empty steps: `python -m benchmarks.pipeline`.

With `--steps` it only prints. docs/performance.md gives the method.
"""

import argparse
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.deployment import DAGS, airflow_on, sandbox_in
from benchmarks.releases import FIRST_RELEASE, first_release
from benchmarks.results import record, show, target
from tests.support.airflow import Airflow
from tests.support.sandbox import Namespace, wait_until

STEPS = 8


def seconds_of(airflow: Airflow, dag_id: str) -> float:
    run = airflow.trigger(dag_id)
    query = "select 1 from dag_run where run_id = %s and state in ('success', 'failed')"
    wait_until(lambda: time.sleep(1) or airflow.sql(query, run.id), "the run to end", 900)
    assert run.ends() == "success", run.log("step_0")
    [(took,)] = airflow.sql("select end_date - start_date from dag_run where run_id = %s", run.id)
    print(dag_id, took, flush=True)
    return round(took.total_seconds(), 1)


def measure(airflow: Airflow) -> dict[str, float]:
    seconds_of(airflow, "warm_up")
    return {dag_id: seconds_of(airflow, dag_id) for dag_id in ("deferred", "on_workers")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    steps = parser.parse_args().steps
    with (
        tempfile.TemporaryDirectory() as scratch,
        sandbox_in(Path(scratch)) as sandbox,
        closing(Namespace(sandbox, "pipeline")) as namespace,
    ):
        namespace.queue("open")
        with airflow_on(namespace, Path(scratch), DAGS, settings={"BENCH_STEPS": str(steps)}) as airflow:
            now = measure(airflow)
            airflow.environment["PYTHONPATH"] = str(first_release(Path(scratch)))
            airflow.restart_scheduler()
            airflow.restart_triggerer(signal.SIGKILL)
            before = measure(airflow)
    if steps != STEPS:
        return 0
    ratios = [each["deferred"] / each["on_workers"] for each in (now, before)]
    row = target(f"A pipeline of {STEPS} empty steps, deferred over on workers", ratios[0], 1.2, ratios[1])
    met = record("pipeline", [row], {"today": now, FIRST_RELEASE: before})
    rows = [["Today", *now.values()], [FIRST_RELEASE, *before.values()]]
    show([f"Seconds for {STEPS} empty steps", "Deferred", "On workers"], rows)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
