"""The shipped LlamaFactory DAGs, under a real scheduler, on the sandbox, with real git and MLflow servers."""

import base64
import json
import os
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from airflow_trainer_provider._sandbox import objects
from tests.pipelines.conftest import DAGS
from tests.pipelines.pages import curve, facts, logged_in, rows, run_page
from tests.support.airflow import Airflow, Run
from tests.support.preemption import find_worker, held_until_sigterm, urgent_job
from tests.support.sandbox import Namespace, wait_until
from tests.support.steps import read_files
from tests.support.training import losses

pytestmark = [pytest.mark.cluster, pytest.mark.training, pytest.mark.timeout(3000)]

ANSWERS = {"Hi": "Ahoy", "Wind?": "North", "Tide?": "Low", "Lamp?": "Lit"}
ASK = """
import json, sys, transformers
ask = transformers.pipeline("text-generation", sys.argv[1], max_new_tokens=9, do_sample=False)
chats = ask([[{"role": "user", "content": question}] for question in sys.argv[2:]])
print(json.dumps([chat[0]["generated_text"][-1]["content"] for chat in chats]))
"""
STEPS = ("fetch_model", "prepare_dataset", "preprocess", "train", "export")
TINY = {"cpus": 1, "max_length": 64, "learning_rate": 1e-2, "micro_batch_size": 2}


@pytest.fixture(scope="module")
def team(sandbox, git_server, tiny_llama, llamafactory_python, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    # The only changes: the tiny model, the claim's name, git-lfs for the pods, and jobs that stay to be searched.
    path = os.pathsep.join([str(Path(llamafactory_python).parent), git_server.env["PATH"]])
    for name in ("llamafactory_finetune.py", "train_on_new_data.py"):
        text = (DAGS / name).read_text().replace("Site(", f"Site(env={ {'PATH': path} }, ")
        text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "pvc://model")
        text = text.replace("finetune(", "finetune(default_args={'cleanup': 'never'},")
        (home / "dags" / name).write_text(text.replace(objects.WORKSPACE_CLAIM, "work"))
    with closing(Namespace(sandbox)) as namespace:
        shutil.copytree(tiny_llama, namespace.pvc("work") / "model")
        extra = {"kube_config_path": str(namespace.kubeconfig(home / "kubeconfig"))}
        settings = {
            "AIRFLOW_CONN_KUBERNETES_DEFAULT": json.dumps({"conn_type": "kubernetes", "extra": extra}),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__TRAINER__NAMESPACE": namespace.name,
        }
        with closing(Airflow(home / "home", home / "dags", settings)) as airflow:
            airflow.start()
            volume = sandbox.volume_path(namespace.name, "work")
            yield SimpleNamespace(airflow=airflow, namespace=namespace, volume=volume)


@pytest.fixture(scope="module")
def nightly(team, git_server):
    """The conf of a run from a CSV on the git server to a branch there, with the guide's Secret."""
    repository = git_server.create_repository()
    lines = [f"{question}{'!' * n},{answer}" for question, answer in ANSWERS.items() for n in range(4)]
    git_server.commit(repository, {"rows.csv": "\n".join(["Prompt,Completion", *lines, "Fog?,"]).encode()})
    keys = {name: f"MODEL_REPO_{name}" for name in ("GIT_USER", "GIT_TOKEN")}
    secret = objects.make("v1", "Secret", "aml-image-builder-secret")
    team.namespace.apply(secret | {"stringData": {keys.get(k, k): v for k, v in git_server.secret.items()}})
    conf = {
        **TINY,
        "dataset": f"git+{repository}@main#rows.csv",
        "destination": f"git+{repository}@tuned",
        "secret": "aml-image-builder-secret",
        "secret_keys": keys,
        "lora_rank": 16,
        "max_steps": 150,
        "require_improvement": True,
    }
    return SimpleNamespace(repository=repository, conf=conf)


