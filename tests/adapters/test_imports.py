import subprocess
import sys

import pytest

PACKAGE = "airflow_trainer_provider."


@pytest.mark.parametrize(
    ("module", "needless"),
    [
        ("operators", {"_cluster.waiting", "_cluster.submission", "_lifecycle.policy", "_steps.stores"}),
        ("triggers", {"_cluster", "_lifecycle", "_manifests"}),
    ],
    ids=["parsing a DAG", "on the triggerer's event loop"],
)
def test_an_import_leaves_out_what_only_running_needs(module, needless):
    printed = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {PACKAGE}{module}; print(*sys.modules)"], text=True
    )
    loaded = {name.removeprefix(PACKAGE) for name in printed.split()}
    assert module in loaded
    assert not loaded & needless
