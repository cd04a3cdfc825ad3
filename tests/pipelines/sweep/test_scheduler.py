"""Sweeps on a real scheduler and the sandbox, and their page in a browser."""

import csv
import json
import re
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path
from shutil import copytree
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from airflow_trainer_provider._local.environments import bin_dir_for
from airflow_trainer_provider._steps.engines.llamafactory import LLAMAFACTORY_IMAGE
from tests.pipelines.pages import logged_in, run_page
from tests.support.airflow import FINISHED, Airflow
from tests.support.rbac import least_privileged
from tests.support.sandbox import Namespace, wait_until

# Tasks are forked from the scheduler, and importing these is most of what a trivial one costs.
PRELOAD = """
import sys
if "scheduler" in sys.argv:
    import aiohttp, kubernetes, kubernetes_asyncio
"""


@pytest.fixture(scope="module")
def world(sandbox, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "airflow" / "config").mkdir(parents=True)
    (folder / "airflow" / "config" / "airflow_local_settings.py").write_text(PRELOAD)
    with closing(Namespace(sandbox, "sweep")) as namespace:
        namespace.queue("queue", {"nvidia.com/gpu": 10})
        volume = namespace.pvc("work", "ReadWriteMany")
        kubeconfig = namespace.kubeconfig(folder / "kubeconfig", least_privileged(namespace))
        extra = {"kube_config_path": str(kubeconfig), "namespace": namespace.name}
        settings = {
            "AIRFLOW_CONN_KUBERNETES_DEFAULT": json.dumps({"conn_type": "kubernetes", "extra": extra}),
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",  # A busy machine's first answer is slow.
            "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "15",
            "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "300",
            "AIRFLOW__CORE__PARALLELISM": "12",
        }
        with closing(Airflow(folder / "airflow", Path(__file__).parent / "dags", settings)) as airflow:
            airflow.start()
            yield SimpleNamespace(namespace=namespace, volume=volume, airflow=airflow)


@pytest.fixture
def browser(world):
    with logged_in(world.airflow) as browser:
        yield browser


def expect_board(page, *rows):
    """Each row as a pattern, with " | " between its cells and "_" for an empty one."""
    patterns = [
        re.compile("^" + row.replace(" | ", r"\s*").replace("_", "\N{EN DASH}") + "$") for row in rows
    ]
    expect(page.locator(".leaderboard tbody tr")).to_have_text(patterns)


def curves(browser, run):
    """For each trial that is drawn, its steps and the losses that occur."""
    answer = browser.page.request.get(f"{browser.url}/trainer/dags/{run.dag_id}/run?run_id={run.id}")
    (sweep,) = answer.json()["sweeps"]
    return {
        line["trial"]: ([point[0] for point in line["points"]], {point[1] for point in line["points"]})
        for line in sweep["curves"]["lines"]
    }


@contextmanager
def holding(world, run_id, trial, stop):
    (gate := world.volume / f"{run_id}.hold.{trial}.{stop}").touch()
    yield
    gate.unlink()


def ends(run):
    """Asks seldom, as each question takes a share of the API server from the tasks."""
    while (state := run.airflow.request("GET", run.path)["state"]) not in FINISHED:
        time.sleep(3)
    return state


def starts(world, run):
    file = world.volume / f"{run.id}.starts"
    return sorted(file.read_text().splitlines()) if file.exists() else []


def ranking(run):
    return run.result("sweep.leaderboard", key="leaderboard")["trials"]


def saved_rows(world, run):
    with (world.volume / run.result("sweep.leaderboard")["csv"]).open(
        encoding="utf-8-sig", newline=""
    ) as file:
        return list(csv.DictReader(file))


def instances(run, task):
    found = [each for each in run.tasks() if each["task_id"] == f"sweep.{task}"]
    return sorted(found, key=lambda each: each["map_index"])