@pytest.fixture(scope="module")
def first_run(team, nightly):
    run = team.airflow.trigger("llamafactory_finetune", **nightly.conf)
    succeeds(run)
    return run


@pytest.fixture(scope="module")
def browser(team):
    with logged_in(team.airflow) as browser:
        yield browser


def succeeds(run):
    state = run.ends(2400)
    assert state == "success", [
        run.log(task["task_id"])[-4000:] for task in run.tasks() if task["state"] == "failed"
    ]


def outputs(run, task):
    return run.result(f"finetune.{task}")["outputs"]


def events(run):
    found = run.airflow.request("GET", "/assets/events", source_run_id=run.id, source_dag_id=run.dag_id)
    return [event["extra"] for event in found["asset_events"]]


def asks(run):
    waiting = {"deferred", "awaiting_input", "failed", "upstream_failed"}
    wait_until(lambda: run.task("finetune.approve")["state"] in waiting, "the question", 2400)
    # Airflow fails a task that is answered before its scheduler has heard that the worker left.
    left = f"TaskInstance Finished: dag_id={run.dag_id}, task_id=finetune.approve, run_id={run.id},"
    wait_until(lambda: left in run.airflow.output("scheduler"), "the scheduler to see the pause")


def decide(run, option):
    asks(run)
    path = f"{run.path}/taskInstances/finetune.approve/-1/hitlDetails"
    request = run.airflow.request("GET", path)
    run.airflow.request("PATCH", path, {"chosen_options": [option], "params_input": {}})
    return request


def test_a_csv_in_git_becomes_a_merged_model_on_a_branch_that_answers_as_trained(
    first_run, nightly, git_server, llamafactory_python, tmp_path
):
    clone = git_server.clone(nightly.repository, tmp_path / "clone", "tuned")
    answers = subprocess.check_output([llamafactory_python, "-c", ASK, clone, *ANSWERS])
    [event] = events(first_run)

    assert json.loads(answers.splitlines()[-1]) == list(ANSWERS.values())
    assert not list(clone.glob("adapter*"))
    assert event["location"] == nightly.conf["destination"]
    assert event["revision"] == git_server.git(clone, "rev-parse", "HEAD")
    assert event["metrics"]["validation_loss"] < event["metrics"]["base_validation_loss"]


def test_the_runs_page_leads_with_the_model_its_scores_and_its_data(first_run, nightly, browser):
    page = run_page(browser, first_run)
    model, data = facts(page.locator("main > :first-child .model")), facts(page.locator(".data"))
    measured = outputs(first_run, "evaluate")
    heading, _, validation = rows(page.locator(".scores table"))

    assert model["Location"] == [f"pvc://{outputs(first_run, 'export')['path']}", "on the PVC work"]
    assert model["Published to"] == [
        nightly.conf["destination"],
        f"revision {events(first_run)[0]['revision']}",
    ]
    assert model["Made from"] == ["pvc://model"]
    assert heading[:3] == ["Score", "Base model", "Tuned model"]
    assert [float(cell) for cell in validation[1:3]] == pytest.approx(
        [measured[name]["validation_loss"] for name in ("base", "tuned")], rel=0.01
    )
    assert validation[3].endswith("better")
    assert page.locator(".answers [data-role=tuned] p").inner_text() == measured["tuned"]["answer"]
    assert data["Source"][0] == nightly.conf["dataset"]
    assert data["Rows"] == ["17 read", "15 for training", "1 held out", "1 bad", "0 repeated"]
    assert data["First bad rows"][0].startswith("rows.csv, line 18: ")
    expect(page.locator(".cost")).to_contain_text("Accelerator-hours0no job held an accelerator")


def test_a_mistake_in_the_form_is_told_once_though_no_job_was_submitted(team, browser):
    run = team.airflow.trigger("llamafactory_finetune", destination="git+https://host.invalid/repo")
    assert run.ends() == "failed"
    page = run_page(browser, run)

    assert page.locator("main > *").count() == 1
    expect(page.locator(".failures .notice.error")).to_have_text(
        [re.compile("destination: .*names no branch")]
    )
    assert set(page.locator("h1 a").all_inner_texts()) == {"finetune.fetch_model", "finetune.prepare_dataset"}


