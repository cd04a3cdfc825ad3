import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from airflow_trainer_provider._cluster.api import ForbiddenError
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._objects import dig
from airflow_trainer_provider._sandbox.objects import make
from airflow_trainer_provider.exceptions import InvalidInputError
from tests.support.cli import Cli, batch_job, trainjob
from tests.support.sandbox import Namespace, wait_until

pytestmark = pytest.mark.cluster
PROGRAM = Path(sys.executable).with_name("airflow-trainer")
ONE_GPU = {"limits": {"nvidia.com/gpu": 1}}


@pytest.fixture
def cli(namespace, tmp_path):
    return Cli(namespace, tmp_path, also=["airflow-trainer-workloads"])


def reaches(cli, name, **wanted):
    return wait_until(
        lambda: (job := cli.json("describe", name)).items() >= wanted.items() and job, f"{name}: {wanted}"
    )


def test_a_stuck_job_is_explained_and_moves_when_the_one_before_it_is_deleted(cli, namespace):
    queue = namespace.queue("q", {"nvidia.com/gpu": 1})
    cli("submit", "--queue", queue, cli.file(trainjob("first", "sleep 600", resourcesPerNode=ONE_GPU)))
    reaches(cli, "first", phase="running")
    second = cli.file(batch_job("second", "echo my turn", resources=ONE_GPU))
    assert cli("submit", "--queue", queue, second).stdout == "job/second created\n"
    namespace.apply(batch_job("unqueued"))

    reaches(cli, "second", reason="WaitingForQuota", position=1)
    assert re.search(r"Position: +1\n", cli("describe", "jobs/second").stdout)
    assert re.search(r"first-node-0-0-\w+ +0 +Running +0 +sandbox", cli("describe", "first").stdout)
    assert "waits in queue" in cli("logs", "second").stderr
    rows = [row.split()[:6] for row in cli("list", "--queue", queue).stdout.splitlines()]
    assert rows == [
        ["KIND", "NAME", "QUEUE", "PHASE", "REASON", "ACCELERATORS"],
        ["TrainJob", "first", "q", "running", "-", "1"],
        ["Job", "second", "q", "queued", "WaitingForQuota", "1"],
    ]
    assert [job["name"] for job in cli.json("list", "--kind", "job")["items"]] == ["second", "unqueued"]
    assert cli.json("list", "--dag", "no such dag")["items"] == []

    assert cli("delete", "first").stdout == "trainjob/first deleted\n"
    assert namespace.list("Pod", "jobset.sigs.k8s.io/jobset-name") == []
    assert cli("logs", "-f", "second").stdout == "[rank 0] my turn\n"


def test_a_failure_gives_its_cause_and_exit_code_1(cli):
    file = cli.file(batch_job("bad", "seq 3; echo CUDA out of memory; exit 3"))

    waited = cli("submit", "--wait", file, exit_code=1)

    assert waited.stdout.splitlines() == [
        "job/bad created",
        *(f"[rank 0] {line}" for line in (1, 2, 3, "CUDA out of memory")),
    ]
    assert "code 3" in waited.stderr
    described = cli.json("describe", "bad")
    assert (described["reason"], described["failure"]["exit_code"]) == ("ExitCode", 3)
    assert described["message"].endswith("3\nCUDA out of memory")
    assert "BackoffLimitExceeded" in [event["reason"] for event in described["events"]]
    assert cli("logs", "bad", "--tail", "1").stdout == "[rank 0] CUDA out of memory\n"