def clear(run, task, map_index, *, alone=False):
    """As the UI does, by default with all that is downstream."""
    only = {"dag_run_id": run.id, "task_ids": [[f"sweep.{task}", map_index]], "include_downstream": not alone}
    body = {"dry_run": False, "only_failed": False, **only}
    run.airflow.request("POST", f"/dags/{run.dag_id}/clearTaskInstances", body)


@pytest.mark.cluster
def test_failures_are_recorded_and_clearing_one_trial_trains_no_other_again(world, browser):
    formula = "={{ 6 * 7 }} $(RUN)"
    x = re.escape(formula)
    broke = rf"_ | Trial 0 | _ | _ | {x} | Failed.*The oven is cold. <img .*> Light it an hour before the next batch."
    diverged = "_ | Trial 3 | _ | _ | NaN | Failed | The loss of trial 3 is not finite. It may have diverged."
    with holding(world, "watched", trial=3, stop=2):
        run = world.airflow.trigger("small", "watched", space={"x": [formula, 2, 3, "NaN"]}, rungs=[2])
        page = run_page(browser, run)
        expect_board(
            page,
            "1 | Trial 1 | 2 | _ | 2 | Waiting at the rung",
            "2 | Trial 2 | 3 | _ | 3 | Waiting at the rung",
            "_ | Trial 3 | _ | _ | NaN | Running | step 2",
            broke,
        )
        expect(page.locator(".tiles.sweep")).to_contain_text("Best loss so far2trial 1 at step 2")
        expect(page.locator(".rungs small")).to_have_text(
            ["2 of 4 scored, 2 will go on, 1 failed", "not reached"]
        )
        assert page.locator("img").count() == 0
    assert ends(run) == "success", run.log("sweep.leaderboard")

    first = instances(run, "trials_1")
    assert [each["state"] for each in first] == ["failed", "success", "success", "failed"]
    assert [each["rendered_map_index"] for each in first[:2]] == [f'0: x="{formula}"', "1: x=2"]
    assert [each["state"] for each in instances(run, "plan_3") + instances(run, "trials_3")] == [
        "skipped"
    ] * 2
    board = ranking(run)
    assert [(each["trial"], each["status"], each["score"], each["steps"]) for each in board] == [
        (1, "succeeded", 2, 8),
        (2, "succeeded", 3, 8),
        (0, "failed", None, None),
        (3, "failed", None, None),
    ]
    assert "The oven is cold" in board[2]["error"]
    assert "not finite" in board[3]["error"]
    assert "The oven is cold" in run.log("sweep.leaderboard")
    assert [row["values.x"] for row in saved_rows(world, run)] == ["2", "3", f"'{formula}", "NaN"]
    before = starts(world, run)
    assert before == ["0 to 2", "1 to 0", "1 to 2", "2 to 0", "2 to 2", "3 to 2"]

    # Trial 3 exited with 0. It has failed wherever it is shown.
    browser.open(f"/dags/small/runs/{run.id}/plugin/training-run")
    tab = browser.tab
    expect_board(
        tab, "1 | Trial 1 | 2 | 2 | 2 | Succeeded", "2 | Trial 2 | 3 | 3 | 3 | Succeeded", broke, diverged
    )
    for cause in tab.locator(".leaderboard .cause").all():
        assert cause.evaluate("cause => cause.scrollWidth <= cause.clientWidth")
    expect(tab.locator(".jobs tr", has_text='x="NaN"').locator(".pill")).to_have_text("Failed")
    tab.locator(".leaderboard").get_by_role("link", name="Trial 3").click()
    expect(tab.locator(".heading .pill")).to_have_text("Failed")
    expect(tab.locator(".notice.error")).to_contain_text("is not finite")

    # Once mended, trial 0 pushes trial 2 out of the last round, and trial 1 to another map index.
    (world.volume / f"{run.id}.0").write_text("0.12345")
    with holding(world, run.id, trial=0, stop=0):
        with holding(world, run.id, trial=0, stop=2):
            clear(run, "trials_1", 0)
            page = run_page(browser, run)
            expect(page.locator(".tiles.sweep")).to_contain_text("Best loss so far2trial 1 at step 2")
            assert "Succeeded" not in page.locator(".leaderboard").text_content()
            cleared = page.locator(".jobs tr", has_text="trials_2")
            expect(cleared).to_have_text([re.compile("Clearedno job since its last try")] * 2)
        pruned = "3 | Trial 2 | 3 | _ | 3 | Pruned"
        going = rf"2 | Trial 0 | 0\.12345 | _ | {x} | Running | step 8"
        expect_board(page, "1 | Trial 1 | 2 | 2 | 2 | Succeeded", going, pruned, diverged)
        expect(page.locator(".rungs small")).to_have_text(["2 went on, 1 pruned, 1 failed", "1 of 2 scored"])
        expect(page.locator(".rungs [data-name='Trial 1'] circle")).to_have_count(2)
    assert ends(run) == "success", run.log("sweep.leaderboard")
    assert Counter(starts(world, run)) - Counter(before) == {"0 to 2": 1, "0 to 0": 1}
    assert [(each["trial"], each["status"], each["steps"]) for each in ranking(run)] == [
        (0, "succeeded", 8),
        (1, "succeeded", 8),
        (2, "pruned", 2),
        (3, "failed", None),
    ]
    assert run.result("sweep.leaderboard")["values"] == {"x": formula}
    expect(run_page(browser, run).locator(".tiles.sweep")).to_contain_text("Best loss0.12345trial 0")
    assert page.locator(".outdated").count() == 0
    whole, rung = list(range(1, 9)), [1, 2]
    assert curves(browser, run) == {0: (whole, {0}), 1: (whole, {1}), 2: (rung, {2}), 3: (rung, {3})}

    # A trial that has repeated its result still trains when it is the one that is cleared.
    before = starts(world, run)
    clear(run, "trials_2", 1)
    assert ends(run) == "success"
    assert Counter(starts(world, run)) - Counter(before) == {"1 to 0": 1}

    # Cleared alone, a trial changes no later task, and the page says so.
    (world.volume / f"{run.id}.2").write_text("0.1")
    with holding(world, run.id, trial=2, stop=2):
        clear(run, "trials_1", 2, alone=True)
        expect(run_page(browser, run).locator(".outdated code")).to_have_text("sweep.leaderboard")
    assert ends(run) == "success"
    expect(run_page(browser, run).locator(".outdated code")).to_have_text("sweep.plan_2")
    expect(page.locator(".tiles.sweep")).to_contain_text("Best loss so far")


