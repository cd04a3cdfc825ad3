"""More nodes for a sandbox, which can die. A sandbox has no node controller, so this plays that part too."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from airflow_trainer_provider._cluster.api import ApiError
from airflow_trainer_provider._local.host import now
from airflow_trainer_provider._local.pod_status import is_finished
from airflow_trainer_provider._objects import Object, name_of
from airflow_trainer_provider._sandbox import objects
from airflow_trainer_provider._sandbox.node import Node
from airflow_trainer_provider._sandbox.paths import SandboxPaths

POOL = "benchmark/pool"
GPUS = 8
_RESERVED = {"key": POOL, "effect": "NoSchedule"}
_UNREACHABLE = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}


class Nodes(Node):
    """They run their pods as the sandbox's own node does, whose log server finds those too."""

    def __init__(self, paths: SandboxPaths) -> None:
        super().__init__(paths)
        self._names: set[str] = set()
        self._dead: set[str] = set()
        self._deaf = socket.socket()  # It never listens, so a dead node's logs are refused.
        self._deaf.bind(("127.0.0.1", 0))

    @contextmanager
    def running(self) -> Iterator[None]:
        threading.Thread(target=asyncio.run, args=[self.serve()], daemon=True).start()
        try:
            yield
        finally:
            self._dead.clear()
            for name in self._names:
                self._admin.delete("Node", "", name)

    def pool(self, name: str, size: int) -> Object:
        """Add nodes that take only the pods of one ResourceFlavor, and return its spec."""
        for number in range(size):
            node = objects.node(self._paths)
            node["metadata"]["name"] = host = f"{name}-{number}"
            node["metadata"]["labels"] |= {"kubernetes.io/hostname": host, POOL: name}
            for kind in ("capacity", "allocatable"):
                node["status"][kind] = node["status"][kind] | {"nvidia.com/gpu": str(GPUS)}
            self._names.add(host)
            self._admin.request("POST", "/api/v1/nodes", node | {"spec": {"taints": [_RESERVED]}})
        return {"nodeLabels": {POOL: name}, "tolerations": [{"key": POOL, "operator": "Exists"}]}

    def watch(self, kind: str, namespace: str, handle: Callable[[Object, bool], None]) -> None:
        self._follow(self._admin.path(kind, namespace), handle)

    def is_dead(self, node: str | None) -> bool:
        return node in self._dead

    def kill(self, node: str) -> None:
        self._dead.add(node)
        self._serve_logs_at(node, self._deaf.getsockname()[1])

    def mark_unreachable(self, node: str) -> None:
        self._set(node, "Unknown", [_RESERVED, _UNREACHABLE])
        for pod in self._pods_on(node):
            self._add_condition(pod, type="Ready", status="False")

    def evict_from(self, node: str) -> None:
        for pod in self._pods_on(node):
            self._add_condition(pod, type="DisruptionTarget", status="True", reason="DeletionByTaintManager")
            self._admin.delete("Pod", pod["metadata"]["namespace"], name_of(pod))

    def replace(self, node: str) -> None:
        for pod in self._pods_on(node):
            self._admin.delete("Pod", pod["metadata"]["namespace"], name_of(pod), gracePeriodSeconds=0)
        self._dead.discard(node)
        self._serve_logs_at(node, self._paths.port("node"))
        self._set(node, "True", [_RESERVED])

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()

        def on_pod(pod: Object, gone: bool) -> None:
            if pod["spec"].get("nodeName") in self._names:
                loop.call_soon_threadsafe(self._on_pod, pod, gone)

        async with self._tasks:
            self._follow("/api/v1/pods", on_pod, fieldSelector=f"spec.nodeName!={objects.NODE}")
            await asyncio.Event().wait()

    async def report(self, pod: Object, status: Object) -> None:
        """A pod is removed only after its last report, so one on a dead node stays Terminating."""
        while pod["spec"]["nodeName"] in self._dead:  # noqa: ASYNC110 (another thread changes it)
            await asyncio.sleep(0.2)
        await super().report(pod, status)

    def _pods_on(self, node: str) -> list[Object]:
        pods = self._admin.request("GET", f"/api/v1/pods?fieldSelector=spec.nodeName={node}")["items"]
        return [pod for pod in pods if not is_finished(pod)]

    def _add_condition(self, pod: Object, **condition: str) -> None:
        path = self._admin.path("Pod", pod["metadata"]["namespace"], f"{name_of(pod)}/status")
        changes = {"status": {"conditions": [condition | {"lastTransitionTime": now()}]}}
        with suppress(ApiError):  # It may just have been deleted by force.
            self._admin.request("PATCH", path, changes, "strategic-merge-patch+json")

    def _set(self, node: str, ready: str, taints: list[Object]) -> None:
        self._admin.patch("Node", "", node, {"spec": {"taints": taints}})
        self._admin.patch(
            "Node", "", f"{node}/status", {"status": {"conditions": [{"type": "Ready", "status": ready}]}}
        )

    def _serve_logs_at(self, node: str, port: int) -> None:
        changes = {"status": {"daemonEndpoints": {"kubeletEndpoint": {"Port": port}}}}
        self._admin.patch("Node", "", f"{node}/status", changes)
