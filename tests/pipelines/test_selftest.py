"""The self-test's verdicts. It runs whole in tests/test_first_hour.py, and on real kubelets."""

import pytest

from airflow_trainer_provider._steps.engines.megatron import MEGATRON_IMAGE
from airflow_trainer_provider.pipelines._selftest.checks import judge

HEALTHY = {
    "make_model": {"versions": "PyTorch 2.13"},
    "interrupt": {"first_loss": 2.0, "loss": 1.0, "step": 4, "world_size": 16},
    "resume": {"resumed_from": 4, "loss": 0.9},
    "evaluate": {"base": {"train_loss": 2.01}, "tuned": {"train_loss": 0.91}},
    "check_volume": {"lock_holders": 1, "write_megabytes_a_second": 900, "machines": 2},
    "check_network": {"right": True, "backend": "nccl", "ranks": 16, "megabytes_a_second": 9, "machines": 1},
}


def not_ok(rows):
    return {row.check: row.result for row in rows if row.result != "ok"}


@pytest.mark.parametrize(
    ("task", "change", "check"),
    [
        ("interrupt", {"first_loss": 5.7}, "The engine loads the model"),
        ("interrupt", {"loss": 2.0}, "Two nodes train"),
        ("resume", {"resumed_from": 2}, "Training resumes"),
        ("resume", {"loss": 1.1}, "The export is what was trained"),
        ("check_volume", {"lock_holders": 2}, "The PVC's locks"),
        ("check_volume", {"lock_holders": 0}, "The PVC's locks"),
        ("check_network", {"right": False}, "All-reduce"),
    ],
)
def test_each_fault_fails_its_own_row(task, change, check):
    assert not_ok(judge(HEALTHY | {task: HEALTHY[task] | change}, {})) == {check: "FAILED"}


def test_a_failed_task_gives_its_cause_and_what_needs_it_has_not_run():
    outputs = {task: each for task, each in HEALTHY.items() if task != "evaluate"}
    rows = judge(outputs, {"export": "It was killed."})
    assert not_ok(rows) == {
        "The engine loads the model": "not run",
        "The export is what was trained": "FAILED",
    }
    assert "export: It was killed." in [row.detail for row in rows]


def test_pods_on_one_machine_prove_less_and_the_table_says_so():
    assert [row.check for row in judge(HEALTHY, {}) if "one machine" in row.detail] == ["All-reduce"]


def test_the_shipped_dag_downloads_nothing_and_ends_in_its_report(shipped_dag):
    dag = shipped_dag("selftest")
    assert (dag.dag_id, dag.params["image"]) == ("trainer_selftest", MEGATRON_IMAGE)
    assert [task.label for task in dag.leaves] == ["report"]
    assert [task.label for task in dag.roots] == ["make_model"]
