"""What running jobs cost a real triggerer, beside the peers: `python -m benchmarks.running`.

With `--jobs` or `--seconds` it only prints. docs/performance.md gives the method.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

from airflow_trainer_provider._objects import Object, labels_of, name_of
from benchmarks.deployment import DAGS, administrator, connection, requests_of, sandbox_in
from benchmarks.releases import FIRST_RELEASE, ROOT, first_release
from benchmarks.results import record, show, target
from benchmarks.stage import PRINT_SECONDS, Stage, described
from tests.support.airflow import Airflow
from tests.support.rbac import least_privileged
from tests.support.sandbox import Namespace, wait_until

JOBS = 300
PEER = "KubernetesPodOperator"
# Ours has to span five minutes, for its writes. It goes last, when the logs and the curves are longest.
WINDOW_SECONDS = {PEER: 20, FIRST_RELEASE: 45, "today": 300}
CATCH_UP_SECONDS, LAG_SECONDS = 30, 20
WRITES = {"create", "update", "patch", "delete"}
_ROWS = {
    "Percent of a core": "cpu_percent",
    "Of that, in the supervisor": "of_it_in_the_supervisor",
    "Requests to Kubernetes a minute": "requests_a_minute",
    "Lines relayed, over lines printed": "lines_relayed_over_printed",
    "Age of the oldest Training tab, seconds": "oldest_tab_seconds",
}

# What Airflow's API server stores when a worker defers.
_DEFER = """
import json, os
from datetime import datetime
from airflow.models import TaskInstance, Trigger
from airflow.utils.session import create_session

with open(os.environ["AIRFLOW_HOME"] + "/triggers.json") as file, create_session() as session:
    triggers = json.load(file)
    for task in session.query(TaskInstance).all():
        classpath, arguments = triggers[task.task_id]
        if began := arguments.get("trigger_start_time"):
            arguments["trigger_start_time"] = datetime.fromisoformat(began)
        task.trigger = Trigger(classpath, arguments)
        task.state, task.next_method, task.try_number = "deferred", "execute_complete", 1
