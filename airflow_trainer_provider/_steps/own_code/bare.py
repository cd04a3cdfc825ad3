"""Puts a plain command under the launcher."""

import io
import zipfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ..bundle import FOLDER, PACKAGE

LAUNCHER = f"{FOLDER}/launcher.zip"

_MODULES = ("__init__", "launcher", "faults", "log_errors", "signs")
_MAIN = f"""\
import os, sys

if sys.version_info < (3, 8):
    print("The image's python3 is older than 3.8, so this pod cannot ask for a restart.", flush=True)
    os.execvp(sys.argv[1], sys.argv[1:])

from {PACKAGE}.launcher import launch

sys.exit(launch(sys.argv[1:]))
"""


def under_launcher(command: Sequence[str]) -> tuple[list[str], dict[str, bytes]]:
    """The command to run in its place, and the files that this needs. -IS keeps the image's packages out of it."""
    return ["python3", "-IS", LAUNCHER, *command], {LAUNCHER: _build_zip()}


@cache
def _build_zip() -> bytes:
    archive, root = io.BytesIO(), Path(__file__).parents[1]
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr(zipfile.ZipInfo("__main__.py"), _MAIN)
        for name in _MODULES:
            source = (root / f"{name}.py").read_bytes()
            writer.writestr(zipfile.ZipInfo(f"{PACKAGE}/{name}.py"), source, zipfile.ZIP_DEFLATED)
    return archive.getvalue()
