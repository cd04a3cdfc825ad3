"""The page in a browser, on views that a real job would take long to reach. `test_tab.py` has the real Airflow."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from airflow_trainer_provider import _plugin
from airflow_trainer_provider._lifecycle.job_view import JobView
from airflow_trainer_provider._lifecycle.progress_parsing import Reader
from tests.pipelines.pages import EMPTY_RUN
from tests.plugin.test_tries import levels
from tests.support.browser import browsing

pytestmark = pytest.mark.cluster  # Where the browser is.

STATIC = Path(_plugin.__file__).with_name("static")


@pytest.fixture(scope="module")
def show():
    def answer(route):
        name = urlsplit(route.request.url).path.rpartition("/")[2]
        route.fulfill(**({"json": shown} if name in ("task", "run") else {"path": STATIC / name}))

    def show(losses, *, query="task_id=train", timeline=(), **status):
        view, reader = JobView("1", timeline=list(timeline)), Reader()
        for step, loss in losses.items():
            line = json.dumps({"airflow_trainer": 1, "step": step, "total": 100, "loss": loss})
            view.training.add(reader.read(line), "rank 0", 0)
        view.status = {
            "job": {"kind": "TrainJob", "namespace": "team", "name": "train"},
            **{"phase": "running", "message": "", "evictions": 0, "queued_seconds": 0, "run_seconds": 9},
            **status,
        }
        job = {
            "task_id": "train",
            "map_index": -1,
            "task_state": "deferred",
            "view": view.to_dict(),
            "written_at": 9,
        }
        shown.update(EMPTY_RUN, now=9, job=job, jobs=[job], job_count=1)
        browser.open(f"/trainer/dags/d/index.html?run_id=r&{query}")
        return browser.page

    shown = {}
    with browsing("http://127.0.0.1") as browser:
        browser.page.route("**/*", answer)
        yield show
        assert browser.errors == []


def test_progress_is_exact_and_complete_once_the_job_has_succeeded(show):
    for phase, said in [
        ("running", "29%step 29"),
        ("failed", "29%step 29"),
        ("succeeded", "100%last logged at"),
    ]:
        expect(show({29: 1.5}, phase=phase).locator(".tile").first).to_contain_text(said)
    expect(show({29: 1.5}, phase="succeeded", query="").get_by_role("progressbar")).to_have_attribute(
        "aria-valuenow", "100"
    )


def test_nan_is_counted_and_marked(show):
    losses = {1: 3, 2: "nan", 3: 2, 4: "nan", 5: "inf"}
    page = show(losses)
    expect(page.locator(".tiles")).to_contain_text("NaN losses3last at step 5")
    expect(page.locator(".chart .mark title")).to_have_text(["NaN at step 2", "NaN from step 4 to 5"])
    expect(show(losses, query="").locator(".jobs tbody")).to_contain_text("3 NaN")


def test_restarts_and_a_lost_node_are_shown(show):
    lost = {"reason": "NodeLost", "blocked": True, "message": "Node gpu-7 is lost."}
    page = show({1: 3}, restarts=2, timeline=[["running", 1], ["restarted", 4], ["running", 6]], **lost)
    expect(page.locator(".heading .pill")).to_have_text("Node lost")
    expect(page.locator(".notice b")).to_have_text("Node gpu-7 is lost.")
    expect(page.locator(".tiles")).to_contain_text("Restarts2")
    expect(page.locator(".timeline .legend")).to_contain_text("Restarted 2 s")
    expect(show({}, reason="Stopping").locator(".heading .pill")).to_have_text("Stopping")
    expect(show({}, reason="Stalled", phase="failed").locator(".heading")).to_contain_text(
        "FailedtrainStalled"
    )


def test_a_job_with_no_curve_offers_a_line_that_gives_one(show, capsys):
    page = show({})
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button")).to_have_text("Copied")
    exec(page.evaluate("getSelection().toString()"), {"json": json, "step": 3, "total_steps": 9, "loss": 0.5})
    reading = Reader().read(capsys.readouterr().out.strip())
    assert (reading.at, reading.total, reading.metrics) == (3, 9, {"loss": 0.5})


def test_numbers_from_a_log_that_was_cut_short_are_not_shown_as_final(show):
    page = show({29: 1.5}, phase="succeeded", is_cut_short=True)
    expect(page.locator("main > .notice.warning")).to_contain_text("may not be the final ones")
    expect(page.locator(".tiles")).to_contain_text("last read at step 29 of 100Last loss read1.5")
    row = show({29: 1.5}, phase="succeeded", is_cut_short=True, query="").locator(".jobs tbody")
    expect(row).to_contain_text("1.5 the last read")


@pytest.mark.parametrize(
    "losses",
    [(1_234_560, 1_234_590), (1e-7, 3e-7), (-0.02, 0.03), (1, 1e30), (2.5, 2.5), (0, 0), (9e8, 4e12)],
)
def test_the_labels_of_an_axis_differ_and_stay_inside_the_card(show, losses):
    labels = levels(show(dict(enumerate(losses, 1))).locator(".loss"))
    assert len(set(labels)) == len(labels) >= 3


def test_the_exception_is_in_sight_above_a_long_summary(show):
    log = [
        *(f"step {step}" for step in range(45)),
        "KeyError: 'labels'",
        *["=" * 20] * 30,
        "ChildFailedError:",
    ]
    error = [
        "It exited with code 1.",
        "The first error, in pod p: KeyError: 'labels'",
        "The log of p ends:",
        *log,
    ]
    exception = show({}, phase="failed", error="\n".join(error)).locator("mark")
    expect(exception).to_have_text("KeyError: 'labels'")
    expect(exception).to_be_in_viewport(ratio=1)
