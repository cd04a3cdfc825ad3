"""Nodes on one bridge, each with its own kubelet and containerd."""

import json
import os
import shutil
from dataclasses import dataclass

from airflow_trainer_provider._local.daemons import Daemon
from tests.kubelet import images, programs
from tests.kubelet.confinement import script
from tests.support.sandbox import wait_until

GATEWAY = "10.88.0.1"
DOMAIN = "cluster.local"
CPUS = 2  # Of each node, on any machine.


@dataclass(frozen=True)
class Node:
    name: str
    network: str

    @property
    def address(self):
        return f"{self.network}.1"


NODES = (Node("node-a", "10.88.1"), Node("node-b", "10.88.2"))
SPARES = (Node("node-c", "10.88.3"), Node("node-d", "10.88.4"))  # Only while a test needs them.


class Files:
    """All that the nodes need from outside. Making this may download and build."""

    def __init__(self):
        self.kubelet = programs.kubelet()
        self.images = images.archive()
        self.mounts = programs.megatron_mounts()


def start(inside, files, paths):
    """Returns the nodes' processes, which end with the confinement."""
    folder = inside.folder
    (folder / "kubelet").symlink_to(files.kubelet)
    (folder / "images.tar").symlink_to(files.images)
    for source, name in ((paths.system_kubeconfig, "kubeconfig"), (paths.ca, "ca.crt")):
        shutil.copy(source, folder / name)
        shutil.chown(folder / name, folder.stat().st_uid)
    (folder / "container.json").write_text(json.dumps(_container(inside, files.mounts)))

    inside.run("ip", "link", "add", "pods", "address", "02:00:0a:58:00:01", "type", "bridge")
    inside.run("ip", "link", "set", "pods", "up")
    for address in (GATEWAY, *(node.address for node in NODES + SPARES)):
        inside.run("ip", "address", "add", f"{address}/16", "dev", "pods")

    for node in NODES + SPARES:
        home = inside.make_folder(node.name)
        (home / "cni").mkdir()
        (home / "cni" / "pods.conflist").write_text(json.dumps(_network(node)))
        (folder / f"{node.name}.toml").write_text(_containerd(folder, home))
        (folder / f"{node.name}.json").write_text(json.dumps(_kubelet(folder, node)))
    return [boot(inside, node) for node in NODES]


def boot(inside, node):
    """A node that was killed comes back with its disk, as after a power cut."""
    apart = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "catatonit", "--"]
    daemon = _daemon(inside, node)
    daemon.start(inside.command(*apart, *script("node.sh"), node.name, node.address))
    return daemon


def kill(inside, node):
    """The kernel ends its kubelet and its containers at once when its pid 1 dies, so nothing is reported."""
    daemon = _daemon(inside, node)
    if nsenter := daemon.process():
        [unshare] = nsenter.children()
        [init] = unshare.children()
        init.kill()
        wait_until(lambda: not daemon.process(), f"{node.name} to die")


def kubelet_of(inside, node):
    [kubelet] = [each for each in _daemon(inside, node).process().children(True) if each.name() == "kubelet"]
    return kubelet


def _daemon(inside, node):
    return Daemon(inside.folder / "logs", node.name)


def _container(inside, mounts):
    """What every container starts from. A hostPath volume in its place would break Pod Security."""
    spec = json.loads(inside.run("ctr", "oci", "spec"))
    spec["mounts"] += [
        {"destination": path, "source": str(source), "type": "bind", "options": ["rbind", "ro"]}
        for path, source in mounts.items()
    ]
    del spec["process"]["rlimits"]  # Kubernetes leaves them as the runtime's own.
    return spec


def _containerd(folder, home):
    return f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "{folder}/programs/usr/lib/cni", conf_dir = "{home}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{folder}/container.json"
"""


def _network(node):
    pool = {"rangeStart": f"{node.network}.2", "rangeEnd": f"{node.network}.254"}
    ipam = {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/16", **pool}]]}
    return {
        "cniVersion": "1.0.0",
        "name": "pods",
        "plugins": [{"type": "bridge", "bridge": "pods", "ipam": ipam}],
    }


def _kubelet(folder, node):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": {"KubeletInUserNamespace": True},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "address": node.address,
        "healthzPort": 0,
        "nodeLeaseDurationSeconds": 12,  # A heartbeat every 3 seconds.
        "authentication": {"x509": {"clientCAFile": str(folder / "ca.crt")}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [GATEWAY],
        "clusterDomain": DOMAIN,
        "resolvConf": "",
        "cgroupRoot": f"/{node.name}",
        "systemReserved": {"cpu": str(max(os.cpu_count() - CPUS, 0))},
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": 0,
        "volumePluginDir": "/var/lib/volume-plugins",
        # The disk is the host's, however full, and a collected image could not be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "10Mi", "nodefs.available": "0%", "imagefs.available": "0%"},
        "volumeStatsAggPeriod": "10s",
    }