@pytest.mark.cluster
def test_trials_in_flight_are_capped_and_failing_the_run_stops_them(world):
    def unfinished():
        return [
            pod for pod in world.namespace.list("Pod") if pod["status"]["phase"] in ("Pending", "Running")
        ]

    def states():
        return Counter(each["state"] for each in instances(run, "trials_1"))

    run = world.airflow.trigger("small", space={"x": ["wait", "stay", "linger"]})
    wait_until(lambda: len(starts(world, run)) >= 2, "two trials to start", 300)
    # The triggerer has them, as it is what logs that they run.
    wait_until(lambda: run.log("sweep.trials_1").count(" is running") >= 2, "both to be followed", 300)
    assert states() == {"deferred": 2, "scheduled": 1}
    assert len(unfinished()) == 2

    world.airflow.request("PATCH", run.path, {"state": "failed"})
    wait_until(lambda: not unfinished(), "the trials to stop", 300)
    assert len(starts(world, run)) == 2
    assert ends(run) == "failed"


@pytest.mark.soak
def test_tpe_runs_in_rounds_and_a_sweep_without_a_good_trial_fails(world):
    space = {"x": {"min": 0, "max": 12, "integer": True}}
    learning = world.airflow.trigger("small", space=space, search="tpe", trials=4)
    hopeless = world.airflow.trigger("small", space={"x": [13]}, rungs=[2])

    assert ends(learning) == "success"
    assert [len(instances(learning, f"trials_{number}")) for number in (1, 2, 3)] == [2, 1, 1]
    scores = [each["score"] for each in ranking(learning)]
    assert scores == sorted({each["values"]["x"] for each in ranking(learning)})

    assert ends(hopeless) == "failed"
    assert "None of the sweep's 1 trials succeeded" in hopeless.log("sweep.leaderboard")
    assert [each["status"] for each in ranking(hopeless)] == ["failed"]


