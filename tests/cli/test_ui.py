import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from airflow.utils.file import list_py_file_paths
from playwright.sync_api import expect

from airflow_trainer_provider._cli.own_airflow import shipped_dags
from airflow_trainer_provider._cli.ui_dags import DagFolders
from airflow_trainer_provider._cli.ui_run import run_ui
from airflow_trainer_provider._objects import dig
from airflow_trainer_provider.exceptions import InvalidInputError
from tests.support.browser import browsing
from tests.support.sandbox import wait_until

RUNS_LOCALLY = {
    *("megatron_finetune", "llamafactory_finetune", "post_training", "own_code", "hyperparameter_sweep"),
    *("announce_data", "train_on_new_data", "trainer_selftest", "trainer_maintenance"),
}


@pytest.fixture(autouse=True)
def keep_signal_handlers():
    handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for each, handler in handlers.items():
        signal.signal(each, handler)


def test_another_airflows_folder_is_left_alone(tmp_path):
    (tmp_path / "airflow.db").write_text("precious")
    with pytest.raises(InvalidInputError, match="Choose an empty --home"):
        run_ui(tmp_path, 0)
    assert list(tmp_path.iterdir()) == [tmp_path / "airflow.db"]


def test_a_port_that_is_taken_is_refused_at_once(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(InvalidInputError, match="another --port"),
    ):
        run_ui(tmp_path, taken.getsockname()[1])


@pytest.mark.parametrize(
    ("dags", "complaint"),
    [("absent", "is not a folder"), (".", "holds Airflow's own files"), ("ui/shipped-dags", "is replaced")],
)
def test_a_folder_that_cannot_hold_dags_is_refused_at_once(tmp_path, dags, complaint):
    (tmp_path / "ui/shipped-dags").mkdir(parents=True)
    with pytest.raises(InvalidInputError, match=f"--dags .* {complaint}"):
        run_ui(tmp_path / "ui", 0, tmp_path / dags)


def test_airflow_finds_the_shipped_dags_that_can_run_here_but_for_those_that_the_user_has_copied(tmp_path):
    def found():
        return {Path(file).stem for file in list_py_file_paths(folders.shipped)}

    folders = DagFolders.of(tmp_path, None)
    folders.prepare()
    here = {file.stem for file in shipped_dags().glob("*.py")} - {"mindspeed_finetune"}
    assert found() == here

    copy = shutil.copy(shipped_dags() / "selftest.py", tmp_path / "dags")
    folders.prepare()
    assert found() == here - {"selftest"}
    Path(copy).unlink()
    folders.hide_shipped()
    assert found() == here


