"""The local backend, with real supervisors and real processes."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from airflow_trainer_provider._cluster import resources
from airflow_trainer_provider._cluster.api import (
    ConflictError,
    NotFoundError,
    NotServedError,
    RejectedError,
    list_all,
)
from airflow_trainer_provider._cluster.jobs import JobRef, read_snapshot
from airflow_trainer_provider._cluster.resources import CONFIG_MAPS, EVENTS, PODS, RUNTIMES, TRAINJOBS
from airflow_trainer_provider._lifecycle.assess import assess
from airflow_trainer_provider._local.api import LocalApi
from airflow_trainer_provider._local.environments import bin_dir_for
from airflow_trainer_provider._local.host import SECRETS
from airflow_trainer_provider._objects import dig, labels_of, name_of
from airflow_trainer_provider._steps.engines.megatron import MEGATRON_IMAGE
from tests.local.objects import MEET, is_gone, replicated_job, runtime, trainjob
from tests.support.sandbox import condition, wait_until

NS = "default"
SLEEPER = ["sh", "-c", "echo $$$$ > /data/pid.tmp; mv /data/pid.tmp /data/pid; exec sleep 600"]
run = asyncio.run


@pytest.fixture
def api(tmp_path):
    api = LocalApi(tmp_path / "home")
    yield api
    for job in run(list_all(api, TRAINJOBS, NS)):
        run(api.delete(TRAINJOBS, NS, name_of(job)))
    wait_until(lambda: not pods(api), "the pods to go")


def submit(api, *jobs, **spec):
    run(api.create(RUNTIMES, NS, runtime(*jobs, claim="data")))
    return run(api.create(TRAINJOBS, NS, trainjob(**spec)))


def reached(api, kind):
    def check():
        job = run(api.get(TRAINJOBS, NS, "job"))
        return condition(job, kind) or condition(job, "Failed") or condition(job, "Complete")

    found = wait_until(check, f"the job to be {kind}")
    assert found["type"] == kind, (found, *("\n".join(log(api, pod)) for pod in pods(api)))
    return found


def explanation(api):
    job = run(api.get(TRAINJOBS, NS, "job"))
    return assess(run(read_snapshot(api, JobRef.to(job)))).message


def pods(api):
    return run(list_all(api, PODS, NS))


def sleeper(api):
    file = api.volume_path(NS, "data") / "pid"
    wait_until(file.exists, "the process to start")
    process = psutil.Process(int(file.read_text()))
    file.unlink()
    return process


def log(api, pod, **options):
    async def read():
        container = pod["spec"]["containers"][0]["name"]
        return b"".join([chunk async for chunk in api.log(NS, name_of(pod), container, **options)])

    return [line.split(" ", 1)[1] for line in run(read()).decode().splitlines()]


def config_map(name, **metadata):
    return {"metadata": {"name": name, **metadata}, "data": {"a": "1", "b": "2"}}


def test_two_ranks_meet_and_the_job_completes(api):
    submit(api, trainer={"numNodes": 2, "command": MEET})

    reached(api, "Complete")
    assert (api.volume_path(NS, "data") / "met").read_text() == "rank 1 of 2"
    assert [name_of(pod)[:-5] for pod in pods(api)] == ["job-node-0-0-", "job-node-0-1-"]
    assert [labels_of(pod)["batch.kubernetes.io/job-completion-index"] for pod in pods(api)] == ["0", "1"]

    run(api.delete(TRAINJOBS, NS, "job"))
    wait_until(lambda: not pods(api) and not run(list_all(api, EVENTS, NS)), "its parts to go")


@pytest.mark.training
def test_torchrun_all_reduces_across_two_nodes(api):
    program = (
        "import torch, torch.distributed as d; d.init_process_group('gloo'); "
        "total = torch.tensor(d.get_rank() + 1); d.all_reduce(total); print('total', int(total)); "
        "d.destroy_process_group()"  # Or a thread of gloo's may outlive Python, and abort.
    )
    command = ["torchrun", "--no-python", "python", "-c", program]
    bin_dir_for(MEGATRON_IMAGE)  # A first install can take longer than the wait below.
    submit(api, trainer={"image": MEGATRON_IMAGE, "numNodes": 2, "command": command})

    reached(api, "Complete")
    assert ["total 3" in log(api, pod) for pod in pods(api)] == [True, True]


def test_initializers_run_first_and_patches_apply(api):
    run(api.create(SECRETS, NS, {"metadata": {"name": "hub"}, "stringData": {"TOKEN": "t"}}))
    step = "dataset-initializer"
    mount = {
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}],
        "containers": [{"name": "node", "volumeMounts": [{"name": "v", "mountPath": "/in"}]}],
    }
    patch = {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": {"spec": mount}}}}]}
    submit(
        api,
        replicated_job(step, step, "sleep 0.5; echo $STORAGE_URI $TOKEN > /data/set", claim="data"),
        replicated_job("node", "trainer", dependsOn=[{"name": step, "status": "Complete"}]),
        initializer={"dataset": {"storageUri": "hf://a/b", "secretRef": {"name": "hub"}}},
        runtimePatches=[{"manager": "a.b/c", "trainingRuntimeSpec": {"template": {"spec": patch}}}],
        trainer={
            "command": ["sh", "-c", "cat /in/set; echo $PET_NPROC_PER_NODE $JOB_COMPLETION_INDEX"],
            "resourcesPerNode": {"limits": {"cpu": "2500m"}},
        },
    )

    reached(api, "Complete")
    assert log(api, pods(api)[1], follow=True) == ["hf://a/b t", "3 0"]
    assert log(api, pods(api)[1], tail=1) == ["3 0"]


def test_the_first_failure_stops_the_other_ranks(api):
    submit(
        api, trainer={"numNodes": 2, "command": ["sh", "-c", "[ $PET_NODE_RANK = 1 ] && exit 3; sleep 600"]}
    )

    assert reached(api, "Failed")["reason"] == "FailedJobs"
    stopped, culprit = pods(api)
    assert dig(culprit["status"]["containerStatuses"][0], "state", "terminated", "exitCode") == 3
    assert "deletionTimestamp" not in culprit["metadata"]
    assert "deletionTimestamp" in stopped["metadata"]
    assert stopped["status"]["phase"] == "Failed"
    assert f"{name_of(culprit)} (rank 1)" in explanation(api)


def test_a_deadline_ends_the_job(api):
    submit(api, activeDeadlineSeconds=1, trainer={"command": ["sleep", "600"]})

    assert reached(api, "Failed")["reason"] == "DeadlineExceeded"
    assert pods(api)[0]["status"]["phase"] == "Failed"


def test_suspending_stops_the_job_resuming_restarts_it_and_deleting_ends_it(api):
    submit(api, trainer={"command": SLEEPER})
    first = sleeper(api)

    run(api.patch(TRAINJOBS, NS, "job", {"spec": {"suspend": True}}))
    reached(api, "Suspended")
    assert is_gone(first)
    assert pods(api) == []

    run(api.patch(TRAINJOBS, NS, "job", {"spec": {"suspend": False}}))
    second = sleeper(api)
    supervisor = second.parent().parent()
    run(api.delete(TRAINJOBS, NS, "job"))
    wait_until(lambda: is_gone(second) and is_gone(supervisor), "every process to end")
    assert pods(api) == []


def test_a_stopped_job_has_failed_at_once_for_that_reason_and_keeps_its_log(api):
    submit(api, trainer={"command": ["sh", "-c", f"echo working; {SLEEPER[2]}"]})
    process = sleeper(api)
    supervisor = process.parent().parent()

    run(api.stop(NS, "job", "was stopped by a test."))
    assert explanation(api) == "TrainJob default/job was stopped by a test."

    wait_until(lambda: is_gone(process) and is_gone(supervisor), "every process to end")
    run(api.stop(NS, "job", "was stopped again."))
    assert explanation(api) == "TrainJob default/job was stopped by a test."
    assert [log(api, pod) for pod in pods(api)] == [["working"]]


def test_a_deleted_pod_that_exits_zero_fails_the_job(api):
    script = "trap 'exit 0' TERM; touch /data/ready; sleep 600 & wait"
    submit(api, trainer={"command": ["sh", "-c", script]})
    wait_until((api.volume_path(NS, "data") / "ready").exists, "the trap")

    run(api.delete(PODS, NS, name_of(pods(api)[0])))

    assert reached(api, "Failed")["reason"] == "FailedJobs"


@pytest.mark.parametrize("job_is_deleted", [False, True])
def test_an_eviction_ends_a_frozen_pod_before_its_grace_period(api, job_is_deleted):
    patient = replicated_job("node", "trainer", claim="data")
    patient["template"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 3600
    submit(api, patient, trainer={"command": SLEEPER})
    (process := sleeper(api)).suspend()
    [pod] = pods(api)
    if job_is_deleted:
        run(api.delete(TRAINJOBS, NS, "job"))
        wait_until(lambda: "deletionTimestamp" in pods(api)[0]["metadata"], "the pod to be told")

    with pytest.raises(ConflictError):
        run(api.evict(NS, name_of(pod), uid="another", grace_seconds=1))
    run(api.evict(NS, name_of(pod), uid=pod["metadata"]["uid"], grace_seconds=1))

    wait_until(lambda: is_gone(process), "the process to be killed")


def test_a_killed_supervisor_fails_its_job_and_leaves_no_process(api):
    submit(api, trainer={"command": SLEEPER})
    process = sleeper(api)
    supervisor = process.parent().parent()
    assert "airflow_trainer_provider._local.supervisor" in supervisor.cmdline()

    supervisor.kill()

    assert reached(api, "Failed")["reason"] == "SupervisorLost"
    assert "was killed or crashed" in explanation(api)
    assert pods(api)[0]["status"]["phase"] == "Failed"
    wait_until(lambda: is_gone(process), "the pod's process to end")


def test_a_job_outlives_the_process_group_that_created_it(api, tmp_path):
    run(api.create(RUNTIMES, NS, runtime()))
    program = f"""
