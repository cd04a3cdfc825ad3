"""What `site`, `pod_spec`, `code` and the Kubernetes client's objects make of a job."""

import io
import os
import random
import zipfile
from base64 import b64decode

import pytest
from airflow.sdk import task
from kubernetes import client as k8s

from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines import Site
from tests.support.steps import write_files

RUNTIME = {"kind": "TrainingRuntime", "name": "theirs"}


def variables(trainer):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in trainer["env"]}


def test_a_site_lies_under_the_jobs_own_arguments(plan):
    site = Site(
        hardware="ascend",
        accelerators_per_node=8,
        resources={"cpu": 64, "memory": "1Ti"},
        queue_name="{{ params.queue }}",
        env={"A": "site", "B": "site"},
        secret_env={"HF_TOKEN": "hub/token"},
        uid=500,
    )
    own = {"env": {"A": "own"}, "resources_per_node": {"huawei.com/Ascend910B4": 2, "cpu": 8}}
    planned, trainer, pod = plan(site=site, params={"queue": "team"}, pod_spec={"hostIPC": True}, **own)

    assert trainer["resourcesPerNode"]["limits"] == {
        "cpu": "8",
        "huawei.com/Ascend910B4": "2",
        "memory": "1Ti",
    }
    assert trainer["numProcPerNode"] == 2
    assert variables(trainer).items() >= {"A": "own", "B": "site"}.items()
    assert variables(trainer)["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
    assert planned.job["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "team"}
    assert (pod["runtimeClassName"], pod["securityContext"]["runAsUser"], pod["hostIPC"]) == (
        "ascend",
        500,
        True,
    )
    assert site.queue_name == "{{ params.queue }}"


def test_a_decorated_function_takes_a_site_and_requirements(plan):
    def add(command, **arguments):
        @task.trainjob(**arguments)
        def train():
            return 1

        train()

    _, trainer, _ = plan(add, default_args={"site": Site(accelerators_per_node=4)}, requirements=["trl"])
    assert (trainer["numProcPerNode"], trainer["command"][-4], trainer["command"][-1]) == (
        4,
        "with-code",
        "function",
    )


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"pod_spec": {"hostIPC": True}}, "pod_spec"),
        ({"site": Site(volcano=True)}, "The site's schedulerName"),
    ],
)
def test_what_a_runtime_of_ones_own_cannot_take_is_refused(plan, arguments, named):
    with pytest.raises(InvalidInputError, match=f"^{named} shapes the runtime"):
        plan(runtime=RUNTIME, **arguments)


def test_the_clients_objects_give_the_same_job_as_their_dicts(plan):
    mount = k8s.V1VolumeMount(name="cache", mount_path="/cache")
    volume = k8s.V1Volume(name="cache", empty_dir=k8s.V1EmptyDirVolumeSource(size_limit="1Gi"))
    as_objects = plan(
        env=[k8s.V1EnvVar(name="A", value="{{ 1 + 1 }}")],
        resources_per_node=k8s.V1ResourceRequirements(limits={"cpu": "2"}),
        tolerations=[
            k8s.V1Toleration(key="gpu", operator="Exists", toleration_seconds=5, effect="NoExecute")
        ],
        image_pull_secrets=[k8s.V1LocalObjectReference(name="registry")],
        pod_spec=k8s.V1PodSpec(
            containers=[k8s.V1Container(name="node", volume_mounts=[mount])], volumes=[volume]
        ),
    )
    assert as_objects == plan(
        env={"A": "2"},
        resources_per_node={"limits": {"cpu": "2"}},
        tolerations=[{"key": "gpu", "operator": "Exists", "tolerationSeconds": 5, "effect": "NoExecute"}],
        image_pull_secrets=["registry"],
        pod_spec={
            "containers": [{"name": "node", "volumeMounts": [{"name": "cache", "mountPath": "/cache"}]}],
            "volumes": [{"name": "cache", "emptyDir": {"sizeLimit": "1Gi"}}],
        },
    )
    assert "cache" in [each["name"] for each in as_objects[2]["volumes"]]