def test_following_a_log_joins_its_past_to_its_future(cli, namespace, tmp_path):
    gate = tmp_path / "gate"
    script = f"n=0; while [ ! -e {gate} ]; do n=$((n + 1)); echo $n; sleep 0.1; done; echo $n in all"
    cli("submit", cli.file(batch_job("counter", script)))
    past = wait_until(lambda: cli("logs", "counter").stdout.count("\n"), "a line")
    command = [PROGRAM, "logs", "-f", "counter", "--kubeconfig", cli.kubeconfig]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    with subprocess.Popen(command, **pipes) as whole, subprocess.Popen(command, **pipes) as cut_short:
        try:
            for process in (whole, cut_short):
                assert "is running" in process.stderr.readline()
            cut_short.stdout.close()  # As `| head` does.
            assert cut_short.wait(180) == 1
            assert "Traceback" not in cut_short.stderr.read()
        finally:
            gate.touch()
        *numbers, total = [line.split()[2] for line in whole.stdout]

    assert whole.returncode == 0
    assert int(total) > past
    assert numbers == [str(n) for n in range(1, int(total) + 1)]


@pytest.mark.parametrize("already_deleted", [False, True])
def test_force_does_not_wait_for_a_pod_that_ignores_sigterm(cli, namespace, tmp_path, already_deleted):
    job = batch_job("stubborn", "trap '' TERM; echo ready; sleep 3600")
    job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 3600
    cli("submit", cli.file(job))
    wait_until(lambda: cli("logs", "stubborn").stdout, "the trap")
    if already_deleted:
        namespace.delete("Job", "stubborn")
        wait_until(lambda: dig(namespace.list("Pod")[0], "metadata", "deletionTimestamp"), "the pod to hang")

    cli.kubeconfig = namespace.kubeconfig(tmp_path / "admin")
    cli("delete", "--force", "stubborn")

    wait_until(lambda: not namespace.list("Pod"), "the pod to go")


