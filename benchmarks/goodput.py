"""What hangs, GPU faults, dead nodes and preemptions cost a training: `python -m benchmarks.goodput`.

With any option it only prints. docs/performance.md gives the method.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

from airflow_trainer_provider._local.pod_status import is_finished
from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._sandbox import objects
from airflow_trainer_provider._sandbox.sandbox import is_active
from benchmarks.deployment import DAGS, airflow_on, connection, sandbox_in
from benchmarks.faulty_nodes import GPUS, Nodes
from benchmarks.projection import SAVE_SECONDS, projection
from benchmarks.releases import FIRST_RELEASE, first_release
from benchmarks.results import record, show, target
from tests.support.airflow import FINISHED, Airflow
from tests.support.preemption import urgent_job
from tests.support.rbac import least_privileged
from tests.support.sandbox import Namespace, condition, wait_until

FAULTS = HANG, GPU_FAULT, DEAD_NODE, PREEMPTION = "hang", "GPU fault", "dead node", "preemption"
JOBS, RANKS = 3, 2
STEPS_APART = 110, 130  # By then a task has deferred, as it would have long before a real fault.

# Timers run this many times as fast as at a real site. Airflow, Kubernetes and Kueue cannot.
SCALE = 300
MINUTE, HOUR = 60 / SCALE, 3600 / SCALE
STALL_TIMEOUT = 10 * MINUTE
RUN_TIMEOUT = 24 * HOUR
UNREACHABLE_AFTER, EVICTED_AFTER, REPAIRED_AFTER = 50 / SCALE, 350 / SCALE, HOUR

ARGUMENTS = {
    "image": "python",
    "command": [
        sys.executable,
        str(Path(__file__).with_name("faulty_training.py")),
        "/training/{{ run_id }}",
    ],
    "env": [
        {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": "TOTAL", "value": "1000"},
    ],
    "pvcs": {"/training": "training"},
    "num_nodes": RANKS,
    "resources_per_node": {"nvidia.com/gpu": GPUS},
    "queue_name": "{{ run_id }}",
    "deferrable": True,
}
RECOVERY = {
    "stall_timeout": STALL_TIMEOUT,
    "max_restarts": 10,
    "force_delete_lost_pods": True,
    "blocked_grace": 20 / SCALE,
}
# To scale, startup_timeout would be shorter than a healthy start.
RETRIES = {
    "retries": 50,
    "retry_delay": 5 * MINUTE,
    "startup_timeout": 20,
}

_LOOK_SECONDS, _PATIENCE_SECONDS = 0.25, 1800
_ending = threading.Event()


class Job:
    """One training, with a queue and twice the nodes that it needs. It is measured without asking the provider."""

    def __init__(self, namespace: Namespace, nodes: Nodes, number: int, faults: list[str]) -> None:
        self.namespace, self.nodes, self.name = namespace, nodes, f"job-{number}"
        rng = random.Random(number)
        self.series = [(fault, rng.randint(*STEPS_APART)) for fault in rng.sample(faults, len(faults))]
        self.folder = namespace.sandbox.volume_path(namespace.name, "training") / self.name
        self.folder.mkdir()
        (self.folder / "events").touch()
        (self.folder / "last step").write_text("1000")
        self.held: list[tuple[float, int]] = []  # From each time on, so many accelerators.
        self.restarted: list[float] = []
        self.submitted: list[float] = []
        self._holders: dict[str, dict[str, int]] = {"Workload": {}, "Pod": {}}
        self._restarts: dict[str, int] = {}
        self._lock = threading.Lock()
        self._make_queue()

    def start(self, airflow: Airflow) -> Object:
        began, self.run = time.time(), airflow.trigger("faulty", self.name)
        running = self._all_run_after(began)
        return {"from_trigger": running - began, "from_submission": running - self.submitted[0]}

    def suffer(self) -> list[Object]:
        """Each fault comes some steps after the job has made up for the one before."""
        costs, step = [], 0
        for fault, steps in self.series:
            before = self._reaches(step + steps)
            noticed = self._inject(fault)
            running = self._all_run_after(noticed)
            step = max(each["step"] for each in self._events("step") if each["at"] < running) + 1
            after = self._reaches(step)
            cost = {"fault": fault, "until_all_run": running - noticed, **self._lost(before, after)}
            if fault == HANG and (restarted := [at for at in self.restarted if noticed - 1 < at < running]):
                cost["until_restart"] = restarted[0] - self._events(HANG)[0]["at"]
            print(self.namespace.name, self.name, _rounded(cost), flush=True)
            costs.append(cost)
        (self.folder / "last step.new").write_text(str(step + 8))
        (self.folder / "last step.new").replace(self.folder / "last step")
        assert self.run.ends() == "success", self.run.log()
        return costs

    def see(self, kind: str, obj: Object, gone: bool) -> None:
        """A job holds what Kueue has reserved for it, or what its pods have taken if that is more."""
        uid = obj["metadata"]["uid"]
        with self._lock:
            if kind == "JobSet":
                if uid not in self._restarts:
                    self.submitted.append(time.time())
                if (restarts := dig(obj, "status", "restarts", default=0)) > self._restarts.get(uid, 0):
                    self.restarted.append(time.time())
                self._restarts[uid] = restarts
                return
            if kind == "Pod":
                holds = GPUS * bool(obj["spec"].get("nodeName") and not is_finished(obj))
                holds *= not self.nodes.is_dead(obj["spec"].get("nodeName"))
            else:
                holds = (
                    RANKS * GPUS * bool(condition(obj, "QuotaReserved") and not condition(obj, "Finished"))
                )
            self._holders[kind][uid] = 0 if gone else holds
            self.held.append((time.time(), max(sum(each.values()) for each in self._holders.values())))

    def _inject(self, fault: str) -> float:
        """Returns when the fault could first be noticed."""
        began, node = time.time(), [each for each in self._events("start") if each["rank"] == 1][-1]["node"]
        if fault == PREEMPTION:
            self.namespace.apply(self._urgent_job())
            return self._next("told to stop", began)
        (sign := self.folder / f"{node}.fault").write_text(fault)
        struck = self._next(fault, began)
        if fault == HANG:
            return self._next("told to stop", began)
        _after(REPAIRED_AFTER, sign.unlink)
        if fault == GPU_FAULT:
            return struck
        self.nodes.kill(node)
        _after(EVICTED_AFTER, lambda: self.nodes.evict_from(node))
        _after(REPAIRED_AFTER, lambda: self.nodes.replace(node))
        time.sleep(UNREACHABLE_AFTER)
        noticed = time.time()
        self.nodes.mark_unreachable(node)
        return noticed

    def _lost(self, before: Object, after: Object) -> Object:
        """Between two steps, all that was held and did not go into a step that lasted."""
        last = {each["step"]: each for each in self._events("step") if each["at"] <= after["at"]}
        useful = sum(
            last[step]["at"] - last[step]["began"] for step in range(before["step"] + 1, after["step"] + 1)
        )
        held = sum(
            count * max(min(end, after["at"]) - max(start, before["at"]), 0)
            for (start, count), (end, _) in pairwise([*self.held, (time.time(), 0)])
        )
        return {"lost": held - RANKS * GPUS * useful, "delay": after["at"] - before["at"] - useful}

    def _events(self, what: str) -> list[Object]:
        lines = (self.folder / "events").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if f'"{what}"' in line]

    def _wait(self, check: Callable[[], Object | None], what: str) -> Object:
        for look in range(1, int(_PATIENCE_SECONDS / _LOOK_SECONDS)):
            if found := check():
                return found
            if _ending.wait(_LOOK_SECONDS) or (look % 40 == 0 and self.run.task()["state"] in FINISHED):
                break
        raise AssertionError(
            f"{self.name} of {self.namespace.name} never came to {what!r}:\n{self.run.log()}"
        )

    def _next(self, what: str, since: float) -> float:
        return self._wait(lambda: next((e for e in self._events(what) if e["at"] > since), None), what)["at"]

    def _reaches(self, step: int) -> Object:
        return self._wait(lambda: next((e for e in self._events("step") if e["step"] >= step), None), "step")

    def _all_run_after(self, since: float) -> float:
        """When the last rank started, of the first that went on to take a step."""
        started = self._next("start", since)
        stepped = self._next("step", started)
        return max(each["at"] for each in self._events("start") if each["at"] < stepped)

    def _make_queue(self) -> None:
        own = f"{self.namespace.name}-{self.name}"
        quota, policy = (
            objects.CAPACITY | {"nvidia.com/gpu": RANKS * GPUS},
            {"withinClusterQueue": "LowerPriority"},
        )
        flavor, *queues = objects.queue(self.namespace.name, self.name, own, quota, preemption=policy)
        queues[0]["spec"]["resourceGroups"][0]["flavors"][0]["name"] = own
        for obj in (flavor | {"metadata": {"name": own}, "spec": self.nodes.pool(own, 2 * RANKS)}, *queues):
            self.namespace.apply(obj)
        wait_until(lambda: is_active(self.namespace.get("LocalQueue", self.name)), "the queue")

    def _urgent_job(self) -> Object:
        job = urgent_job(self.namespace.priority_class(100))
        job["metadata"]["name"] = f"urgent-{self.name}"
        job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = self.name
        job["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": GPUS}}
        return job


class Release:
    def __init__(
        self, stack: ExitStack, namespace: Namespace, nodes: Nodes, jobs: int, faults: list[str]
    ) -> None:
        self.stack, self.namespace = stack, namespace
        namespace.pvc("training")
        self.jobs = [Job(namespace, nodes, number, faults) for number in range(jobs)]
        for kind in ("Workload", "Pod", "JobSet"):
            nodes.watch(kind, namespace.name, lambda obj, gone, kind=kind: self._see(kind, obj, gone))

    def deploy(self, folder: Path, arguments: Object, code: Path | None = None) -> None:
        account = least_privileged(self.namespace, also=["airflow-trainer-lost-pods"])
        settings = {
            "AIRFLOW_CONN_KUBERNETES_DEFAULT": connection(
                self.namespace, account, folder.with_suffix(".json")
            ),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "BENCH_FAULTY": json.dumps(ARGUMENTS | arguments),
        }
        self.airflow = self.stack.enter_context(airflow_on(self.namespace, folder, DAGS, code, settings))
        self.namespace.queue("open")
        assert (run := self.airflow.trigger("warm_up")).ends() == "success"
        assert ("restarts" in run.result("step_0")) == (code is None), "It runs the other release."

    def _see(self, kind: str, obj: Object, gone: bool) -> None:
        text = json.dumps(obj["spec"])
        for job in self.jobs:
            if f"/training/{job.name}" in text:
                job.see(kind, obj, gone)


def _after(seconds: float, action: Callable[[], object]) -> None:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()


def _rounded(figures: Object) -> Object:
    return {key: round(value, 1) if isinstance(value, float) else value for key, value in figures.items()}


def _medians(rows: list[Object]) -> Object:
    keys = {key: None for row in rows for key in row if key != "fault"}
    return _rounded({key: statistics.median(row[key] for row in rows if key in row) for key in keys})


def figures_of(starts: list[Object], costs: list[Object]) -> Object:
    by_fault = {fault: [cost for cost in costs if cost["fault"] == fault] for fault in FAULTS}
    return {
        "first_start": _medians(starts),
        "faults": {fault: _medians(rows) for fault, rows in by_fault.items() if rows},
        "lost": round(sum(cost["lost"] for cost in costs)),
    }


def targets(now: Object, before: Object) -> list[Object]:
    def recovery(figures: Object) -> float:
        slowest = max(figures["faults"][fault]["until_all_run"] for fault in (HANG, GPU_FAULT, DEAD_NODE))
        return float(slowest / figures["first_start"]["from_trigger"])

    beyond = now["faults"][HANG]["until_restart"] - STALL_TIMEOUT
    return [
        target("Seconds from a hang to the restart, beyond `stall_timeout`", beyond, 5),
        target(
            "From noticing a fault until all pods run, over a first start", recovery(now), 2, recovery(before)
        ),
        target(
            "Accelerator-seconds lost to a series of faults", now["lost"], before["lost"] / 10, before["lost"]
        ),
    ]


def report(now: Object, before: Object) -> bool:
    keys, both = ("until_all_run", "lost"), (now, before)
    rows = [[f"A {f}", *(each["faults"][f][key] for key in keys for each in both)] for f in FAULTS]
    # 63bd69e loses each further second of run_timeout in full, once for each job.
    even_at = RUN_TIMEOUT + (10 * now["lost"] - before["lost"]) / (JOBS * RANKS * GPUS)
    before |= {"hours_of_run_timeout_at_which_it_loses_tenfold": round(even_at / HOUR, 1)}
    rows.append(["A first start", *(each["first_start"]["from_trigger"] for each in both), None, None])
    show(["Fault", "Seconds until all pods run", "63bd69e", "Accelerator-seconds lost", "63bd69e"], rows)
    projected = {seconds: projection(now["faults"], seconds) for seconds in SAVE_SECONDS}
    show(
        ["Percent of the time", *(f"A save takes {seconds} s" for seconds in projected)],
        [[name, *(each[name] for each in projected.values())] for name in projected[SAVE_SECONDS[0]]],
    )
    return record(
        "goodput", targets(now, before), {"today": now, FIRST_RELEASE: before, "projection": projected}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=JOBS)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--only", choices=["today", FIRST_RELEASE])
    parser.add_argument("--run-timeout", type=float, default=RUN_TIMEOUT, help="of 63bd69e, in seconds")
    options = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sandbox = stack.enter_context(sandbox_in(scratch))
        stack.enter_context((nodes := Nodes(sandbox.paths)).running())
        ways = {
            "today": (RECOVERY, None),
            FIRST_RELEASE: (RETRIES | {"run_timeout": options.run_timeout}, first_release(scratch)),
        }
        releases = {
            name: Release(
                stack,
                stack.enter_context(closing(Namespace(sandbox, name))),
                nodes,
                options.jobs,
                options.faults,
            )
            for name in ([options.only] if options.only else reversed(ways))
        }
        with ThreadPoolExecutor() as threads:
            list(
                threads.map(lambda name: releases[name].deploy(scratch / f"of-{name}", *ways[name]), releases)
            )
        threads = stack.enter_context(ThreadPoolExecutor(2 * options.jobs))
        stack.callback(_ending.set)
        starts, series = {name: [] for name in releases}, {name: [] for name in releases}
        for name, release in releases.items():
            for job in release.jobs:
                starts[name].append(job.start(release.airflow))
                series[name].append(threads.submit(job.suffer))
        figures = {
            name: figures_of(starts[name], [cost for each in series[name] for cost in each.result()])
            for name in releases
        }
    print(json.dumps(figures, indent=2))
    if sys.argv[1:]:
        return 0
    return 0 if report(figures["today"], figures[FIRST_RELEASE]) else 1


if __name__ == "__main__":
    sys.exit(main())