@contextmanager
def serving(home, dag_id, *options):
    command = [
        Path(sys.executable).with_name("airflow-trainer"),
        "ui",
        "--port=0",
        f"--home={home}",
        *options,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while "Ctrl-C" not in said:
                said += (line := process.stdout.readline())
                assert line, said
            address, user, password = re.findall(r"^\w+: +(\S+)$", said, re.MULTILINE)
            with httpx.Client(base_url=address, timeout=120) as client:
                token = client.post("/auth/token", json={"username": user, "password": password}).json()
                client.headers["Authorization"] = f"Bearer {token['access_token']}"
                wait_until(lambda: client.get(f"/api/v2/dags/{dag_id}").is_success, "the DAG", 300)
                login = user, password
                yield SimpleNamespace(process=process, said=said, address=address, login=login, client=client)
        finally:
            process.terminate()


@pytest.mark.soak
def test_it_serves_the_shipped_dags_on_loopback_with_the_login_that_it_prints(tmp_path):
    with serving(tmp_path, "megatron_finetune") as ui:
        family = psutil.Process(ui.process.pid).children(recursive=True)
        pids = {each.pid for each in family}
        listening = [c for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in pids]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    assert ui.process.returncode == 0
    assert not psutil.wait_procs(family, timeout=60)[1]


@pytest.mark.cluster
@pytest.mark.timeout(1500)
def test_a_dag_of_ones_own_is_listed_and_its_job_is_stopped_with_the_ui(tmp_path):
    def listed():
        return {dag["dag_id"] for dag in ui.client.get("/api/v2/dags").json()["dags"]}

    def view():
        page = ui.client.get("/trainer/dags/hello/task", params={"run_id": "run", "task_id": "train"})
        return dig(page.json(), "job", "view")

    (own := tmp_path / "my dags").mkdir()
    page = (Path(__file__).parents[2] / "docs/sandbox.md").read_text()
    hello = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("sleep(1)", "sleep(60)")
    with serving(tmp_path / "ui", "megatron_finetune", f"--dags={own}") as ui:
        assert f"Put your own DAGs in {own}\n" in ui.said
        wait_until(lambda: listed() == RUNS_LOCALLY, "the shipped DAGs")
        (own / "hello.py").write_text(hello)
        wait_until(lambda: "hello" in listed(), "the new DAG", 120)  # Airflow's own pace is 300 seconds.
        ui.client.post("/api/v2/dags/hello/dagRuns", json={"dag_run_id": "run", "logical_date": None})
        task = "/api/v2/dags/hello/dagRuns/run/taskInstances/train"
        wait_until(lambda: ui.client.get(task).json()["state"] == "deferred", "the deferral")
        wait_until(lambda: dig(view(), "status", "phase") == "running", "the job")
        interrupted = time.time()
    ended = time.time()

    with serving(tmp_path / "ui", "hello", f"--dags={own}") as ui, browsing(ui.address) as browser:
        wait_until(lambda: ui.client.get(task).json()["state"] == "failed", "the task to fail", 300)
        (running, began), (failed, stopped) = view()["timeline"][-2:]
        assert (running, failed) == ("running", "failed")
        assert interrupted - 1 <= stopped <= ended
        assert view()["status"]["run_seconds"] == pytest.approx(stopped - began, abs=1)

        browser.log_in(*ui.login)
        browser.open("/dags/hello/runs/run/tasks/train/plugin/training")
        expect(browser.tab.locator(".notice.error")).to_contain_text("was stopped with the UI")

        shutil.copy(shipped_dags() / "mindspeed_finetune.py", own)
        wait_until(lambda: "mindspeed_finetune" in listed(), "the copy", 120)
        run = browser.submit(browser.open_form("mindspeed_finetune"))
        browser.open(f"/dags/mindspeed_finetune/runs/{run}/plugin/training-run")
        expect(browser.tab.locator(".notice.error")).to_contain_text("Needs Ascend NPUs and your image")


@pytest.mark.soak
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("dag_id", "group"), [("llamafactory_finetune", "finetune"), ("hyperparameter_sweep", "sweep")]
)
def test_a_shipped_dags_untouched_form_gives_a_better_model(tmp_path, dag_id, group):
    with serving(tmp_path, dag_id) as ui:
        with browsing(ui.address) as browser:
            browser.log_in(*ui.login)
            run = f"/api/v2/dags/{dag_id}/dagRuns/{browser.submit(browser.open_form(dag_id))}"
        wait_until(lambda: ui.client.get(run).json()["end_date"], "the run to end", 2700)
        assert ui.client.get(run).json()["state"] == "success"
        result = f"{run}/taskInstances/{group}.evaluate/xcomEntries/return_value"
        measured = ui.client.get(result, params={"deserialize": True, "stringify": False}).json()["value"]
    base, tuned = (measured["outputs"][model]["validation_loss"] for model in ("base", "tuned"))
    assert tuned < base / 2


@pytest.mark.soak
@pytest.mark.timeout(3000)
def test_the_sweeps_form_runs_with_tpe(tmp_path):
    with serving(tmp_path, "hyperparameter_sweep") as ui, browsing(ui.address) as browser:
        browser.log_in(*ui.login)
        form = browser.open_form("hyperparameter_sweep")
        form.get_by_role("button", name="Search", exact=True).click()
        form.locator("#element_search").click()
        browser.page.get_by_role("option", name="tpe").click()
        form.locator("[name=element_trials]").fill("2")
        run = f"dags/hyperparameter_sweep/runs/{browser.submit(form)}"
        browser.page.goto("about:blank")  # Airflow's own page would go on polling.
        state = f"/api/v2/{run.replace('/runs/', '/dagRuns/')}"
        wait_until(lambda: ui.client.get(state).json()["end_date"], "the run to end", 2700)

        ended = ui.client.get(state).json()
        assert (ended["conf"]["search"], ended["state"]) == ("tpe", "success")
        browser.open(f"/{run}/plugin/training-run")
        expect(browser.tab.locator(".leaderboard tbody .pill")).to_have_text(["Succeeded"] * 2)
