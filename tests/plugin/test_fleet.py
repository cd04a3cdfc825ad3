"""The fleet page on real runs. `test_fleet_view.py` has the sums over days and tries."""

import json
import re
import signal
from contextlib import closing

import httpx
import pytest
from playwright.sync_api import expect

from airflow_trainer_provider._objects import DAG_LABEL
from tests.plugin.test_tab import assert_self_contained
from tests.support.browser import Browser
from tests.support.sandbox import condition, wait_until

pytestmark = pytest.mark.cluster

NONE = "\N{EN DASH}"
NOTHING = {"held": 0, "asked": 0, "used": 0, "lost": 0}


def password_of(site, user):
    return json.loads((site.airflow.home / "passwords.json").read_text())[user]


def token_of(site, user):
    login = {"username": user, "password": password_of(site, user)}
    return httpx.post(f"{site.airflow.url}/auth/token", json=login, timeout=120).json()["access_token"]


def get(site, route, **headers):
    return httpx.get(f"{site.airflow.url}/trainer/fleet/{route}", headers=headers, timeout=120)


def reader(site, user):
    bearer = f"Bearer {token_of(site, user)}"
    return lambda: get(site, "fleet", Authorization=bearer).raise_for_status().json()


def phases(fleet):
    return {job["dag_id"]: job["phase"] for part in ("holding", "waiting") for job in fleet[part]["jobs"]}


def of_dag(fleet, dag_id):
    return next(group for group in fleet["groups"]["dag_id"] if group["name"] == dag_id)


def open_fleet(browser):
    browser.page.locator("a[href$='/plugin/fleet']").first.click()
    return browser.page.frame_locator("iframe[title=Fleet]")


def is_admitted(workload):
    return condition(workload, "Admitted") and not condition(workload, "Finished")


def expect_row(row, *cells):
    expect(row.locator("td")).to_contain_text(cells)


@pytest.fixture
def teams(site):
    """A's job holds the whole queue, and B's waits."""
    read = reader(site, "admin")
    (site.gates / "team_a").unlink(missing_ok=True)
    runs = [site.airflow.trigger("team_a")]
    wait_until(lambda: any(map(is_admitted, site.namespace.list("Workload"))), "the queue to fill", 300)
    runs.append(site.airflow.trigger("team_b"))
    wait_until(lambda: phases(read()) == {"team_a": "running", "team_b": "queued"}, "both jobs", 300)
    yield runs
    for run in runs:
        if run.task()["state"] != "failed":
            run.mark("failed")
    for job in site.namespace.list("TrainJob", f"{DAG_LABEL} in (team_a, team_b)"):
        site.namespace.delete("TrainJob", job["metadata"]["name"])
    wait_until(lambda: not any(map(is_admitted, site.namespace.list("Workload"))), "the queue to empty")


@pytest.mark.oldest
@pytest.mark.parametrize("route", ["index.html", "fleet.js", "fleet"])
def test_every_route_needs_a_login(site, route):
    token = token_of(site, "team_a")
    assert get(site, route).status_code == 401
    assert get(site, route, Authorization="Bearer made-up").status_code == 403
    assert get(site, route, Cookie=f"trainer_login={token}").status_code == (401 if route == "fleet" else 200)
    assert get(site, route, Authorization=f"Bearer {token}").status_code == 200


def test_each_user_sees_who_holds_and_who_waits_in_the_dags_that_they_may_read(site, teams, browser):
    page = open_fleet(browser)
    expect(page.locator(".tiles")).to_contain_text("Held now2by 1 jobWaited for1by 1 job")
    expect_row(page.locator(".holding tbody tr"), "team_a", "train", "2", "Running", "ana", "queue")
    expect_row(page.locator(".waiting tbody tr"), "team_b", "train", "1", "Queued", "<b>bo</b>", "queue")
    expect_row(page.locator(".by-queue tbody tr"), "queue", "2", "1")
    expect_row(page.locator(".by-dag_id tbody tr", has_text="team_a"), "team_a", "2", NONE)
    expect_row(page.locator(".by-owner tbody tr", has_text="<b>bo</b>"), "<b>bo</b>", NONE, "1")
    page.locator(".waiting").get_by_role("link", name="train").click()
    expect(browser.tab.locator(".heading")).to_contain_text("WaitingForQuota")
    assert_self_contained(browser)

    with closing(browser.page.context.browser.new_page(reduced_motion="reduce")) as window:
        restricted = Browser(window, site.airflow.url)
        window.set_default_timeout(180_000)
        restricted.log_in("team_a", password_of(site, "team_a"))
        page = open_fleet(restricted)
        expect(page.locator(".tiles")).to_contain_text("Held now2by 1 jobWaited for0by 0 jobs")
        expect(page.locator(".by-owner tbody tr")).to_have_text([re.compile("^ana")])
        assert "team_b" not in page.locator("main").text_content()
    for user in ("no_xcom", "no_task_instance"):
        fleet = reader(site, user)()
        assert (fleet["total"], phases(fleet)) == (NOTHING, {})
        assert not any(fleet["groups"].values())
        assert not any(day["used"] for day in fleet["days"])

    # What was last written of its job still says "running", and its hours stop with the task.
    teams[0].mark("failed")
    read = reader(site, "team_a")
    first, second = read(), read()
    assert (first["total"]["held"], phases(first)) == (0, {})
    assert first["total"]["used"] > 0
    assert first["total"]["used"] == pytest.approx(second["total"]["used"], abs=2)


@pytest.mark.soak
def test_a_failed_jobs_hours_are_lost_and_a_job_that_nobody_watches_is_marked(site, teams, browser):
    read, (first, second) = reader(site, "admin"), teams
    before = of_dag(read(), "team_a")["lost"]
    (site.gates / "team_a").touch()
    first.reaches("failed")
    (spent,) = first.result(key="training_usage")["tries"]
    assert of_dag(read(), "team_a")["lost"] - before == pytest.approx(spent["used"]) != 0
    wait_until(lambda: phases(read()) == {"team_b": "running"}, "the next job to run", 300)

    def an_hour_passes():
        for table, column in (("xcom", "timestamp"), ("task_instance", "last_heartbeat_at")):
            site.airflow.sql(f"{earlier(table, column)} where run_id = %s returning 1", second.id)

    def earlier(table, column):
        return f"update {table} set {column} = {column} - interval '1 hour'"

    an_hour_passes()
    assert read()["unwatched"]["count"] == 0

    site.airflow.stop(site.airflow.triggerers.pop(), signal.SIGKILL)
    an_hour_passes()
    site.airflow.sql(f"{earlier('job', 'latest_heartbeat')} where job_type = 'TriggererJob' returning 1")
    browser.open("/")
    page = open_fleet(browser)
    try:
        expect(page.locator(".unwatched")).to_contain_text("Nobody has watched 1 job since")
        expect(page.locator(".holding tbody tr")).to_contain_text("Last seen running 1 h")
    finally:
        site.airflow.start_triggerer()
    expect(page.locator(".holding .pill")).to_have_text("Running")
    expect(page.locator(".unwatched")).to_have_count(0)
