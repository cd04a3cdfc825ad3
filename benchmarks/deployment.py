"""A real Airflow on PostgreSQL, with a sandbox for its jobs."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from airflow_trainer_provider._sandbox.sandbox import Sandbox
from benchmarks.releases import ROOT
from tests.support.airflow import Airflow
from tests.support.rbac import least_privileged
from tests.support.sandbox import Namespace


@contextmanager
def sandbox_in(folder: Path) -> Iterator[Sandbox]:
    """The sandbox at $AIRFLOW_TRAINER_SANDBOX if that is up, or else a new one."""
    if os.environ.get("AIRFLOW_TRAINER_SANDBOX") and (running := Sandbox()).is_up():
        yield running
        return
    sandbox = Sandbox(folder / "sandbox", print)
    try:
        sandbox.up()
        yield sandbox
    finally:
        sandbox.down()


def connection(namespace: Namespace, account: str, kubeconfig: Path) -> str:
    extra = {"kube_config_path": str(namespace.kubeconfig(kubeconfig, account)), "namespace": namespace.name}
    return json.dumps({"conn_type": "kubernetes", "extra": extra})


@contextmanager
def airflow_on(
    namespace: Namespace,
    folder: Path,
    dags: Path,
    code: Path | None = None,
    settings: Mapping[str, str] | None = None,
) -> Iterator[Airflow]:
    """It runs the package in `code`, or else today's, under the shipped Role."""
    folder.mkdir(parents=True, exist_ok=True)
    login = connection(namespace, least_privileged(namespace), folder / "kubeconfig")
    ours = {"AIRFLOW_CONN_KUBERNETES_DEFAULT": login, "PYTHONPATH": f"{code or ROOT}:{ROOT}"}
    with closing(Airflow(folder / "airflow", dags, ours | dict(settings or {}))) as airflow:
        airflow.start()
        yield airflow
