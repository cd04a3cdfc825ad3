"""A real Airflow on PostgreSQL, with a sandbox for its jobs."""

import json
import math
import os
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

from airflow_trainer_provider._sandbox.sandbox import Sandbox
from benchmarks.releases import ROOT
from tests.support.airflow import Airflow
from tests.support.rbac import least_privileged
from tests.support.sandbox import Namespace

DAGS = Path(__file__).with_name("dags")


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


def administrator(namespace: Namespace) -> str:
    account = f"peer-{uuid.uuid4().hex[:6]}"
    namespace.apply(
        {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": account},
            "roleRef": {
                "apiGroup": "rbac.authorization.k8s.io",
                "kind": "ClusterRole",
                "name": "cluster-admin",
            },
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace.name}],
        }
    )
    return account


def requests_of(namespace: Namespace, account: str, since: float, until: float = math.inf) -> Counter[str]:
    """How many requests of each verb the API server's audit log has from a service account."""
    with namespace.sandbox.audit_log.open() as log:
        entries = [json.loads(line) for line in log if f":{account}" in line and line.endswith("\n")]
    verbs = {
        entry["auditID"]: entry["verb"]
        for entry in entries
        if since <= datetime.fromisoformat(entry["requestReceivedTimestamp"]).timestamp() < until
    }
    return Counter(verbs.values())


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
