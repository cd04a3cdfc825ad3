"""Follows docs/first-hour.md on the sandbox. The commands, the values, the form and the DAG come from the pages.

What the sandbox stands in for:

- Steps 1 and 2: it has built Trainer and Kueue from source, at the versions that the page names.
- Step 4: in place of the image and the Helm chart, an Airflow on this machine has the folder `dags/`, the page's
  settings, and a token of the worker's service account.
- `kubectl exec` and `port-forward`: the command runs with that Airflow's settings, and its REST API is the form.
- GPUs: Kueue and the scheduler count them, and CPUs do the work. The self-test is told so, and the runtime gets
  an image for which the sandbox has PyTorch.
- The namespace `ml` gets a suffix, as other tests share the sandbox.
"""

import json
import os
import re
import shutil
import subprocess
import uuid
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from airflow_trainer_provider._objects import QUEUE_LABEL, name_of
from airflow_trainer_provider._sandbox.components import CONTROLLERS
from airflow_trainer_provider._sandbox.credentials import write_kubeconfig
from airflow_trainer_provider._sandbox.objects import make
from airflow_trainer_provider._sandbox.programs import kubernetes_bin
from airflow_trainer_provider._steps.engines.megatron import MEGATRON_IMAGE
from tests.support.airflow import Airflow
from tests.support.training import losses

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/first-hour.md").read_text()
STEPS = dict(re.findall(r"^## \d\. (.*?)\n(.*?)(?=^## )", PAGE, re.DOTALL | re.MULTILINE))
TRAINER, KUEUE, NAMESPACE, AIRFLOW, DOCTOR, SELF_TEST, FIRST_DAG = STEPS.values()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def helm_settings():
    [values] = blocks(AIRFLOW, "yaml")
    return yaml.safe_load(values)["config"]


def test_the_page_installs_the_versions_that_are_tested():
    versions = {controller.name: controller.version for controller in CONTROLLERS}
    assert re.findall(r"\bv\d[\d.]+", TRAINER + KUEUE) == [versions["trainer"], versions["kueue"]]
    [airflow] = re.findall(
        r"^FROM apache/airflow:(.*)", (ROOT / "docker/airflow.Dockerfile").read_text(), re.M
    )
    assert f'airflowVersion: "{airflow}"' in AIRFLOW


def test_the_page_on_installing_leads_to_the_same_cluster_and_settings():
    installing = (ROOT / "docs/installing.md").read_text()
    assert blocks(NAMESPACE, "sh")[0] in blocks(installing, "sh")
    sections = (
        "".join([f"[{section}]\n", *(f"{name} = {value}\n" for name, value in options.items())])
        for section, options in helm_settings().items()
    )
    assert blocks(installing, "ini") == ["\n".join(sections)]


class Reader:
    """Someone in a checkout, with the administrator's kubeconfig."""

    def __init__(self, sandbox, folder):
        self.sandbox, self.admin, self.folder = sandbox, sandbox.admin(), folder
        self.namespace = f"ml-{uuid.uuid4().hex[:8]}"
        for name in ("docker", "dags"):
            shutil.copytree(ROOT / name, folder / name)
        path = f"{kubernetes_bin()}{os.pathsep}{os.environ['PATH']}"
        self.environment = {"PATH": path, "HOME": str(folder), "KUBECONFIG": str(sandbox.kubeconfig)}

    def own(self, text):
        return re.sub(r"\bml\b", self.namespace, text)

    def types(self, commands, environment=None):
        done = subprocess.run(
            ["bash", "-euc", self.own(commands)],
            cwd=self.folder,
            env=environment or self.environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def installs_airflow(self):
        self.admin.apply(make("v1", "Namespace", "airflow"))
        self.admin.apply(make("v1", "ServiceAccount", "airflow-worker", "airflow"))
        token = self.types("kubectl create token airflow-worker -n airflow").strip()
        write_kubeconfig(self.sandbox.paths, kubeconfig := self.folder / "worker", token, "airflow")
        connection = {"conn_type": "kubernetes", "extra": {"kube_config_path": str(kubeconfig)}}
        settings = {
            f"AIRFLOW__{section}__{name}".upper(): self.own(value)
            for section, options in helm_settings().items()
            for name, value in options.items()
        }
        settings |= {"KUBECONFIG": str(kubeconfig), "AIRFLOW_CONN_KUBERNETES_DEFAULT": json.dumps(connection)}
        settings |= {
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "True",
            "AIRFLOW__TRAINER__DEFER_AFTER": "",
        }
        return Airflow(self.folder / "airflow", self.folder / "dags", settings)

    def close(self):
        for job in self.admin.list("TrainJob", self.namespace):
            self.admin.delete("TrainJob", self.namespace, name_of(job))
        self.admin.delete("ClusterRoleBinding", "", "airflow-trainer")


def dags_in(step):
    return re.findall(r"the DAG `(\w+)`", step)


def triggered(airflow, dag_id, **form):
    airflow.request("PATCH", f"/dags/{dag_id}", {"is_paused": False})  # As the form does.
    run = airflow.trigger(dag_id, **form)
    state = run.ends(1500)
    failed = [task["task_id"] for task in run.tasks() if task["state"] == "failed"]
    assert state == "success", "\n".join(run.log(task)[-4000:] for task in failed)
    return run


def queue_of(run, task):
    return yaml.safe_load(run.result(task, key="training_manifest")["yaml"])["metadata"]["labels"][
        QUEUE_LABEL
    ]


@pytest.mark.cluster
@pytest.mark.training
@pytest.mark.timeout(2400)
def test_the_page_leads_from_a_bare_namespace_to_the_readmes_model(sandbox, tmp_path):
    with closing(Reader(sandbox, tmp_path)) as reader:
        runtime = tmp_path / "docker/runtime.yaml"
        runtime.write_text(re.sub(r"image: \S+", f"image: {MEGATRON_IMAGE}", runtime.read_text()))
        reader.types(*blocks(NAMESPACE, "sh"))

        [example] = blocks((ROOT / "README.md").read_text(), "python")
        (tmp_path / re.search(r" as `(dags/\w+\.py)`", AIRFLOW)[1]).write_text(example)
        with closing(reader.installs_airflow()) as airflow:
            airflow.start()

            report = reader.types(blocks(DOCTOR, "sh")[0].partition(" -- ")[2], airflow.environment)
            said = [line.split() for line in report.splitlines()]
            assert {words[0] for words in said} == {"ok", "note"}, report
            assert all(line.split() in said for line in blocks(DOCTOR, "text")[0].splitlines()), report

            form = json.loads(*blocks(SELF_TEST, "json"))
            params = airflow.request("GET", "/dags/trainer_selftest/details")["params"]
            assert form.keys() <= params.keys()
            assert form["hardware"] in params["hardware"]["schema"]["enum"]
            run = triggered(airflow, *dags_in(SELF_TEST), **form | {"hardware": "cpu"})
            assert [check["result"] for check in run.result("selftest.report")["checks"]] == ["ok"] * 9
            assert queue_of(run, "selftest.interrupt") == "training"  # It names none.

            nightly, maintenance = dags_in(FIRST_DAG)
            run = triggered(airflow, nightly)
            curve = losses(run.log())
            assert list(curve) == list(range(1, 101))
            assert curve[100] < curve[1] / 10
            assert "Rank 0 of 2" in run.log()
            assert run.result()["accelerator_seconds"] > 0
            volume = sandbox.volume_path(reader.namespace, "trainer-workspace")
            assert (volume / "quickstart" / f"{run.id}.pt").stat().st_size

            triggered(airflow, maintenance)
