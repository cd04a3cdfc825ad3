"""DAGs under a real Airflow, as a team with a strict cluster would run them."""

import json
import shutil
import subprocess
import uuid
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_trainer_provider._objects import labels_of, name_of
from tests.kubelet import models
from tests.kubelet.cluster import RealNamespace
from tests.kubelet.confinement import ROOT
from tests.kubelet.images import PYTHON_IMAGE, TOOLS_IMAGE
from tests.kubelet.nodes import CPUS, NODES
from tests.kubelet.sabotage import ECC_ERROR, break_gpu, find_worker, kill_node, pods_on, silenced
from tests.kubelet.test_pod_security import READ_ONLY
from tests.pipelines.conftest import DAGS
from tests.support.airflow import Airflow
from tests.support.preemption import held_until_sigterm, urgent_job
from tests.support.rbac import least_privileged
from tests.support.sandbox import condition, wait_until
from tests.support.training import losses

pytestmark = [pytest.mark.kubelet, pytest.mark.timeout(5400)]

TRAIN = "finetune.train"


@pytest.fixture(scope="module")
def team(cluster, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    shutil.copy(DAGS / "selftest.py", home / "dags")
    shutil.copy(Path(__file__).with_name("dags") / "faults.py", home / "dags")
    # The only changes: the tools image, and a read-only root.
    site = f"Site(tools_image={TOOLS_IMAGE!r}, pod_spec={READ_ONLY}, "
    text = (DAGS / "megatron_finetune.py").read_text()
    (home / "dags" / "megatron_finetune.py").write_text(text.replace("Site(", site))
    with closing(RealNamespace(cluster, "restricted")) as namespace:
        volume = namespace.pvc()
        namespace.queue("queue", {"cpu": len(NODES) * CPUS}, preemption=True)

        def connection(*roles):
            account = least_privileged(namespace, also=roles)
            extra = {"kube_config_path": str(namespace.kubeconfig(home / account, account))}
            return json.dumps({"conn_type": "kubernetes", "extra": extra})

        settings = {
            "AIRFLOW_CONN_KUBERNETES_DEFAULT": connection(),
            "AIRFLOW_CONN_FORCEFUL": connection("airflow-trainer-lost-pods"),
            "AIRFLOW__TRAINER__DEFER_AFTER": "10",
            "AIRFLOW__TRAINER__NAMESPACE": namespace.name,
        }
        with closing(Airflow(home / "home", home / "dags", settings)) as airflow:
            airflow.start()
            yield SimpleNamespace(airflow=airflow, namespace=namespace, volume=volume)


@pytest.fixture
def smollm():
    return models.smollm()


@pytest.mark.soak
def test_a_tiny_model_learns_on_two_nodes_through_a_preemption(team, tiny_llama):
    fine_tune(team, tiny_llama, learning_rate=1e-2, max_steps=120)


@pytest.mark.soak
def test_the_self_test_finds_that_everything_works(team):
    run = team.airflow.trigger("trainer_selftest", queue="queue")
    succeeds(run)
    checks = run.result("selftest.report")["checks"]
    print(*checks, durations(run), sep="\n")

    assert [check["result"] for check in checks] == ["ok"] * 9


@pytest.mark.soak
def test_smollm2_learns_on_two_nodes_through_a_preemption(team, smollm):
    fine_tune(team, smollm)


def test_a_training_survives_a_frozen_rank_a_gpu_error_and_a_killed_node(team, cluster, tiny_llama):
    namespace, admin = team.namespace, cluster.admin()
    nodes_before = settings_of(admin.list("Node"))
    run = team.airflow.trigger("resilient", model=on_volume(team, tiny_llama), tools_image=TOOLS_IMAGE)

    first = next_pods(team, run)
    admission = admission_of(namespace)
    worker_at(42, team, first).suspend()

    second = next_pods(team, run, after=first)
    assert admission_of(namespace) == admission
    faulty = node_of(second[1])
    break_gpu(worker_at(55, team, second))

    with cluster.spare_nodes() as spares:
        third = next_pods(team, run, after=second)
        killed = next(node for node in spares if node.name in map(node_of, third))
        worker_at(70, team, third)
        kill_node(namespace, killed)

        fourth = next_pods(team, run, after=third)
        succeeds(run)
        stuck = pods_on(namespace, killed)
    trained, log = run.result(), run.log()
    print(log, trained, durations(run), sep="\n")

    assert (run.task()["try_number"], trained["restarts"], trained["evictions"]) == (1, 3, 0)
    assert faulty not in map(node_of, third)
    assert set(map(node_of, fourth)).isdisjoint({faulty, killed.name})
    assert [name_of(pod) for pod in stuck] == [name_of(pod) for pod in third if node_of(pod) == killed.name]
    assert says(log, "stack|", "megatron/bridge/training/train.py")
    assert says(log, "stack|", "Rank 1 did not answer")
    assert says(log, "Restart 1 of", "keeps its admission")
    assert says(log, f"has lost node {killed.name}")
    assert says(log, "keeps off these nodes", faulty, killed.name)
    assert ECC_ERROR in log
    assert settings_of(admin.list("Node")) == nodes_before
    assert requests_about_nodes(namespace) == []

    shutil.rmtree((team.volume / trained["outputs"]["path"]).parent)
    run.clear()
    run.reaches("success", try_number=2)
    unbroken = losses(run.log().rpartition("Training from step")[2])
    assert (run.result()["restarts"], run.result()["outputs"]["cached"]) == (0, False)
    assert list(unbroken) == list(range(1, 121))
    assert losses(log) == unbroken


@pytest.mark.soak
def test_a_job_waits_for_its_lost_node_and_goes_on_when_that_is_back(team):
    run = at_work(team, "patient")
    pods = running_pods(team.namespace)
    with silenced(team.namespace, NODES[1]):
        run.logs(f"has lost node {NODES[1].name}")
    wait_until(lambda: "is running" in run.log().rpartition("has lost node")[2], "the job to run again")
    assert list(map(name_of, running_pods(team.namespace))) == list(map(name_of, pods))
    (team.volume / run.id).touch()
    succeeds(run)
    print(run.log())

    assert (run.task()["try_number"], run.result()["restarts"], run.result()["evictions"]) == (1, 0, 0)


@pytest.mark.soak
def test_a_job_leaves_its_lost_node_if_it_may_force_the_pod_out(team, cluster):
    run = at_work(team, "forceful")
    with cluster.spare_nodes(), silenced(team.namespace, NODES[1]):
        wait_until(lambda: not pods_on(team.namespace, NODES[1]), "the pod to be forced out")
        (team.volume / run.id).touch()
        succeeds(run)
    print(run.log())

    assert (run.task()["try_number"], run.result()["restarts"]) == (1, 1)
    assert says(run.log(), "keeps off these nodes", NODES[1].name)


def at_work(team, dag_id):
    run = team.airflow.trigger(dag_id, image=PYTHON_IMAGE)
    run.logs("is running")
    return run


def running_pods(namespace):
    """In the order of their ranks."""
    pods = [pod for pod in namespace.list("Pod") if condition(pod, "Ready")]
    return sorted(pods, key=lambda pod: labels_of(pod)["batch.kubernetes.io/job-completion-index"])


def next_pods(team, run, after=()):
    """The training's next pods, once their workers have started."""
    old = set(map(name_of, after))

    def found():
        assert not (failed := failures(run)), failed[0]
        pods = [pod for pod in running_pods(team.namespace) if name_of(pod) not in old]
        return len(pods) == 2 and "Training from step" in log_of(team, pods[0]) and pods

    return wait_until(found, "new pods", 900)


def worker_at(step, team, pods):
    """Rank 1, as soon as it gets there. The node's own log is read, as a tiny model outruns the task's."""
    worker = find_worker(team.namespace, rank=1)
    wait_until(lambda: step in losses(log_of(team, pods[0])), f"step {step}", 600)
    return worker


def log_of(team, pod):
    logs = team.namespace.sandbox.node_path(node_of(pod), "/var/log/pods")
    return "".join(file.read_text() for file in logs.glob(f"*_{name_of(pod)}_*/node/*.log"))


def node_of(pod):
    return pod["spec"]["nodeName"]


def admission_of(namespace):
    [workload] = [each for each in namespace.list("Workload") if not condition(each, "Finished")]
    return workload["metadata"]["uid"], condition(workload, "Admitted")["lastTransitionTime"]


def settings_of(found):
    return {name_of(node): (node["spec"], labels_of(node)) for node in found}


def requests_about_nodes(namespace):
    with namespace.sandbox.audit_log.open() as audit:
        ours = (json.loads(line) for line in audit if f"system:serviceaccount:{namespace.name}:" in line)
        return [each["requestURI"] for each in ours if each["requestURI"].startswith("/api/v1/nodes")]


def says(log, *words):
    return any(all(word in line for word in words) for line in log.splitlines())


def on_volume(team, model):
    if not (copy := team.volume / model.name).exists():
        shutil.copytree(model, copy, ignore=shutil.ignore_patterns(".*"))
        subprocess.run(["chmod", "--recursive", "a+rX", copy], check=True)
    return f"pvc://{model.name}"


def fine_tune(team, model, **training):
    namespace = team.namespace
    conf = {"num_nodes": len(NODES), "queue": "queue", "micro_batch_size": 2, "checkpoint_every": 1000}
    run = team.airflow.trigger("megatron_finetune", model=on_volume(team, model), **conf, **training)

    logs(run, lambda log: "Training from step 0" in log, "the workers to start")
    pods = [pod for pod in namespace.list("Pod") if pod["status"]["phase"] == "Running"]
    worker = find_worker(namespace, rank=1)
    user, mounts = worker.uids().real - ROOT, Path(f"/proc/{worker.pid}/mounts").read_text()
    logs(run, losses, "the first step")
    with held_until_sigterm(worker):
        namespace.apply(urgent(namespace))
    succeeds(run)

    trained = run.result(TRAIN)
    steps, resumed_from = trained["outputs"]["step"], trained["outputs"]["resumed_from"]
    scores = run.result("finetune.evaluate")["outputs"]
    base, tuned = scores["base"], scores["tuned"]
    exported = team.volume / run.result("finetune.export")["outputs"]["path"]
    print(f"Resumed at step {resumed_from} of {steps}. {scores}")
    print(durations(run))

    assert sorted(pod["spec"]["nodeName"] for pod in pods) == [node.name for node in NODES]
    assert user == 1000
    assert "overlay / overlay ro," in mounts
    assert (trained["evictions"], trained["outputs"]["world_size"]) == (1, 2)
    assert 0 < resumed_from < steps < conf["checkpoint_every"]  # So it was the save on SIGTERM.
    assert list(losses(run.log(TRAIN))) == list(range(1, steps + 1))
    assert run.task(TRAIN)["try_number"] == 1
    assert list(exported.glob("*.safetensors"))
    digest = json.loads((exported / "airflow-trainer.json").read_text())["facts"]["image_digest"]
    assert {digest} == {pod["status"]["containerStatuses"][0]["imageID"] for pod in pods}
    assert "sha256:" in digest
    assert tuned["train_loss"] <= base["train_loss"] / 2
    assert tuned["validation_loss"] < base["validation_loss"]  # The sample holds out only two rows.


def durations(run):
    return {task["task_id"]: round(task["duration"] or 0) for task in run.tasks()}


def failures(run):
    return [
        run.log(task["task_id"])[-6000:]
        for task in run.tasks()
        if task["state"] in ("failed", "up_for_retry")
    ]


def logs(run, check, what):
    def seen():
        assert not (failed := failures(run)), failed[0]
        return check(run.log(TRAIN))

    wait_until(seen, what, 2400)


def succeeds(run):
    assert run.ends(2400) == "success", "\n".join(failures(run))


def urgent(namespace):
    job = urgent_job(namespace.priority_class(100))
    job["metadata"]["name"] = f"urgent-{uuid.uuid4().hex[:6]}"
    [container] = job["spec"]["template"]["spec"]["containers"]
    container["image"] = PYTHON_IMAGE
    container["securityContext"] = {
        "runAsNonRoot": True,
        "runAsUser": 2000,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return job
