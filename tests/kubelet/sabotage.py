"""What goes wrong in a real cluster, done to a test's own pods and nodes."""

import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from airflow_trainer_provider._lifecycle.pods import is_lost
from tests.kubelet import nodes
from tests.support.sandbox import wait_until

ECC_ERROR = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


def find_worker(namespace, rank):
    uids = [pod["metadata"]["uid"] for pod in namespace.list("Pod")]

    def is_it(process):
        with suppress(psutil.Error, OSError):
            cgroups = Path(f"/proc/{process.pid}/cgroup").read_text()
            return any(uid in cgroups for uid in uids) and process.environ().get("RANK") == str(rank)

    return wait_until(lambda: next(filter(is_it, psutil.process_iter()), None), f"rank {rank}")


def break_gpu(worker):
    """There is no GPU here, so the worker is made to say what CUDA would, and to abort."""
    Path(f"/proc/{worker.pid}/fd/2").write_text(f"[rank{worker.environ()['RANK']}]: {ECC_ERROR}\n")
    worker.send_signal(signal.SIGABRT)


def kill_node(namespace, node):
    """Returns once Kubernetes has given the node up."""
    nodes.kill(namespace.sandbox.inside, node)
    _wait_until_lost(namespace, node)


@contextmanager
def silenced(namespace, node):
    """Meanwhile Kubernetes has given the node up, and its pods run on."""
    kubelet = nodes.kubelet_of(namespace.sandbox.inside, node)
    kubelet.suspend()
    try:
        _wait_until_lost(namespace, node)
        yield
    finally:
        kubelet.resume()
        wait_until(lambda: namespace.sandbox.is_ready(node), f"{node.name} to be back")


def _wait_until_lost(namespace, node):
    with namespace.sandbox.noticing_lost_nodes():
        wait_until(lambda: any(map(is_lost, pods_on(namespace, node))), f"{node.name} to count as lost")


def pods_on(namespace, node):
    return [pod for pod in namespace.list("Pod") if pod["spec"].get("nodeName") == node.name]
