"""A real Airflow on loopback: API server, scheduler with the LocalExecutor, and triggerers."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import closing, suppress
from pathlib import Path

import httpx
import psutil
import psycopg2

from tests.support.postgres import Postgres
from tests.support.processes import signal_family
from tests.support.sandbox import wait_until

FINISHED = {"success", "failed", "skipped", "upstream_failed"}
# Tasks are forked from the scheduler, and importing these is most of what a trivial one costs.
_PRELOAD = """
import sys
if "scheduler" in sys.argv:
    import aiohttp, kubernetes_asyncio
    from kubernetes import client, config, utils, watch
    client.V1Deployment, client.V1Pod, client.V1Job, client.CoreV1Api
"""


class Airflow:
    """`settings` are further environment variables for all of its processes."""

    def __init__(self, home, dags, settings=None):
        self.home = Path(home)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._database = Postgres(self.home / "database")
        self.environment = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__CORE__MAX_ACTIVE_RUNS_PER_DAG": "256",
            "AIRFLOW__CORE__PARALLELISM": "6",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(self.home / "passwords.json"),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": self._database.url,
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",  # Its first answer is slow.
            "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "2",
            **(settings or {}),
        }
        self.password = secrets.token_hex(8)
        self.triggerers = []
        self.triggerer_settings = {}
        self._processes = []
        self._http = httpx.Client(base_url=self.url, timeout=120)

    def start_database(self):
        (self.home / "config").mkdir(parents=True, exist_ok=True)
        (self.home / "config" / "airflow_local_settings.py").write_text(_PRELOAD)
        (self.home / "passwords.json").write_text(json.dumps({"admin": self.password}))
        self._processes.append(self._database.start())
        self.cli("db", "migrate")

    def start(self):
        self.start_database()
        server = self._spawn("api-server")
        self.cli("dags", "reserialize")
        self._scheduler = self._spawn("scheduler", "--skip-serve-logs")
        self.start_triggerer()

        def logged_in():
            assert server.poll() is None, self.output("api-server")
            with suppress(httpx.TransportError):
                return self._http.post("/auth/token", json={"username": "admin", "password": self.password})

        self._http.headers["Authorization"] = (
            f"Bearer {wait_until(logged_in, 'Airflow', 300).json()['access_token']}"
        )
        # The first request builds the workers' API, for longer than a supervisor of 3.1.0 waits.
        self._http.get("/execution/health")
        errors = self.request("GET", "/importErrors")["import_errors"]
        assert not errors, errors

    def close(self):
        for process in reversed(self._processes):
            # PostgreSQL, the first, has shared memory to give back.
            self.stop(process, signal.SIGQUIT if process is self._processes[0] else signal.SIGKILL)
        self._http.close()

    def cli(self, *arguments):
        done = subprocess.run(["airflow", *arguments], env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, code):
        return subprocess.check_output([sys.executable, "-c", code], env=self.environment, text=True)

    def sql(self, statement, *values):
        address = self._database.url.replace("+psycopg2", "")
        with closing(psycopg2.connect(address)) as database, database, database.cursor() as cursor:
            cursor.execute(statement, values)
            return cursor.fetchall()

    def output(self, component):
        return (self.home / f"{component}.log").read_text()

    def start_triggerer(self):
        self.triggerers.append(self._spawn("triggerer", "--skip-serve-logs", **self.triggerer_settings))
        return self.triggerers[-1]

    def start_celery_worker(self):
        return self._spawn("celery", "worker", "--skip-serve-logs", "--without-gossip", "--without-mingle")

    def restart_scheduler(self):
        self.stop(self._scheduler, signal.SIGKILL)
        self._scheduler = self._spawn("scheduler", "--skip-serve-logs")

    def restart_triggerer(self, how=signal.SIGTERM):
        self.stop(self.triggerers.pop(), how)
        self.start_triggerer()

    def signal_own(self, pid, how):
        """Signal one process that this Airflow started."""
        live = [psutil.Process(process.pid) for process in self._processes if process.poll() is None]
        ours = {each.pid for process in live for each in process.children(recursive=True)}
        if pid not in ours:
            raise ProcessLookupError(pid)
        os.kill(pid, how)

    def stop(self, process, how):
        if process.poll() is None:
            signal_family(process, how) if how == signal.SIGKILL else process.send_signal(how)
            process.wait(120)

    def request(self, method, path, body=None, **query):
        response = self._http.request(method, f"/api/v2{path}", json=body, params=query)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def trigger(self, dag_id, run_id=None, **conf):
        run_id = run_id or f"run-{uuid.uuid4().hex[:8]}"
        self.request(
            "POST", f"/dags/{dag_id}/dagRuns", {"dag_run_id": run_id, "logical_date": None, "conf": conf}
        )
        return Run(self, dag_id, run_id)

    def _spawn(self, *arguments, **settings):
        with (self.home / f"{arguments[0]}.log").open("ab") as log:
            process = subprocess.Popen(
                ["airflow", *arguments],
                env=self.environment | settings,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)
        return process


class Run:
    """One DAG run. Methods are about its task `train`, unless told another."""

    def __init__(self, airflow, dag_id, run_id):
        self.airflow, self.dag_id, self.id = airflow, dag_id, run_id
        self.path = f"/dags/{dag_id}/dagRuns/{run_id}"

    def task(self, task="train"):
        return self.airflow.request("GET", f"{self.path}/taskInstances/{task}")

    def tasks(self, **query):
        found = []
        while page := self.airflow.request("GET", f"{self.path}/taskInstances", offset=len(found), **query)[
            "task_instances"
        ]:
            found += page
        return found

    def reaches(self, state, task="train", try_number=None):
        def reached():
            now = self.task(task)
            if try_number and now["try_number"] < try_number:
                return None
            assert now["state"] == state or now["state"] not in FINISHED, f"{now['state']}:\n{self.log(task)}"
            return now if now["state"] == state else None

        return wait_until(reached, f"{self.dag_id}.{task} to be {state}", 300)

    def ends(self, timeout=600):
        """Wait for the run's end, and return its state."""
        wait_until(
            lambda: self.airflow.request("GET", self.path)["state"] in FINISHED, "the run to end", timeout
        )
        return self.airflow.request("GET", self.path)["state"]

    def mark(self, state, task="train"):
        self.airflow.request("PATCH", f"{self.path}/taskInstances/{task}", {"new_state": state})

    def clear(self, task="train"):
        body = {"dry_run": False, "only_failed": False, "dag_run_id": self.id, "task_ids": [task]}
        self.airflow.request("POST", f"/dags/{self.dag_id}/clearTaskInstances", body)

    def signal_worker(self, how, task="train"):
        self.airflow.signal_own(self.reaches("running", task)["pid"], how)

    def lose_worker(self, task="train"):
        """Kill the task together with its supervisor, so that nobody tells Airflow."""
        pid = self.reaches("running", task)["pid"]
        supervisor = psutil.Process(pid).ppid()
        self.airflow.signal_own(supervisor, signal.SIGSTOP)
        for each in (pid, supervisor):
            self.airflow.signal_own(each, signal.SIGKILL)

    def miss_heartbeats(self):
        """Date the last heartbeat back, so that the scheduler notices a lost worker now."""
        assert self.airflow.sql(
            "update task_instance set last_heartbeat_at = now() - interval '1 day' where run_id = %s returning 1",
            self.id,
        )

    def result(self, task="train", map_index=-1, key="return_value"):
        path = f"{self.path}/taskInstances/{task}/xcomEntries/{key}"
        return self.airflow.request("GET", path, map_index=map_index, deserialize=True, stringify=False)[
            "value"
        ]

    def log(self, task="train"):
        """What every try wrote, on workers and triggerers, in order of time."""
        folder = (
            self.airflow.home / "logs" / f"dag_id={self.dag_id}" / f"run_id={self.id}" / f"task_id={task}"
        )
        entries = []
        for file in folder.rglob("*.log"):
            for line in file.read_text().splitlines():
                with suppress(ValueError):  # The last line may be half written.
                    entries.append(json.loads(line))
        entries.sort(key=lambda entry: entry.get("timestamp", ""))
        return "\n".join(map(_text, entries))

    def logs(self, text, task="train"):
        wait_until(lambda: text in self.log(task), f"{text!r} in the log of {self.dag_id}.{task}", 300)


def _text(entry):
    errors = [f"{error['exc_type']}: {error['exc_value']}" for error in entry.get("error_detail") or ()]
    return "\n".join([str(entry.get("event")), *errors])
