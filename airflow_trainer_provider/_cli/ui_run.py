"""Runs Airflow's parts until it is interrupted. `airflow standalone` would open log servers to the network."""

import json
import os
import secrets
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from airflow_trainer_provider._cli.own_airflow import airflow_variables, local_backend
from airflow_trainer_provider._cli.ui_dags import DagFolders
from airflow_trainer_provider._local.daemons import Daemon
from airflow_trainer_provider._steps.files import read_json
from airflow_trainer_provider._steps.locks import lock
from airflow_trainer_provider.exceptions import InvalidInputError, TrainerError

_HOST = "127.0.0.1"
_USER = "admin"
_PASSWORDS = "trainer-ui-passwords.json"
_AIRFLOW = (sys.executable, "-P", "-m", "airflow")
_PARTS = {
    "api-server": [],
    "dag-processor": [],
    "scheduler": ["--skip-serve-logs"],
    "triggerer": ["--skip-serve-logs"],
}
_START_SECONDS = 600
_STOP_SECONDS = 10
_STOPPED = "was stopped with the UI, when `airflow-trainer ui` ended. Clear the task to run it again."


def run_ui(home: Path, port: int, own_dags: Path | None = None) -> None:
    dags = DagFolders.of(home, own_dags)
    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.default_int_handler)
    parts = [Daemon(home / "parts", name) for name in _PARTS]
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        password = stack.enter_context(_claimed(home))
        _stop(parts)  # Those of a run that was killed.
        port = _free(port)
        dags.prepare()
        variables = airflow_variables(home, dags.own) | dags.variables() | _variables(home, port)
        variables |= stack.enter_context(local_backend(home / "trainer", last_words=_STOPPED))
        print(f"Starting Airflow in {home}", flush=True)
        _migrate(home, variables)
        stack.callback(_stop, parts)
        for part in parts:
            part.start([*_AIRFLOW, part.name, *_PARTS[part.name]], variables)
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(port):
            if time.monotonic() > deadline:
                raise TrainerError(
                    f"Airflow did not start in {_START_SECONDS} s. See the logs in {parts[0].folder}"
                )
            _watch(parts)
        print(f"\nAddress:   http://{_HOST}:{port}\nUser:      {_USER}\nPassword:  {password}\n")
        print(f"Put your own DAGs in {dags.own}\nAirflow lists a new one within seconds.\n")
        print("Trigger a DAG and open its Training tab. Ctrl-C stops Airflow and its jobs.", flush=True)
        while True:
            _watch(parts)
            dags.hide_shipped()


@contextmanager
def _claimed(home: Path) -> Iterator[str]:
    """Yields the password. Its file also marks the folder as ours, as another Airflow's must not be migrated."""
    file = home / _PASSWORDS
    with ExitStack() as stack:
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not file.exists() and any(home.iterdir()):
                raise InvalidInputError(f"{home} already holds other files. Choose an empty --home.")
            file.touch(mode=0o600)
            if not stack.enter_context(lock(file, wait=False)):
                raise InvalidInputError(f"Airflow is already running in {home}. Use that, or another --home.")
            password = (read_json(file) or {}).get(_USER) or secrets.token_hex(8)
            file.write_text(json.dumps({_USER: password}))
        except OSError as error:
            raise InvalidInputError(
                f"Cannot write to {home}: {error.strerror}. Choose another --home."
            ) from None
        yield password


def _free(port: int) -> int:
    try:
        with socket.create_server((_HOST, port)) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        raise InvalidInputError(
            f"Cannot use port {port}: {os.strerror(error.errno or 0)}. Choose another --port."
        ) from None


def _variables(home: Path, port: int) -> dict[str, str]:
    return {
        "AIRFLOW__API__BASE_URL": f"http://{_HOST}:{port}",
        "AIRFLOW__API__HOST": _HOST,
        "AIRFLOW__API__PORT": str(port),
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
        "AIRFLOW__CORE__PARALLELISM": "4",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": f"{_USER}:admin",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / _PASSWORDS),
        "AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE": "True",
        "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",  # The API server shares the CPU with training.
        "no_proxy": ",".join(filter(None, [_HOST, os.environ.get("no_proxy") or os.environ.get("NO_PROXY")])),
    }


def _migrate(home: Path, variables: dict[str, str]) -> None:
    done = subprocess.run(
        [*_AIRFLOW, "db", "migrate"], env=variables, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise TrainerError(f"Airflow could not set up its database.\n{(done.stdout + done.stderr)[-2000:]}")
    with closing(sqlite3.connect(home / "airflow.db")) as database:
        database.execute("PRAGMA journal_mode=WAL")  # Otherwise each write blocks the other parts' reads.


def _is_healthy(port: int) -> bool:
    with (
        suppress(HTTPException, OSError, ValueError),
        closing(HTTPConnection(_HOST, port, timeout=10)) as server,
    ):
        server.request("GET", "/api/v2/monitor/health")
        return all(part["status"] == "healthy" for part in json.load(server.getresponse()).values())
    return False


def _watch(parts: Sequence[Daemon]) -> None:
    time.sleep(1)
    for part in parts:
        if not part.process():
            raise TrainerError(f"Airflow's {part.name} has stopped. See {part.log}\n{part.last_words()}")


def _stop(parts: Sequence[Daemon]) -> None:
    """The API server goes last, as a task that is on a worker tells it to carry on after the next start."""
    server, *others = parts
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda part: part.stop(_STOP_SECONDS), others))
    server.stop(_STOP_SECONDS)
