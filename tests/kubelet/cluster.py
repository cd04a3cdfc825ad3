"""The sandbox's control plane and controllers, with real nodes in place of its own."""

from contextlib import ExitStack, contextmanager

from airflow_trainer_provider._local import conda
from airflow_trainer_provider._objects import dig
from airflow_trainer_provider._sandbox import components, control_plane, objects
from airflow_trainer_provider._sandbox import programs as sandbox_programs
from airflow_trainer_provider._sandbox.sandbox import Sandbox
from tests.kubelet import dns, nodes, programs
from tests.kubelet.confinement import Confinement, check_machine, confine
from tests.support.sandbox import Namespace, condition, wait_until

FOLDER_VARIABLE = "AIRFLOW_TRAINER_KUBELETS"
# Kubelets sign their own certificates, and new nodes are tainted until they are ready.
_SANDBOX_ONLY = ("--kubelet-certificate-authority=", "--disable-admission-plugins=", "--controllers=")
# Until a silent node counts as lost. On a busy machine a healthy one may miss many heartbeats.
_PATIENCE, _IMPATIENCE = "5m", "15s"


class Cluster(Sandbox):
    """It listens on the loopback of the confinement in `folder`, so it is reached within `inside.network()`."""

    def __init__(self, folder):
        super().__init__(folder / "control-plane")
        self.inside = Confinement(folder)
        self._patience = _PATIENCE

    def volume_path(self, namespace, claim):
        return self.inside.folder / "volumes" / namespace / claim

    def node_path(self, node, path):
        """Where a node's file under /var/lib or /var/log is."""
        return self.inside.folder / node / path.removeprefix("/var/")

    def is_ready(self, node):
        found = self.admin().get("Node", "", node.name)
        return bool(condition(found, "Ready")) and not dig(found, "spec", "taints")

    @contextmanager
    def spare_nodes(self):
        """They join within some seconds, and are removed at the end with whatever pods they have."""
        try:
            for node in nodes.SPARES:
                nodes.boot(self.inside, node)
            yield nodes.SPARES
        finally:
            admin = self.admin()
            for node in nodes.SPARES:
                nodes.kill(self.inside, node)
                admin.delete("Node", "", node.name)

    @contextmanager
    def noticing_lost_nodes(self):
        """Meanwhile the node controller is quick to give a node up."""
        self._restart_controllers(_IMPATIENCE)
        try:
            yield
        finally:
            self._restart_controllers(_PATIENCE)

    def _restart_controllers(self, patience):
        self._patience = patience
        self.daemon("kube-controller-manager").stop(grace=10)
        self._launch("kube-controller-manager", control_plane.controller_manager(self.paths))

    def _launch(self, name, argv, **options):
        argv = [word for word in argv if not word.startswith(_SANDBOX_ONLY)]
        if name == "kube-controller-manager":
            argv += [f"--root-ca-file={self.paths.ca}", f"--node-monitor-grace-period={self._patience}"]
        super()._launch(name, argv, **options)


class RealNamespace(Namespace):
    """`pod_security` is the level that it enforces, if any."""

    def __init__(self, cluster, pod_security=None):
        super().__init__(cluster)
        if pod_security:
            labels = {"pod-security.kubernetes.io/enforce": pod_security}
            self.patch("Namespace", self.name, {"metadata": {"labels": labels}})

    def pvc(self, name=objects.WORKSPACE_CLAIM, access_mode="ReadWriteMany"):
        """Like an NFS export that any user may write to, and that both nodes mount."""
        folder = self.sandbox.volume_path(self.name, name)
        folder.mkdir(parents=True)
        folder.chmod(0o777)
        spec = {
            "accessModes": [access_mode],
            "capacity": {"storage": "100Gi"},
            "storageClassName": objects.STORAGE_CLASS,
            "claimRef": {"namespace": self.name, "name": name},
            "hostPath": {"path": str(folder)},
        }
        self.apply(objects.make("v1", "PersistentVolume", f"{self.name}-{name}", spec=spec))
        return super().pvc(name, access_mode)


@contextmanager
def running():
    """Installs what is missing while there is a network, then starts a cluster."""
    check_machine()
    files = nodes.Files()
    sandbox_programs.kubernetes_bin()
    for controller in components.chosen([]):
        sandbox_programs.install_controller(controller, print)
    conda.install("postgresql", ["postgresql=17"])  # For Airflow.

    with ExitStack() as stack:
        inside = stack.enter_context(confine(programs.debian_programs()))
        cluster = Cluster(inside.folder)
        with inside.network():
            stack.callback(cluster.down)
            cluster.up()
            admin = cluster.admin()
            cluster.daemon("node").stop(grace=10)
            admin.delete("Node", "", objects.NODE)
            daemons = nodes.start(inside, files, cluster.paths)
            daemons.append(stack.enter_context(dns.serving(inside, admin)))
            wait_until(lambda: _are_ready(admin, daemons), "the nodes", 600)
        yield cluster


def _are_ready(admin, daemons):
    for daemon in daemons:
        assert daemon.process(), f"{daemon.name} stopped as it started:\n{daemon.last_words()}"
    found = admin.list("Node")
    ready = [node for node in found if condition(node, "Ready") and not dig(node, "spec", "taints")]
    return len(ready) == len(nodes.NODES)
