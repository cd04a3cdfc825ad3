"""A sweep that never gets to its trials, and a large one. `tests/pipelines/sweep` watches one as it runs."""

import pytest
from playwright.sync_api import expect

from tests.pipelines.pages import EMPTY_RUN
from tests.pipelines.sweep.test_search import searching
from tests.pipelines.sweep.test_standing import finished

pytestmark = pytest.mark.cluster


@pytest.mark.oldest
def test_one_mistake_in_the_form_fails_one_task_and_the_run(site, browser):
    run = site.airflow.trigger("sweep", "first+sweep", space={"x": 13})
    assert run.ends() == "failed"
    states = {each["task_id"]: each["state"] for each in run.tasks()}
    assert states.pop("sweep.plan_1") == "failed"
    assert {state for task, state in states.items() if ".ended_" not in task} == {"upstream_failed"}
    assert "space.x: is 13. Give a list" in run.log("sweep.plan_1")

    # A leaderboard is shown even where nothing else of its sweep can be read.
    trial = {"trial": 0, "values": {"x": 13}, "status": "succeeded", "score": 0.5, "steps": 6, "tasks": []}
    board = {"format": 1, "metric": "loss", "mode": "min", "trials": [trial]}
    entries = f"{run.path}/taskInstances/sweep.leaderboard/xcomEntries"
    site.airflow.request("POST", entries, {"key": "leaderboard", "value": board})
    browser.open(f"/dags/sweep/runs/{run.id}/plugin/training-run")
    expect(browser.tab.locator(".leaderboard tbody td")).to_have_text(
        ["1", "Trial 0", "0.5", "6", "13", "Succeeded"]
    )
    expect(browser.tab.locator(".notice.error")).to_contain_text("space.x: is 13. Give a list")


def test_a_board_of_1000_trials_keeps_close_scores_apart_and_the_readers_place(site, browser):
    search = searching({"x": list(range(1000))}, rungs=[10], keep_one_in=10)
    board = finished(search, lambda values, _: 0.12345 + values["x"] * 1e-8).board
    sweep = board | {"name": "sweep", "rungs": [10], "keep_one_in": 10, "total": 1000, "doing": {}}
    sweep["curves"] = {"lines": []}
    page, rows = browser.page, browser.page.locator(".leaderboard tbody tr")
    page.route("**/run?*", lambda route: route.fulfill(json=EMPTY_RUN | {"sweeps": [sweep]}))
    page.clock.install()
    browser.open("/trainer/dags/sweep/index.html?run_id=large")

    expect(rows).to_have_count(100)
    assert page.locator(".leaderboard b.score").all_text_contents()[:2] == ["0.12345", "0.12345001"]
    expect(page.locator(".rungs .line")).to_have_count(1000)
    page.get_by_role("button", name="Pruned 900").click()
    page.get_by_role("button", name="Show all 900").click()
    rows.last.scroll_into_view_if_needed()
    expect(rows.last).to_be_in_viewport()

    sweep["trials"][-1]["values"] = {"x": "news"}
    page.clock.fast_forward("00:30")
    expect(rows.last).to_contain_text("news")
    expect(rows).to_have_count(900)
    expect(rows.last).to_be_in_viewport()
    page.unroute("**/run?*")
