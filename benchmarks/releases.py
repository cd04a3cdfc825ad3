"""The first release, which today's code is measured beside."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "63bd69e"


def first_release(folder: Path) -> Path:
    """A new folder in `folder` that holds its package, from this repository's history."""
    (code := folder / FIRST_RELEASE).mkdir()
    archive = subprocess.check_output(
        ["git", "-C", ROOT, "archive", FIRST_RELEASE, "airflow_trainer_provider"]
    )
    subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
    return code
