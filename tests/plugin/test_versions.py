"""What differs most between Airflow's versions. CI runs this on the oldest as well."""

import pytest
from playwright.sync_api import expect

from tests.plugin.test_fleet import open_fleet
from tests.plugin.test_tab import assert_self_contained, expect_points
from tests.support.sandbox import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.oldest]


def test_deferred_jobs_share_a_triggerer_and_show_in_the_tab(site, browser):
    (site.gates / "steps").write_text("3")
    run = site.airflow.trigger("crowd")
    browser.open(f"/dags/crowd/runs/{run.id}/tasks/train/mapped/1/plugin/training")
    state = browser.tab.locator(".heading .pill")
    expect(state).to_have_text("Running")
    expect_points(browser, 3)

    run.logs('"step": 3', "endless")
    fleet = open_fleet(browser)
    expect(fleet.locator(".holding tbody tr", has_text="crowd")).to_have_count(3)
    fleet.get_by_role("link", name="train [1]").click()
    marked = run.result("endless", key="job")["name"]
    run.mark("failed", "endless")
    wait_until(lambda: not site.namespace.get("TrainJob", marked), "the marked task's job to go")

    (site.gates / "steps").write_text("6")
    run.ends()
    assert [run.task(f"train/{index}")["state"] for index in range(2)] == ["success", "success"]
    expect(state).to_have_text("Succeeded")
    expect_points(browser, 5)

    browser.open(f"/dags/crowd/runs/{run.id}/plugin/training-run")
    expect(browser.tab.locator(".chart polyline")).to_have_count(3)

    browser.open(f"/dags/crowd/runs/{run.id}/tasks/endless/plugin/training")
    expect(browser.tab.locator("main > .notice")).to_contain_text("The task was marked failed")
    run.clear("endless")
    expect(browser.tab.locator(".heading")).to_contain_text("Try 2")
    run.reaches("deferred", "endless")
    run.mark("failed", "endless")
    expect(browser.tab.locator(".tries summary")).to_contain_text("Try 1FailedThe task was marked failed")
    expect(browser.tab.locator(".tries summary")).to_contain_text("Step 3 of 100")
    wait_until(lambda: not site.namespace.list("TrainJob"), "the second try's job to go")
    assert_self_contained(browser)
    assert site.airflow.triggerers[-1].poll() is None
    for sign_of_trouble in ("this worker takes over", "The Training tab may"):
        assert sign_of_trouble not in run.log() + run.log("endless")