import asyncio, os, pathlib
from airflow_trainer_provider._cluster.resources import TRAINJOBS
from airflow_trainer_provider._local.api import LocalApi
asyncio.run(LocalApi(pathlib.Path("home")).create(TRAINJOBS, "default", {trainjob()}))
os.killpg(0, 9)
"""
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, start_new_session=True).returncode == -9
    )
    reached(api, "Complete")


@pytest.mark.parametrize(
    ("spec", "policy", "complaint"),
    [
        ({"podTemplateOverrides": []}, {}, 'unknown field "podTemplateOverrides"'),
        ({"trainer": {"numNodes": 0}}, {}, "1 to 64"),
        ({"trainer": {"numNodes": 10**9}}, {}, "1 to 64"),
        ({"trainer": {"env": 3}}, {}, "malformed"),
        ({}, {"mpi": {}}, "mpi policy needs a cluster"),
    ],
)
def test_a_job_that_cannot_run_is_refused(api, spec, policy, complaint):
    with pytest.raises(RejectedError, match="Create it first"):
        run(api.create(TRAINJOBS, NS, trainjob(**spec)))
    run(api.create(RUNTIMES, NS, runtime()))
    run(api.patch(RUNTIMES, NS, "rt", {"spec": {"mlPolicy": policy}}))
    with pytest.raises(RejectedError, match=complaint):
        run(api.create(TRAINJOBS, NS, trainjob(**spec)))
    assert run(list_all(api, TRAINJOBS, NS)) == []


async def test_changes_honour_preconditions(tmp_path):
    api = LocalApi(tmp_path)
    await api.create(CONFIG_MAPS, NS, config_map("c"), dry_run=True)
    first = await api.create(CONFIG_MAPS, NS, config_map("c"))
    as_it_was = {"resourceVersion": first["metadata"]["resourceVersion"]}

    second = await api.patch(CONFIG_MAPS, NS, "c", {"metadata": as_it_was, "data": {"a": None, "c": "3"}})

    assert second["data"] == {"b": "2", "c": "3"}
    for stale in (
        api.create(CONFIG_MAPS, NS, config_map("c")),
        api.patch(CONFIG_MAPS, NS, "c", {"metadata": as_it_was}),
        api.delete(CONFIG_MAPS, NS, "c", preconditions={"uid": "another"}),
    ):
        with pytest.raises(ConflictError):
            await stale
    with pytest.raises(RejectedError):
        await api.patch(CONFIG_MAPS, NS, "c", {"metadata": {"name": "d"}})
    await api.delete(CONFIG_MAPS, NS, "c")
    await api.delete(CONFIG_MAPS, NS, "c")
    with pytest.raises(NotFoundError):
        await api.patch(CONFIG_MAPS, NS, "c", {})


def test_concurrent_writers_lose_nothing(api, tmp_path):
    run(api.create(CONFIG_MAPS, NS, config_map("c")))

    def write(number):
        patched = run(LocalApi(tmp_path / "home").patch(CONFIG_MAPS, NS, "c", {"data": {f"k{number}": ""}}))
        return patched["metadata"]["resourceVersion"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(write, range(40)))) == 40
    assert len(run(api.get(CONFIG_MAPS, NS, "c"))["data"]) == 42


@pytest.mark.parametrize(
    ("selectors", "names"),
    [
        ({"labels": "x.io/team"}, "ab"),
        ({"labels": "!x.io/team"}, "c"),
        ({"labels": "x.io/team=red"}, "a"),
        ({"labels": "x.io/team != red"}, "bc"),
        ({"labels": "x.io/team in (red, blue),x.io/team notin (red)"}, "b"),
        ({"fields": "metadata.name=b"}, "b"),
    ],
)
def test_selectors(api, selectors, names):
    for name, labels in {"a": {"x.io/team": "red"}, "b": {"x.io/team": "blue"}, "c": {}}.items():
        run(api.create(CONFIG_MAPS, NS, config_map(name, labels=labels)))
    assert "".join(map(name_of, run(list_all(api, CONFIG_MAPS, NS, **selectors)))) == names


def test_any_claim_exists_and_what_a_cluster_adds_is_not_served(api, tmp_path):
    assert run(api.get(resources.VOLUME_CLAIMS, "ml", "c"))["spec"]["accessModes"] == ["ReadWriteMany"]
    assert (tmp_path / "home/volumes/ml/c").is_dir()
    for request in (
        list_all(api, resources.WORKLOADS, NS),
        api.get(resources.JOBSETS, NS, "a"),
        api.read("/"),
    ):
        with pytest.raises(NotServedError):
            run(request)


@pytest.mark.parametrize("name", ["../up", "a/b", "", "A", "a" * 254])
def test_a_name_cannot_lead_out_of_the_folder(api, name):
    for namespace, claim in ((NS, name), (name, "c")):
        with pytest.raises(RejectedError, match="not a valid name"):
            run(api.create(CONFIG_MAPS, namespace, config_map(claim)))
        with pytest.raises(RejectedError, match="not a valid name"):
            api.volume_path(namespace, claim)
