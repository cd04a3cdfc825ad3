"""A real Airflow with our plugin, on the sandbox."""

import json
import socket
import threading
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.airflow import Airflow
from tests.support.browser import browsing, chromium
from tests.support.rbac import least_privileged
from tests.support.sandbox import Namespace

VIEWERS = [f"{name}:viewer" for name in ("sweep", "team_a", "no_xcom", "no_task_instance")]


@pytest.fixture(scope="package")
def statsd():
    lines = []

    def listen():
        with suppress(OSError):
            while packet := server.recv(65536):
                lines.extend(line for line in packet.decode().splitlines() if ".trainer." in line)

    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        threading.Thread(target=listen, daemon=True).start()
        yield SimpleNamespace(port=server.getsockname()[1], lines=lines)


@pytest.fixture(scope="package")
def site(sandbox, statsd, tmp_path_factory):
    chromium()
    folder = tmp_path_factory.mktemp("plugin")
    with closing(Namespace(sandbox, "plugin")) as namespace:
        namespace.queue("queue", {"nvidia.com/gpu": 2})
        kubeconfig = namespace.kubeconfig(folder / "kubeconfig", least_privileged(namespace))
        extra = {"kube_config_path": str(kubeconfig), "namespace": namespace.name}
        settings = {
            "AIRFLOW__API__AUTO_REFRESH_INTERVAL": "30",  # Redrawing Airflow's own page is most of the CPU.
            "AIRFLOW__CORE__AUTH_MANAGER": "tests.plugin.auth.OneDagEach",
            "AIRFLOW__CORE__PARALLELISM": "2",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(["admin:admin", *VIEWERS]),
            "AIRFLOW__METRICS__STATSD_ON": "True",
            "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
            "AIRFLOW__METRICS__STATSD_PORT": str(statsd.port),
            "AIRFLOW__TRAINER__GRAFANA_URL": "https://grafana.invalid/d/gpu?job={namespace}/{name}&run={run_id}",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        with closing(Airflow(folder / "airflow", Path(__file__).parent / "dags", settings)) as airflow:
            airflow.start()
            # In the database, so that workers and the triggerer have to ask their supervisors for it.
            connection = {"connection_id": "kubernetes_default", "conn_type": "kubernetes"}
            airflow.request("POST", "/connections", connection | {"extra": json.dumps(extra)})
            yield SimpleNamespace(airflow=airflow, namespace=namespace, gates=namespace.pvc("gates"))


# Playwright's event loop must be gone before a test that needs another.
@pytest.fixture(scope="module")
def browser(site):
    with browsing(site.airflow.url) as browser:
        browser.log_in("admin", site.airflow.password)
        yield browser