"""


class Triggerer:
    """Airflow's database, with a deferred task for each job, and one subject's triggerer at a time."""

    def __init__(self, airflow: Airflow, stage: Stage, jobs: list[Object], released: Path) -> None:
        self._airflow, self._stage, self._jobs, self._released = airflow, stage, jobs, released
        self._logs = airflow.home / "logs" / "dag_id=bench"

    def measure(self, subject: str, seconds: float) -> Object:
        account = self.start(subject)
        try:
            figures = self.cost(account, seconds)
            waiting = self._airflow.sql("select count(*) from task_instance where state = 'deferred'")
            assert waiting == [(len(self._jobs),)], self._airflow.output("triggerer")[-3000:]
        finally:
            self.stop()
        print(subject, figures, flush=True)
        return figures

    def start(self, subject: str) -> str:
        """Returns its service account, once it has taken every job on."""
        airflow, namespace = self._airflow, self._stage.namespace
        account = administrator(namespace) if subject == PEER else least_privileged(namespace)
        self._stage.forget(self._jobs)
        airflow.sql("delete from xcom returning 1")
        triggers = self._pod_triggers() if subject == PEER else self._our_triggers()
        (airflow.home / "triggers.json").write_text(json.dumps(triggers))
        airflow.python(_DEFER)
        airflow.triggerer_settings = {
            "AIRFLOW_CONN_BENCH": connection(namespace, account, airflow.home / "kubeconfig"),
            "PYTHONPATH": str(self._released if subject == FIRST_RELEASE else ROOT),
        }
        self._earlier_logs = set(self._logs.rglob("*.log"))
        airflow.start_triggerer()
        wait_until(
            lambda: time.sleep(1) or self._has_taken_on(subject), f"{subject} to take the jobs on", 600
        )
        self._catch_up()
        return account

    def stop(self) -> None:
        self._airflow.stop(self._airflow.triggerers.pop(), signal.SIGKILL)

    def cost(self, account: str, seconds: float) -> Object:
        supervisor = psutil.Process(self._airflow.triggerers[-1].pid)
        runners = supervisor.children(recursive=True)
        lines, cpu, began = sum(self._lines()), (_cpu([supervisor]), _cpu(runners)), time.time()
        time.sleep(seconds)
        shares = [
            (now - then) / seconds * 100
            for now, then in zip((_cpu([supervisor]), _cpu(runners)), cpu, strict=True)
        ]
        [(age,)] = self._airflow.sql("select extract(epoch from now() - min(timestamp)) from xcom")
        jobs, relayed = len(self._jobs), sum(self._lines()) - lines
        verbs = requests_of(self._stage.namespace, account, began, began + seconds)
        return {
            "seconds": seconds,
            "cpu_percent": round(sum(shares), 1),
            "of_it_in_the_supervisor": round(shares[0], 1),
            "lines_relayed_over_printed": round(relayed / (jobs * seconds / PRINT_SECONDS), 2),
            "oldest_tab_seconds": age and round(age),
            "requests_a_minute": round(verbs.total() / seconds * 60),
            "writes_a_job_in_5_minutes": round(sum(verbs[each] for each in WRITES) / jobs / seconds * 300, 2),
        }

    def _has_taken_on(self, subject: str) -> bool:
        [(tabs,)] = self._airflow.sql("select count(*) from xcom")
        return sum(map(bool, self._lines())) == len(self._jobs) and (
            subject == PEER or tabs == len(self._jobs)
        )

    def _catch_up(self) -> None:
        """Let it relay what was printed before it came. A subject that fills a core never does."""
        give_up_at = time.time() + CATCH_UP_SECONDS
        while time.time() < give_up_at and sum(self._lines()) < self._stage.printed(self._jobs, LAG_SECONDS):
            time.sleep(1)

    def _lines(self) -> list[int]:
        """How many of its job's lines are in each task's log."""
        logs = set(self._logs.rglob("*.log")) - self._earlier_logs
        return [log.read_bytes().count(b"learning_rate") for log in logs]

    def _our_triggers(self) -> Object:
        classpath = "airflow_trainer_provider.triggers._JobTrigger"
        return {name_of(job): (classpath, described(job)["trigger"]) for job in self._jobs}

    def _pod_triggers(self) -> Object:
        classpath = "airflow.providers.cncf.kubernetes.triggers.pod.KubernetesPodTrigger"
        return {
            labels_of(pod).get("jobset.sigs.k8s.io/jobset-name"): (
                classpath,
                {
                    "pod_name": name_of(pod),
                    "pod_namespace": pod["metadata"]["namespace"],
                    "trigger_start_time": pod["metadata"]["creationTimestamp"],
                    "base_container_name": "node",
                    "kubernetes_conn_id": "bench",
                    "logging_interval": PRINT_SECONDS,
                },
            )
            for pod in self._stage.namespace.list("Pod")
        }


def _cpu(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def set_up(airflow: Airflow, stage: Stage, count: int) -> Triggerer:
    with ThreadPoolExecutor(1) as thread:
        database = thread.submit(airflow.start_database)
        jobs = stage.printing(count)
        database.result()
    airflow.environment["BENCH_JOBS"] = " ".join(map(name_of, jobs))
    airflow.cli("dags", "reserialize")
    airflow.cli("dags", "trigger", "--run-id", "bench", "bench")
    return Triggerer(airflow, stage, jobs, first_release(airflow.home))


def targets(figures: Object) -> list[Object]:
    now, before, peer = (figures[subject] for subject in ("today", FIRST_RELEASE, PEER))
    cpu, writes = "cpu_percent", "writes_a_job_in_5_minutes"
    name = f"Percent of a core for {JOBS} jobs that print every {PRINT_SECONDS} s"
    return [
        target(name, now[cpu], before[cpu] / 5, before[cpu]),
        target(f"The same, against `{PEER}`", now[cpu], peer[cpu], before[cpu]),
        target("Writes to Kubernetes for a running job in 5 minutes", now[writes], 1, before[writes]),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=JOBS)
    parser.add_argument("--seconds", type=float, help="for each subject")
    asked = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        sandbox_in(Path(scratch)) as sandbox,
        closing(Airflow(Path(scratch, "airflow"), DAGS)) as airflow,
        closing(Stage(Namespace(sandbox, "running"))) as stage,
    ):
        triggerer = set_up(airflow, stage, asked.jobs)
        figures = {
            name: triggerer.measure(name, asked.seconds or usual) for name, usual in WINDOW_SECONDS.items()
        }
    if asked.jobs != JOBS or asked.seconds:
        return 0
    met = record("running", targets(figures), figures)
    subjects = ("today", FIRST_RELEASE, PEER)
    rows = [[what, *(figures[subject][key] for subject in subjects)] for what, key in _ROWS.items()]
    show([f"With {JOBS} running jobs", "Today", *subjects[1:]], rows)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
