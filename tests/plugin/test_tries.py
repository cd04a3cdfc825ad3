"""A task's tries, in a browser and on real runs."""

import re
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.plugin.test_tab import assert_self_contained, expect_points
from tests.support.sandbox import wait_until

pytestmark = pytest.mark.cluster


def open_tab(browser, run):
    browser.open(f"/dags/{run.dag_id}/runs/{run.id}/tasks/train/plugin/training")
    return browser.tab


def levels(chart):
    """The labels of the vertical axis, which all lie inside their card."""
    labels = chart.locator(".level")
    expect(labels.first).to_be_visible()
    assert min(label.bounding_box()["x"] for label in labels.all()) >= chart.bounding_box()["x"]
    return labels.all_text_contents()


def test_two_failures_and_a_success_are_each_shown_with_their_curve_and_cause(site, browser):
    run = site.airflow.trigger("tried")
    run.reaches("failed", try_number=2)
    tab = open_tab(browser, run)
    expect(tab.locator(".heading")).to_contain_text("Try 2")

    exception = tab.locator("main > .notice.error mark")
    expect(exception).to_have_text("ValueError: <img src=x> is no folder")
    expect(exception).to_be_in_viewport(ratio=1)
    assert tab.locator("img").count() == 0
    expect(tab.locator(".tiles")).to_contain_text("step 45 of 100NaN losses2last at step 11")  # And no loss.
    expect(tab.locator("main > .loss .mark title")).to_have_text("NaN from step 10 to 11")
    assert levels(tab.locator("main > .loss")) == ["2M", "3M", "4M", "5M", "6M"]

    run.clear()
    run.reaches("success", try_number=3)
    expect(tab.locator(".heading .pill")).to_have_text("Succeeded")
    expect(tab.locator(".tile").first).to_contain_text("100%last logged at step 110 of 117")
    assert levels(tab.locator("main > .loss")) == [f"10.82{digit}" for digit in range(6)]

    second, first = (tab.locator(".tries > details").nth(index) for index in range(2))
    expect(second.locator("summary")).to_have_text(re.compile("Try 2Failed.*ValueError.*Step 45 of 100"))
    expect(first.locator("summary")).to_have_text(re.compile("Try 1Failed.*OSError.*Step 5,000 of 6,000"))
    for each in (second, first):
        each.locator("summary").click()
    expect(second.locator(".mark")).to_have_count(1)
    assert levels(first.locator(".loss"))[-1] == "50"
    fifty = first.locator(".grid").last.get_attribute("y1")
    expect(first.locator(".spike")).to_have_attribute("y2", fifty)
    expect(first.locator(".timeline .legend")).to_have_text(re.compile("Running.*Stalled.*Restarted"))
    expect(first.locator(".events li")).to_have_text(
        [re.compile("StalledNo progress for"), re.compile("Restart 1.*has stalled.*since step 5000")]
    )
    assert_self_contained(browser)

    usage = run.result(key="training_usage")["tries"]
    assert [each["accelerators"] for each in usage] == [0, 0, 0]
    assert usage[0]["used"] >= usage[0]["lost"] >= 3
    assert usage[2]["used"] == run.result()["accelerator_seconds"]


@contextmanager
def logs_forbidden(namespace):
    roles = [role for role in namespace.list("Role") if "pods/log" in str(role["rules"])]
    try:
        for role in roles:
            rules = [rule for rule in role["rules"] if rule["resources"] != ["pods/log"]]
            namespace.patch("Role", role["metadata"]["name"], {"rules": rules})
        yield
    finally:
        for role in roles:
            namespace.patch("Role", role["metadata"]["name"], {"rules": role["rules"]})


@pytest.fixture
def gate(site):
    yield site.gates / "open"
    (site.gates / "open").unlink(missing_ok=True)


def test_tries_with_no_job_cleared_marked_and_with_a_log_cut_short(site, browser, gate):
    run = site.airflow.trigger("interrupted")
    run.reaches("failed")
    tab = open_tab(browser, run)
    expect(tab.locator(".notice.error")).to_contain_text("num_nodes")

    def trains(try_number):
        run.clear()
        run.reaches("deferred", try_number=try_number)
        expect(tab.locator(".heading")).to_contain_text(f"Try {try_number}")
        expect(tab.locator(".tiles")).to_contain_text("step 10 of 20")

    trains(2)
    trains(3)
    run.mark("failed")
    expect(tab.locator("main > .notice")).to_contain_text(
        "The task was marked failed, so its job was stopped."
    )
    trains(4)
    with logs_forbidden(site.namespace):
        site.airflow.restart_triggerer()
        run.logs("Carrying on without the job's log")
        gate.touch()
        run.reaches("success")

    expect(tab.locator("main > .notice.warning")).to_contain_text(
        "The end of the job's log could not be read"
    )
    expect(tab.locator(".tiles")).to_contain_text("last read at step 10 of 20Last loss read0.75")
    expect(tab.locator(".tries summary")).to_have_text(
        [
            re.compile("Try 3FailedThe task was marked failed.*Step 10 of 20"),
            re.compile("Try 2ClearedIt was cleared while its job was running.*Step 10 of 20"),
            re.compile("Try 1Failed.*num_nodes.*No job"),
        ]
    )


@pytest.mark.soak
def test_a_try_keeps_its_curve_when_it_moves_to_another_worker(site, browser, gate):
    run = site.airflow.trigger("moved")
    tab = open_tab(browser, run)
    expect_points(browser, 10)
    run.signal_worker(signal.SIGTERM)
    wait_until(lambda: "which this try already has" in run.log(), "the next worker", 300)
    gate.touch()
    run.reaches("success")
    expect_points(browser, 20)
    assert tab.locator(".tries").count() == 0
    assert len(run.result(key="training_usage")["tries"]) == 1