def test_default_args_that_were_meant_for_other_operators_are_named_and_change_nothing(plan, capsys):
    theirs = {"requirements": ["pandas"], "pod_spec": {"hostIPC": True}, "site": "east", "code": "E4"}
    assert plan(default_args=theirs) == plan()
    assert "requirements is not taken from default_args" in capsys.readouterr().out


def test_a_folder_travels_without_its_hidden_files(plan, tmp_path):
    names = ["train.py", "lib/util.py", ".env", ".git/config", "lib/__pycache__/util.pyc"]
    write_files(tmp_path / "dags/job", dict.fromkeys(names, b"pass"))
    files = plan(code="job")[0].prerequisites[0]["binaryData"]
    [sent] = [content for name, content in files.items() if name.endswith("code.zip")]
    os.utime(tmp_path / "dags/job/train.py", (0, 0))

    assert zipfile.ZipFile(io.BytesIO(b64decode(sent))).namelist() == ["lib/util.py", "train.py"]
    assert plan(code="job")[0].prerequisites[0]["binaryData"] == files


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"weights": random.Random(0).randbytes(800_000)}, "may to 700,000"),
        ({"zeros": bytes(21_000_000)}, "may have 20,000,000"),
        ({f"{number}.py": b"" for number in range(2001)}, "1 to 2,000"),
        ({".hidden": b""}, "has 0 files"),
    ],
)
def test_a_folder_past_a_limit_is_refused(plan, tmp_path, files, message):
    write_files(tmp_path / "dags/job", files)
    with pytest.raises(InvalidInputError, match=message):
        plan(code="job")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"code": "{{ params.code }}", "params": {"code": ".."}}, "outside the DAG's folder"),
        ({"code": "https://host/repo"}, r"or git\+https://"),
        ({"code": "git+https://me:hunter22@host/repo"}, "A URL holds a user"),
        ({"code": "git+https://host/repo@main", "wait": False}, "Put a whole commit"),
        ({"requirements": ["trl"], "command": None}, "Pass it as command"),
    ],
)
def test_code_that_cannot_be_brought_is_refused(plan, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        plan(**arguments)


def test_a_branch_is_resolved_without_accelerators_and_a_commit_is_not_resolved_again(plan):
    job = {"resources_per_node": {"nvidia.com/gpu": 8, "cpu": 64}, "num_nodes": 4, "queue_name": "team"}
    planned, resolver, _ = plan(
        code="git+https://host/repo@main", secret_env={"GIT_TOKEN": "git/token"}, **job
    )
    _, trainer, _ = plan(code=f"git+https://host/repo@{'f' * 40}", **job)

    assert (resolver["command"][-1], resolver["resourcesPerNode"]["limits"]) == (
        "resolve-commit",
        {"cpu": "4"},
    )
    assert "numNodes" not in resolver
    assert "GIT_TOKEN" in variables(resolver)
    assert planned.job["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "team"}
    assert (trainer["numNodes"], variables(trainer)["AIRFLOW_TRAINER_COMMIT"]) == (4, "f" * 40)


def test_a_branch_is_resolved_by_a_pod_that_can_run_where_the_job_can(plan):
    site = Site(image_pull_secrets=["sites"], uid=1000, hardware="ascend")
    own = {"image_pull_secrets": ["own"], "pod_spec": {"dnsConfig": {"searches": ["corp"]}}}
    _, resolver, pod = plan(code="git+https://host/repo@main", site=site, **own)

    assert resolver["command"][-1] == "resolve-commit"
    assert {each["name"] for each in pod["imagePullSecrets"]} == {"sites", "own"}
    assert (pod["securityContext"]["runAsUser"], pod["dnsConfig"]) == (1000, {"searches": ["corp"]})
    assert "runtimeClassName" not in pod