def test_a_mistake_in_one_file_creates_nothing(cli, namespace):
    good, elsewhere = cli.file(batch_job("good")), batch_job("other")
    elsewhere["metadata"]["namespace"] = "elsewhere"
    endless = batch_job("endless")
    endless["spec"]["template"]["spec"]["restartPolicy"] = "Always"
    for bad, message in [
        (endless, "must be Never or OnFailure"),
        (batch_job("good"), "twice"),
        (elsewhere, "is for namespace elsewhere"),
        (make("v1", "ConfigMap", "settings"), "Create it with kubectl"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            cli("submit", "-n", namespace.name, good, cli.file(bad))
    assert namespace.list("Job") == []


def test_names_are_told_apart_and_guessed(cli):
    generated = batch_job("") | {"metadata": {"generateName": "trial-"}}
    created = cli("submit", cli.file(batch_job("twin"), trainjob("twin"), generated)).stdout
    (trial,) = re.findall(r"job/(trial-\w{6}) created", created)

    for arguments, message in [
        (["submit", cli.file(batch_job("twin"))], "exists"),
        (["delete", trial, "twin"], "Say trainjob/twin or job/twin"),
        (["logs", "trial"], f"Did you mean {trial}?"),
        (["describe", "trainjb/twin"], "Did you mean TrainJob?"),
    ]:
        with pytest.raises(InvalidInputError, match=re.escape(message)):
            cli(*arguments)
    assert len(cli.json("list")["items"]) == 3
    with pytest.raises(ForbiddenError, match='in namespace "default"'):
        cli("list", "-n", "default")


def test_all_namespaces_are_listed_with_accelerators_and_tasks(cli, namespace, sandbox, tmp_path):
    dag = namespace.name  # Other tests have jobs on this cluster too.
    with closing(Namespace(sandbox, "other")) as other:
        for each, nodes, index in ((namespace, 2, -1), (other, 3, 7)):
            claim = Claim("airflow", dag, "run", "train", index, 1, 0, "attempt")
            job = trainjob("twin", numNodes=nodes, resourcesPerNode=ONE_GPU)
            submitter = cli if each is namespace else Cli(other, tmp_path)
            submitter("submit", "--queue", each.queue("q", {"nvidia.com/gpu": 1}), submitter.file(job))
            owned = {"labels": claim.labels(), "annotations": claim.annotations()}
            each.patch("TrainJob", "twin", {"metadata": owned})
            reaches(submitter, "twin", accelerators_asked=nodes)
        with pytest.raises(ForbiddenError, match=r"may not list trainjobs\S+ across namespaces. Use -n"):
            cli("list", "-A")
        with pytest.raises(InvalidInputError, match="Give one of them"):
            cli("list", "-A", "-n", other.name)

        # It may list TrainJobs everywhere, and their Workloads only at home.
        wider = Cli(namespace, tmp_path, also=["airflow-trainer-runtimes"])
        head, *rows = map(str.split, wider("list", "-A", "--dag", dag).stdout.splitlines())
        shown = [dict(zip(head, row, strict=True)) for row in rows]
        assert {row["NAMESPACE"]: (row["ACCELERATORS"], row["DAG"], row["TASK"]) for row in shown} == {
            namespace.name: ("2", dag, "train"),
            other.name: ("-", dag, "train[7]"),
        }


def test_doctor_names_each_missing_permission_and_dead_queue(namespace, tmp_path):
    def problems(cli, exit_code):
        checks = cli.json("doctor", exit_code=exit_code)["checks"]
        return [check["message"] for check in checks if check["status"] == "problem"]

    namespace.queue("live")
    assert problems(Cli(namespace, tmp_path), 0) == []

    namespace.apply(make("kueue.x-k8s.io/v1beta2", "LocalQueue", "dead", spec={"clusterQueue": "absent"}))
    wait_until(lambda: dig(namespace.get("LocalQueue", "dead"), "status", "conditions"), "Kueue to look")
    cli = Cli(namespace, tmp_path, also=["airflow-trainer-queues"], without=[("get", "pods/log")])
    queue, role = problems(cli, 1)
    assert queue.startswith("dead on ClusterQueue absent admits nothing")
    assert role.endswith('Role "airflow-trainer" from docker/rbac.yaml. Missing: get pods/log.')


@pytest.mark.parametrize("roles", [[], ["airflow-trainer-queues"]])
def test_doctor_warns_when_jobs_would_bypass_kueue(namespace, tmp_path, monkeypatch, roles):
    def verdict(*arguments, exit_code=0):
        checks = cli.json("doctor", *arguments, exit_code=exit_code)["checks"]
        return next(f"{c['status']}: {c['message']}" for c in checks if c["subject"] == "Default queue")

    cli = Cli(namespace, tmp_path, also=roles)
    monkeypatch.setenv("AIRFLOW_CONFIG", str(tmp_path / "airflow.cfg"))
    namespace.queue("live")
    assert re.match(r"warning: .* bypass Kueue .* Set \[trainer\] queue_name", verdict())
    assert re.match('problem: .*"absent", which is no LocalQueue', verdict("--queue=absent", exit_code=1))

    namespace.queue("default")
    assert verdict() == 'ok: jobs that name no queue go to "default"'
    (tmp_path / "airflow.cfg").write_text("[trainer]\nqueue_name = live\n")
    assert verdict() == 'ok: jobs that name no queue go to "live"'


def test_doctor_reads_kueues_release_from_its_image(cli, namespace, tmp_path):
    container = {"name": "manager", "image": "example.com/kueue/kueue:v0.16.2"}
    template = {"metadata": {"labels": {"app": "kueue"}}, "spec": {"containers": [container]}}
    spec = {"selector": {"matchLabels": {"app": "kueue"}}, "template": template}
    namespace.apply(make("apps/v1", "Deployment", "kueue", spec=spec))
    cli.kubeconfig = namespace.kubeconfig(tmp_path / "admin")

    report = cli("doctor", exit_code=1).stdout

    assert re.search(r"ok +Kueue +0\.16\.2, API v1beta2", report)
    assert re.search(r"problem +Together +Trainer 2\.2 needs Kueue 0\.17 to 0\.19", report)


def test_doctor_says_what_an_empty_cluster_lacks(bare_api_server):
    command = [PROGRAM, "doctor", "--kubeconfig", bare_api_server.kubeconfig]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.findall(r"problem +(\w+) +is not installed", done.stdout) == ["Trainer", "JobSet"]