@pytest.mark.soak
def test_a_sweep_goes_on_without_a_trial_that_is_skipped(world):
    run = world.airflow.trigger("skipping")
    assert ends(run) == "success"
    statuses = {each["values"]["x"]: each["status"] for each in ranking(run)}
    assert statuses == {1: "failed", 2: "succeeded", 3: "pruned"}


@pytest.mark.soak
def test_a_model_that_cannot_be_fetched_fails_one_task(world):
    run = world.airflow.trigger("engine", model="nowhere")
    assert ends(run) == "failed"
    states = {each["task_id"]: each["state"] for each in run.tasks()}
    assert [task for task, state in states.items() if state == "failed"] == ["sweep.fetch_model"]
    assert {states[f"sweep.{task}"] for task in ("plan_2", "leaderboard", "evaluate")} == {"upstream_failed"}


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_200_trials_are_all_accounted_for(world):
    run = world.airflow.trigger("large")
    assert ends(run) == "success"
    good = [x for x in reversed(range(200)) if x not in (13, 113)]
    expected = [(x, "succeeded", x) for x in good] + [(13, "failed", None), (113, "failed", None)]
    assert [(each["values"]["x"], each["status"], each["score"]) for each in ranking(run)] == expected
    assert [int(row["trial"]) for row in saved_rows(world, run)] == [x for x, _, _ in expected]
    assert starts(world, run) == sorted(f"{x} to 0" for x in range(200))


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_llamafactory_trials_are_halved_and_the_best_is_exported(world, browser, tiny_llama):
    bin_dir_for(LLAMAFACTORY_IMAGE)
    copytree(tiny_llama, world.volume / "model")
    run = world.airflow.trigger("engine")
    assert ends(run) == "success", run.log("sweep.leaderboard")

    board = ranking(run)
    assert [(each["status"], each["steps"]) for each in board] == [("succeeded", 8)] * 2 + [("pruned", 2)] * 4
    at_the_rung = [each["tasks"][0]["score"] for each in board]
    assert len(set(at_the_rung)) == 6
    assert max(at_the_rung[:2]) < min(at_the_rung[2:])
    assert board[0]["score"] < board[1]["score"]
    assert [int(row["trial"]) for row in saved_rows(world, run)] == [each["trial"] for each in board]

    # Steps as the framework took them: a trial that began again would count its first two twice.
    taken = [
        len(re.findall(r'\{"airflow_trainer": 1, .*"grad_norm"', run.log(f"sweep.trials_{n}")))
        for n in (1, 2)
    ]
    assert taken == [6 * 2, 2 * 6]
    assert sum(taken) <= 6 * 8 / 2

    # The export, measured by a job of its own, has the winner's loss, and no other model was kept.
    evaluation = run.result("sweep.evaluate")["outputs"]
    assert evaluation["tuned"]["validation_loss"] == pytest.approx(board[0]["score"], rel=1e-5)
    assert evaluation["tuned"]["validation_loss"] < evaluation["base"]["validation_loss"]
    exported = world.volume / run.result("sweep.export")["outputs"]["path"]
    assert (exported / "model.safetensors").exists()
    assert list(exported.parent.glob("[!.]*")) == [exported]

    # The same sweep again trains nothing, says so, and keeps its curves.
    again = world.airflow.trigger("engine")
    assert ends(again) == "success", again.log("sweep.leaderboard")
    expect(run_page(browser, again).locator(".leaderboard .pill", has_text="Reused")).to_have_count(6)
    assert len(drawn := curves(browser, run)) == 6
    assert curves(browser, again) == drawn
    page = run_page(browser, again, task_id="sweep.trials_2", map_index=0)
    expect(page.locator(".reused")).to_contain_text(f"The run {run.id} trained it")
