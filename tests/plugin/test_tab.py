import json
import re
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.airflow import Run
from tests.support.sandbox import condition, wait_until

pytestmark = pytest.mark.cluster


def take_the_quota(namespace):
    container = {"name": "hog", "image": "shell", "command": ["sleep", "900"]}
    container["resources"] = {"limits": {"nvidia.com/gpu": 2}}
    namespace.apply(
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "hog", "labels": {"kueue.x-k8s.io/queue-name": "queue"}},
            "spec": {
                "suspend": True,
                "template": {"spec": {"restartPolicy": "Never", "containers": [container]}},
            },
        }
    )
    wait_until(
        lambda: any(condition(w, "Admitted") for w in namespace.list("Workload")), "the quota to be taken"
    )


def expect_points(browser, count):
    line = browser.tab.locator("main > .loss [data-name=Training] polyline")
    expect(line).to_have_attribute("points", re.compile(rf"^(\S+ ){{{count - 1}}}\S+$"))


def assert_self_contained(browser):
    assert [url for url in browser.requests if not url.startswith((browser.url, "data:", "blob:"))] == []
    assert [error for error in browser.errors if "/trainer/" in error] == []


def test_a_job_triggered_from_its_form_is_seen_from_the_queue_to_success(site, browser, statsd):
    (site.gates / "steps").write_text("0")
    take_the_quota(site.namespace)
    form = browser.open_form("paced")
    form.get_by_role("spinbutton", name="steps").fill("30")
    run = Run(site.airflow, "paced", browser.submit(form))

    browser.open(f"/dags/paced/runs/{run.id}/tasks/train")
    browser.page.locator("a[href$='/tasks/train/plugin/training']").first.click()
    tab, state = browser.tab, browser.tab.locator(".heading .pill")
    expect(state).to_have_text("Queued")
    expect(tab.locator(".heading")).to_contain_text("WaitingForQuota")
    expect(tab.locator(".tiles")).to_contain_text("next in line")

    (site.gates / "steps").write_text("8")
    site.namespace.delete("Job", "hog")
    expect(state).to_have_text("Running")
    expect_points(browser, 8)

    # The curve goes on from where another triggerer left it.
    site.airflow.restart_triggerer()
    (site.gates / "steps").write_text("20")
    expect_points(browser, 20)
    expect(tab.locator(".tiles")).to_contain_text("step 20 of 30")

    (site.gates / "steps").write_text("30")
    assert run.ends() == "success", run.log()
    wait_until(lambda: not site.namespace.list("TrainJob"), "the job to be deleted")
    browser.page.reload()
    expect(state).to_have_text("Succeeded")
    expect_points(browser, 30)
    expect(tab.locator(".timeline .legend")).to_have_text(re.compile("^Queued.*Starting.*Running"))
    expect(tab.locator(".pods tbody tr")).to_have_count(2)
    manifest = tab.locator(".manifest pre").text_content()
    assert "numNodes: 2" in manifest
    assert "hunter2" not in manifest

    expect(tab.locator("html")).to_have_class("light")
    browser.page.emulate_media(color_scheme="dark")
    expect(tab.locator("html")).to_have_class("dark")
    assert_self_contained(browser)

    result = run.result()
    links = site.airflow.request("GET", f"{run.path}/taskInstances/train/links")["extra_links"]
    job, run_id = f"{site.namespace.name}/{result['name']}", quote(run.id, safe="")
    assert {name: url for name, url in links.items() if url} == {
        "Training": f"{site.airflow.url}/dags/paced/runs/{run_id}/tasks/train/plugin/training",
        "Grafana": f"https://grafana.invalid/d/gpu?job={job}&run={run_id}",
    }
    sent = {
        name: float(value) for name, value in re.findall(r"trainer\.(\w+):([\d.]+)", "\n".join(statsd.lines))
    }
    assert sent["queue_time"] == pytest.approx(1000 * result["queued_seconds"], abs=100)
    assert sent["run_time"] == pytest.approx(1000 * result["run_seconds"], abs=100)
    assert sent["accelerator_seconds"] == pytest.approx(2 * result["run_seconds"], abs=1)


@pytest.mark.oldest
@pytest.mark.parametrize("route", ["index.html", "main.js", "run?run_id=r", "task?run_id=r&task_id=train"])
def test_every_route_needs_a_login_and_the_right_to_read_that_dag(site, route):
    passwords = site.airflow.home / "passwords.json"
    viewer = {"username": "sweep", "password": json.loads(passwords.read_text())["sweep"]}
    with httpx.Client(base_url=site.airflow.url, timeout=120) as client:
        assert client.get(f"/trainer/dags/sweep/{route}").status_code == 401
        token = httpx.post(f"{site.airflow.url}/auth/token", json=viewer, timeout=120).json()["access_token"]

        def with_cookie(value, dag_id):
            headers = {"Cookie": f"trainer_login={value}"}
            return client.get(f"/trainer/dags/{dag_id}/{route}", headers=headers).status_code

        answers = [with_cookie(token, "sweep"), with_cookie(token, "paced"), with_cookie("made-up", "sweep")]
        assert answers == ([401, 401, 401] if "?" in route else [200, 403, 403])

        client.headers["Authorization"] = f"Bearer {token}"
        assert client.get(f"/trainer/dags/sweep/{route}").status_code == 200
        assert client.get(f"/trainer/dags/paced/{route}").status_code == 403
