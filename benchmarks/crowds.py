"""What a long queue and a job of many pods cost, beside the first release: `python -m benchmarks.crowds`.

docs/performance.md gives the method.
"""

import copy
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._objects import Object, name_of
from benchmarks.releases import FIRST_RELEASE, ROOT, first_release
from benchmarks.results import record, target
from benchmarks.stage import described
from tests.lifecycle.recordings import moments_of

QUEUE, LEAVING_SECONDS, MOST_LINES = 1000, 30, 20
PODS, EVENTS = 256, 100
_INDEX = "batch.kubernetes.io/job-completion-index"


def draining_queue() -> Object:
    """The last job in the queue, until it runs."""
    queued, running = _recorded("Workload"), _recorded("Running")
    changes = [(LEAVING_SECONDS, position) for position in reversed(range(1, QUEUE))]
    return _script(queued, [*changes, *((1, obj) for obj in running[1])], position=QUEUE)


def wide_job() -> Object:
    """One pod after another stops being ready, and is ready again."""
    start, objects = _recorded("Running")
    by_kind = {obj["kind"]: obj for obj in objects}
    by_kind["TrainJob"]["spec"]["trainer"]["numNodes"] = PODS
    by_kind["JobSet"]["spec"]["replicatedJobs"][0]["template"]["spec"] |= {
        "parallelism": PODS,
        "completions": PODS,
    }
    by_kind["Job"]["spec"] |= {"parallelism": PODS, "completions": PODS}
    pod = by_kind.pop("Pod")
    changes = [(1, _pod(pod, event // 2, ready=event % 2 == 1)) for event in range(EVENTS)]
    return _script((start, [*by_kind.values(), *(_pod(pod, rank) for rank in range(PODS))]), changes)


def replay(script: Object, code: Path = ROOT) -> Object:
    with tempfile.TemporaryDirectory() as home:
        printed = subprocess.check_output(
            [sys.executable, Path(__file__).with_name("replayed.py")],
            input=json.dumps(script).encode(),
            env=os.environ | {"PYTHONPATH": str(code), "AIRFLOW_HOME": home},
        )
    (figures,) = (
        line for line in printed.splitlines() if line.startswith(b'{"lines"')
    )  # Airflow prints too.
    return json.loads(figures)


def _recorded(until: str) -> tuple[float, list[Object]]:
    """The time and a real job's objects, when it first has a Workload, or when its two pods are Running."""
    for now, objects in moments_of("success"):
        kept = copy.deepcopy([obj for obj in objects.values() if obj["kind"] != "Event"])
        phases = [obj["status"].get("phase") for obj in kept if obj["kind"] == "Pod"]
        if phases.count(until) == 2 or any(obj["kind"] == until for obj in kept):
            claim = Claim("bench", "bench", "bench", "train", -1, 1, 0, attempt="a")
            metadata = _job_among(kept)["metadata"]
            metadata |= {"labels": metadata["labels"] | claim.labels(), "annotations": claim.annotations()}
            return now, kept
    raise LookupError(until)


def _pod(model: Object, rank: int, *, ready: bool = True) -> Object:
    pod = copy.deepcopy(model)
    pod["metadata"] |= {"name": f"{name_of(model)}-{rank}", "uid": f"{rank:08}"}
    pod["metadata"]["labels"][_INDEX] = pod["metadata"]["annotations"][_INDEX] = str(rank)
    pod["status"]["containerStatuses"][0]["ready"] = ready
    for condition in pod["status"]["conditions"]:
        if condition["type"] == "Ready":
            condition["status"] = str(ready)
    return pod


def _job_among(objects: list[Object]) -> Object:
    return next(obj for obj in objects if obj["kind"] == "TrainJob")


def _script(first: tuple[float, list[Object]], changes: list, position: int = 0) -> Object:
    start, objects = first
    trigger = described(_job_among(objects))["trigger"]
    return {"trigger": trigger, "start": start, "objects": objects, "position": position, "changes": changes}


def measure(code: Path) -> Object:
    return {
        "log_lines": len(replay(draining_queue(), code)["lines"]),
        "milliseconds_an_event": round(replay(wide_job(), code)["cpu_seconds"] / EVENTS * 1000, 2),
    }


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        now, before = measure(ROOT), measure(first_release(Path(scratch)))
    lines, cost = ((now[key], before[key]) for key in ("log_lines", "milliseconds_an_event"))
    targets = [
        target(f"Log lines for a job while a queue of {QUEUE:,} drains", lines[0], MOST_LINES, lines[1]),
        target(f"Milliseconds for one pod's event in a job of {PODS} pods", cost[0], cost[1] / 10, cost[1]),
    ]
    return 0 if record("crowds", targets, {"today": now, FIRST_RELEASE: before}) else 1


if __name__ == "__main__":
    sys.exit(main())