def test_no_log_object_or_file_holds_the_password(team, first_run, git_server, sandbox):
    kinds = ("TrainJob", "TrainingRuntime", "JobSet", "Job", "Pod", "ConfigMap", "Event")
    places = {
        "objects": json.dumps([team.namespace.list(kind) for kind in kinds]).encode(),
        "audit": sandbox.audit_log.read_bytes(),
    }
    for folder in (team.airflow.home, team.volume):  # Airflow's logs and database, and the PVC.
        places |= {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    basic = base64.b64encode(f"{git_server.user}:{git_server.password}".encode())

    assert b"MODEL_REPO_GIT_TOKEN" in places["objects"]
    assert "Published to" in first_run.log("finetune.publish")
    assert [
        name for name, text in places.items() if git_server.password.encode() in text or basic in text
    ] == []


def test_a_second_run_repeats_no_step_and_waits_for_approval(
    team, nightly, first_run, mlflow_server, browser
):
    before = read_files(team.volume).keys()
    run = team.airflow.trigger(
        "llamafactory_finetune", **nightly.conf, approval=True, mlflow_uri=mlflow_server
    )
    asks(run)
    assert_the_request_can_be_read(browser, run)
    request = decide(run, "Approve")
    succeeds(run)
    query = {"run_id": outputs(run, "log_metrics")["run_id"]}
    logged = httpx.get(f"{mlflow_server}/api/2.0/mlflow/runs/get", params=query).json()["run"]["data"]

    assert all(outputs(run, task)["cached"] for task in (*STEPS, "evaluate", "publish"))
    assert run.result("finetune.train") == run.result("finetune.train_lookup")  # It has no job of its own.
    assert "Measuring" not in run.log("finetune.evaluate")
    assert read_files(team.volume).keys() == before
    assert not request["params"]
    assert events(run) == events(first_run)
    assert {each["key"]: each["value"] for each in logged["metrics"]} == events(run)[0]["metrics"] | {
        "steps": 150
    }
    assert_the_page_tells_of_the_reuse(browser, run, first_run)


def assert_the_request_can_be_read(browser, run):
    expect(run_page(browser, run).locator(".approval")).to_contain_text("Waits for approval")
    browser.page.get_by_role("link", name="Open the request").click()
    table = browser.page.locator("table", has_text="Better is")
    table.wait_for()
    measured = outputs(run, "evaluate")
    losses = [f"{measured[name]['validation_loss']:.4f}" for name in ("base", "tuned")]
    said = [browser.page.locator(f"h4:text-is({name!r}) + *") for name in ("Asked", "Tuned model's answer")]

    assert rows(table)[::2] == [
        ["Score", "Base model", "Tuned model", "Better is"],
        ["validation_loss", *losses, "lower"],
    ]
    assert [each.inner_text() for each in said] == [measured["prompt"], measured["tuned"]["answer"]]
    assert browser.page.get_by_role("heading", name="Base model's answer").is_visible()
    browser.page.goto("about:blank")


def assert_the_page_tells_of_the_reuse(browser, run, first_run):
    trained = curve(run_page(browser, first_run))
    page = run_page(browser, run)
    assert curve(page) == trained
    expect(page.locator(".approval")).to_contain_text("Approvedby admin")
    expect(page.locator(".model .pill")).to_have_text(["Reused", "Published"])
    expect(page.locator(".jobs tr", has_text=f"from {first_run.id}")).to_contain_text("finetune.trainReused")
    assert facts(page.locator(".model"))["MLflow"] == [outputs(run, "log_metrics")["url"]]

    page = run_page(browser, run, task_id="finetune.train")
    expect(page.locator(".reused")).to_contain_text(f"The run {first_run.id} trained it")
    assert len(curve(page).split()) == 150

    # As earlier releases left a run.
    ours = ["training_step", "training_usage"]
    assert run.airflow.sql("delete from xcom where run_id = %s and key = any(%s) returning 1", run.id, ours)
    run.airflow.sql(
        "update xcom set value = value #- '{status,accelerator_seconds}' where run_id = %s and key = 'training' "
        "returning 1",
        run.id,
    )
    page = run_page(browser, run)
    expect(page.locator(".cost")).to_contain_text("Accelerator-hoursNot known")
    model = facts(page.locator(".model"))
    assert model["Location"] == [f"pvc://{outputs(run, 'export')['path']}"]
    assert model["Published to"][0] == outputs(run, "publish")["destination"]
    assert rows(page.locator(".scores table"))[0][1:3] == ["Base or baseline", "Tuned model"]
    assert curve(page) == trained


@pytest.mark.soak
def test_lora_on_two_nodes_resumes_after_kueue_preempts_it(team):
    steps, namespace = 200, team.namespace
    namespace.queue("queue", {"cpu": 2}, preemption=True)
    conf = {**TINY, "num_nodes": 2, "queue": "queue", "max_steps": steps, "checkpoint_every": 10 * steps}
    run = team.airflow.trigger("llamafactory_finetune", **conf)
    wait_until(lambda: "Training from step 0" in run.log("finetune.train"), "the workers to start", 1500)
    worker = find_worker(namespace, rank=1)
    wait_until(lambda: losses(run.log("finetune.train")), "the first step", 600)
    with held_until_sigterm(worker):
        namespace.apply(urgent_job(namespace.priority_class(100)))
    succeeds(run)

    trained = run.result("finetune.train")
    assert 0 < trained["outputs"]["resumed_from"] < steps
    assert (trained["evictions"], trained["outputs"]["world_size"]) == (1, 2)
    assert list(losses(run.log("finetune.train"))) == list(range(1, steps + 1))


@pytest.mark.soak
def test_a_model_that_is_rejected_or_fails_the_gate_goes_nowhere(team, nightly, first_run, browser):
    conf = nightly.conf | {"destination": "pvc://released"}
    held = team.airflow.trigger("llamafactory_finetune", **conf, max_validation_loss=1e-9)
    rejected = team.airflow.trigger("llamafactory_finetune", **conf, approval=True)
    decide(rejected, "Reject")

    assert (held.ends(2400), rejected.ends(2400)) == ("failed", "success")
    assert "is held back" in held.log("finetune.gate")
    assert events(held) == events(rejected) == []
    assert not (team.volume / "released").exists()
    expect(run_page(browser, held).locator(".failures .notice")).to_contain_text("is held back")
    expect(run_page(browser, rejected).locator(".approval .pill")).to_have_text("Rejected")


@pytest.mark.soak
def test_clearing_a_reused_training_brings_back_a_checkpoint_that_was_deleted(team, nightly, first_run):
    run = team.airflow.trigger("llamafactory_finetune", **nightly.conf)
    succeeds(run)
    checkpoint = team.volume / outputs(run, "train")["path"]
    shutil.rmtree(checkpoint)

    run.clear("finetune.train")
    run.reaches("success", "finetune.train", try_number=2)
    assert not outputs(run, "train")["cached"]
    assert checkpoint.is_dir()


@pytest.mark.soak
def test_new_data_triggers_training(team):
    succeeds(team.airflow.trigger("announce_data", dataset="sample"))
    runs = wait_until(
        lambda: team.airflow.request("GET", "/dags/train_on_new_data/dagRuns")["dag_runs"], "a run"
    )
    run = Run(team.airflow, "train_on_new_data", runs[0]["dag_run_id"])
    succeeds(run)

    [event] = events(run)
    assert (team.volume / event["location"].removeprefix("pvc://") / "model.safetensors").is_file()
