"""What it costs to wait for many jobs, beside the peers: `python -m benchmarks.waiting`.

docs/performance.md gives the method.
"""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from uv import find_uv_bin

from airflow_trainer_provider._local.cache import cache_dir
from airflow_trainer_provider._objects import Object, name_of
from benchmarks.deployment import administrator, requests_of, sandbox_in
from benchmarks.releases import ROOT
from benchmarks.results import record, show, target
from benchmarks.stage import Stage, described
from tests.support.rbac import least_privileged
from tests.support.sandbox import Namespace, wait_until

HERE = Path(__file__).parent
SDK = "kubeflow==0.5.0"
FEW, MANY, ENDINGS = 100, 1000, 15
# Ours has to span a renewal of its watches. The peers poll, so a shorter look gives the same rate.
WINDOW_SECONDS = {"ours": 90, "provider": 30, "sdk": 20, "raw_watch": 20}
IMPORTS = {
    "ours": "airflow_trainer_provider.operators",
    "provider": "airflow.providers.cncf.kubernetes.operators.kueue",
}


class Subject:
    """A running waiter, with a service account of its own so that the audit log can tell its requests."""

    def __init__(self, name: str, stage: Stage, jobs: list[Object], folder: Path) -> None:
        self.name, self._namespace = name, stage.namespace
        self._account = (
            least_privileged(stage.namespace) if name == "ours" else administrator(stage.namespace)
        )
        kubeconfig = stage.namespace.kubeconfig(folder / "kubeconfig", self._account)
        (folder / "jobs.json").write_text(json.dumps([described(job) for job in jobs]))
        self.news: list[Object] = []
        listening, telling = os.pipe()
        connection = {"conn_type": "kubernetes", "extra": {"kube_config_path": str(kubeconfig)}}
        settings = {"KUBECONFIG": str(kubeconfig), "AIRFLOW_CONN_BENCH": json.dumps(connection)}
        with (folder / f"{name}.log").open("w") as log:
            self.process = psutil.Popen(
                [
                    _sdk_python() if name == "sdk" else sys.executable,
                    HERE / "subjects.py",
                    name,
                    folder / "jobs.json",
                ],
                env=os.environ | settings | {"NEWS_FD": str(telling)},
                pass_fds=[telling],
                stdout=log,
                stderr=log,
            )
        os.close(telling)
        self._log = folder / f"{name}.log"
        threading.Thread(
            target=lambda: self.news.extend(map(json.loads, os.fdopen(listening))), daemon=True
        ).start()
        self._started = wait_until(lambda: self.told("started"), f"{name} to start")[0]

    def told(self, key: str) -> list[Object]:
        assert self.process.poll() is None, self._log.read_text()[-3000:]
        return [each for each in self.news if key in each]

    def cpu(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def settle(self, jobs: int) -> float:
        """Wait until it has taken every job on, and return the CPU seconds that this took."""
        if self.name == "ours":
            wait_until(lambda: self._requests(0, "patch") >= jobs, "a record on every job", 900)
        time.sleep(15)
        return self.cpu() - self._started["cpu"]

    def idle_cost(self) -> Object:
        began, cpu = time.time(), self.cpu()
        time.sleep(WINDOW_SECONDS[self.name])
        seconds = time.time() - began
        return {
            "cpu_percent": round((self.cpu() - cpu) / seconds * 100, 3),
            "requests_a_minute": round(self._requests(began) / seconds * 60, 1),
            "megabytes": round(self.process.memory_info().rss / 1e6, 1),
            "longest_stall_seconds": max(
                (round(each["stall"], 3) for each in self.told("stall")), default=None
            ),
        }

    def delay(self, job: Object, ended_at: float) -> float:
        news = wait_until(lambda: [n for n in self.told("ended") if n["ended"] == name_of(job)], "the event")
        return float(news[0]["at"] - ended_at)

    def _requests(self, since: float, verb: str | None = None) -> int:
        verbs = requests_of(self._namespace, self._account, since)
        return verbs[verb] if verb else verbs.total()


@contextmanager
def started(name: str, stage: Stage, jobs: list[Object], folder: Path) -> Iterator[Subject]:
    subject = Subject(name, stage, jobs, folder)
    try:
        yield subject
    finally:
        subject.process.kill()
        subject.process.wait()


def measure(name: str, stage: Stage, count: int, folder: Path) -> Object:
    kind = "Job" if name == "provider" else "TrainJob"
    jobs = stage.queued(kind, count)
    if name == "ours":
        stage.forget(jobs[:FEW])
    with started(name, stage, jobs, folder) as subject:
        take_on = subject.settle(count)
        figures = subject.idle_cost() | ({"take_on_cpu_seconds": round(take_on, 2)} if name == "ours" else {})
        if name == "ours" and count == MANY:
            with stage.busy():
                figures["in_a_busy_namespace"] = subject.idle_cost()
    if count == FEW:
        ending = stage.running(kind, ENDINGS)
        with started(name, stage, jobs + ending, folder) as subject:
            subject.settle(ENDINGS)
            ended_at = [stage.end(job) for job in ending]
            figures["delay_seconds"] = round(statistics.median(map(subject.delay, ending, ended_at)), 4)
    print(name, count, figures, flush=True)
    return figures


def import_figures(folder: Path) -> Object:
    """The peer has the bytecode that installing leaves. So does our copy, once it has been timed without."""
    package = "airflow_trainer_provider"
    shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    from_source = import_seconds(IMPORTS["ours"], folder)
    compileall.compile_dir(folder / package, quiet=1)
    compiled = {name: import_seconds(module, folder) for name, module in IMPORTS.items()}
    return compiled | {"ours_without_bytecode": from_source}


def import_seconds(module: str, folder: Path) -> float:
    before = "from time import process_time as now; from airflow.sdk import DAG, BaseOperator"
    code = f"{before}; began = now(); import {module}; print(now() - began)"
    runs = [subprocess.check_output([sys.executable, "-Bc", code], cwd=folder).split()[-1] for _ in range(3)]
    return round(statistics.median(map(float, runs)), 3)


def targets(figures: Object) -> list[Object]:
    few, many = (figures["ours"][str(count)] for count in (FEW, MANY))
    peer_few, peer_many = (figures["provider"][str(count)] for count in (FEW, MANY))
    imports = figures["import_seconds"]
    rows = [
        (
            "API requests a minute, 1,000 queued jobs",
            many["requests_a_minute"],
            peer_many["requests_a_minute"] / 200,
        ),
        (
            "Seconds from a job's end to the event, 100 waiting",
            few["delay_seconds"],
            peer_few["delay_seconds"] / 50,
        ),
        ("Percent of a core while 1,000 jobs wait", many["cpu_percent"], peer_many["cpu_percent"] / 50),
        ("KB of memory per waiting job", (many["megabytes"] - few["megabytes"]) * 1000 / (MANY - FEW), 100),
        (
            "Longest stall of the event loop, seconds",
            max(each["longest_stall_seconds"] for each in (few, many)),
            0.2,
        ),
        (
            "CPU to take on 1,000 jobs, against 100",
            many["take_on_cpu_seconds"] / few["take_on_cpu_seconds"],
            12,
        ),
        ("CPU seconds to import the operators, over airflow.sdk", imports["ours"], imports["provider"] / 10),
    ]
    return [target(*row) for row in rows]


def show_peers(figures: Object) -> None:
    names = {
        "ours": "This provider",
        "provider": "Kubernetes provider",
        "sdk": "Kubeflow SDK",
        "raw_watch": "One raw watch",
    }
    rows = [
        [f"{what}, {count:,} jobs", *(figures[name][str(count)].get(key) for name in names)]
        for what, key, counts in (
            ("Requests a minute", "requests_a_minute", (FEW, MANY)),
            ("Percent of a core", "cpu_percent", (FEW, MANY)),
            ("Seconds from a job's end to the event", "delay_seconds", (FEW,)),
            ("Longest stall of the event loop, seconds", "longest_stall_seconds", (MANY,)),
        )
        for count in counts
    ]
    imports = ["CPU seconds to import the operators", *map(figures["import_seconds"].get, names)]
    show(["While jobs wait", *names.values()], [*rows, imports])


def _sdk_python() -> Path:
    """The SDK cannot be installed beside the Kubernetes provider."""
    venv = cache_dir() / "benchmark-sdk"
    subprocess.run([find_uv_bin(), "venv", "-q", "--allow-existing", "-p", sys.executable, venv], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "-q", "-p", venv, SDK], check=True)
    return venv / "bin" / "python"


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["AIRFLOW_HOME"] = f"{scratch}/airflow"
        figures: Object = {
            "sdk_version": SDK,
            "import_seconds": import_figures(Path(scratch, "imported")),
        }
        with sandbox_in(Path(scratch)) as sandbox:
            stage = Stage(Namespace(sandbox, "bench"))
            for count in (FEW, MANY):
                for name in ("ours", "raw_watch", "sdk", "provider"):
                    figures.setdefault(name, {})[str(count)] = measure(name, stage, count, Path(scratch))
    met = record("waiting", targets(figures), figures)
    show_peers(figures)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
