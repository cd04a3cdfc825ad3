import os
import tempfile

import pytest
from hypothesis import settings

# Set before anything imports Airflow, which would otherwise write to the user's own home.
_airflow_home = tempfile.TemporaryDirectory(prefix="airflow-home-")
os.environ["AIRFLOW_HOME"] = _airflow_home.name
os.environ["AIRFLOW__CORE__LOAD_EXAMPLES"] = "False"
os.environ["AIRFLOW__TRAINER__DEFER_AFTER"] = "0"  # Or most jobs would end before a trigger saw them.
os.environ["KUBECONFIG"] = os.devnull

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = [
    "tests.support.servers",
    "tests.support.sandbox",
    "tests.support.training",
    "tests.support.llamafactory",
    "tests.support.llama_cpp",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share an Airflow stay in one process."""
    for item in items:
        folder = item.path.parent
        shared = folder if folder.name in ("faults", "plugin") else item.path
        item.add_marker(pytest.mark.xdist_group(f"{folder.name}-{shared.stem}"))
