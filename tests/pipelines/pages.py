"""A run's Training page in a browser."""

from contextlib import contextmanager
from urllib.parse import urlencode

from tests.support.browser import browsing

EMPTY_RUN = {
    "now": 9,
    "state": "running",
    "failures": {"causes": [], "others": 0},
    "cost": {"used": 0, "lost": 0, "tries": 0, "unrecorded": 0, "steps": 0, "reused": 0},
    "job_count": 0,
    **{name: [] for name in ("approvals", "models", "comparisons", "datasets", "tracked", "warnings")},
    **{name: [] for name in ("outputs", "sweeps", "jobs")},
}


@contextmanager
def logged_in(airflow):
    with browsing(airflow.url) as browser:
        browser.log_in("admin", airflow.password)
        browser.page.goto("about:blank")  # Airflow's own page would go on polling.
        yield browser
        assert [error for error in browser.errors if "/trainer/" in error] == []


def run_page(browser, run, **task):
    """Without Airflow's own page around it, which takes seconds to load."""
    browser.open(f"/trainer/dags/{run.dag_id}/index.html?{urlencode({'run_id': run.id, **task})}")
    browser.page.locator("main > *, #trouble:visible").first.wait_for()
    assert browser.page.locator("#trouble").is_hidden(), browser.page.locator("#trouble").inner_text()
    return browser.page


def facts(card):
    """A card's names and values, each value as its lines."""
    names, values = (card.locator(f".facts {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return {name: value.splitlines() for name, value in zip(names, values, strict=True)}


def rows(table):
    return [row.locator("th, td").all_inner_texts() for row in table.locator("tr").all()]


def curve(page):
    return page.locator(".loss .line polyline").last.get_attribute("points")  # The training loss is on top.
