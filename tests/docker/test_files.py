"""Nothing here builds or runs an image."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from airflow_trainer_provider._airflow.compat import conf
from airflow_trainer_provider._local import conda
from airflow_trainer_provider._manifests import checks
from airflow_trainer_provider._manifests.dialects import NEWEST
from airflow_trainer_provider._manifests.options import parse_options
from airflow_trainer_provider._manifests.saving import allow_saving
from airflow_trainer_provider._manifests.trainjob import build_trainjob
from airflow_trainer_provider._provider_info import SETTINGS
from airflow_trainer_provider._steps.engines.llamafactory import LLAMAFACTORY_IMAGE
from airflow_trainer_provider._steps.engines.megatron import MEGATRON_IMAGE

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"


@pytest.mark.parametrize(
    ("name", "image"), [("megatron", MEGATRON_IMAGE), ("llamafactory", LLAMAFACTORY_IMAGE)]
)
def test_an_engines_image_builds_on_its_default(name, image):
    assert re.findall(r"^FROM (.*)", (DOCKER / f"{name}.Dockerfile").read_text(), re.M) == [image]


def test_all_that_the_airflow_image_copies_is_in_its_context():
    copies = re.findall(r"^COPY \S+ (.*) \S+$", (DOCKER / "airflow.Dockerfile").read_text(), re.M)
    copied = {name for names in copies for name in names.split()}
    assert copied == set(
        re.findall(r"^!(.*)", (DOCKER / "airflow.Dockerfile.dockerignore").read_text(), re.M)
    )
    assert all((ROOT / name).exists() for name in copied)


@pytest.mark.cluster
def test_compose_reads_its_file_and_airflow_knows_every_setting_in_it(tmp_path):
    compose = conda.install("compose", ["docker-compose=5.5.1"]) / "bin" / "docker-compose"
    command = [compose, "--file", DOCKER / "compose.yaml", "config", "--format", "json"]
    needed = dict.fromkeys(("AIRFLOW_UID", "AIRFLOW_SECRET", "POSTGRES_PASSWORD", "TRAINER_DEPLOYMENT"), "1")
    needed |= {"AIRFLOW_FERNET_KEY": "1", "TRAINER_KUBECONFIG": os.devnull, "HOME": str(tmp_path)}
    services = json.loads(subprocess.check_output(command, env=needed))["services"]

    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == [
        "127.0.0.1"
    ]
    assert Path(*map(services["scheduler"]["build"].get, ("context", "dockerfile"))).is_file()
    for name in services["scheduler"]["environment"].keys() - {"AIRFLOW_CONN_KUBERNETES_DEFAULT"}:
        _, section, key = name.lower().split("__")
        assert key in (
            SETTINGS if section == "trainer" else conf.configuration_description[section]["options"]
        )
    assert subprocess.run(command, env=needed | {"AIRFLOW_SECRET": ""}, capture_output=True).returncode


def test_the_shipped_runtime_gives_a_torchrun_nothing_to_be_warned_of():
    runtime = yaml.safe_load((DOCKER / "runtime.yaml").read_text())
    options = parse_options({"num_nodes": 2, "command": ["torchrun", "train.py"]})
    job = build_trainjob(options, [], runtime)
    assert [
        *checks.enforce(runtime),
        *checks.enforce(job, runtime),
        *allow_saving(job, runtime, NEWEST),
    ] == []
