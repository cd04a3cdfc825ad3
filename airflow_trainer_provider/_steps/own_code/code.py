"""Code comes as a git revision, or as a folder that was sent along with the job."""

import hashlib
import io
import shutil
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..bundle import sent_along
from ..errors import BadInput
from ..files import list_files
from ..locations import Location, parse_source
from ..step import MOVING_FILES, Outputs, Step, option
from ..workspace import Workspace

ARCHIVE = "code.zip"
_MOST_FILES = 2000
_MOST_BYTES = 20_000_000
_MOST_PACKED_BYTES = 700_000  # It shares a ConfigMap with the steps.
_INSTEAD = "Leave data out of it, or give a git address."


def git_address(code: str) -> Location | None:
    """None for a folder."""
    if "://" not in code and not code.startswith("git@"):
        return None
    if not code.strip().startswith("git+http"):
        raise BadInput("Code is a folder beside the DAG, or git+https://HOST/REPO[@REVISION][#PATH].")
    return parse_source(code)


def pack(folder: Path) -> bytes:
    """The same bytes for the same code. Hidden files, such as .git and .env, stay behind."""
    if not folder.is_dir():
        raise BadInput(f"The code's folder {folder} does not exist. Name it from the DAG's own folder.")
    files = list_files(folder, most=10 * _MOST_FILES)
    files = {name: files[name] for name in _code_files(files)}
    if (size := sum(file.stat().st_size for file in files.values())) > _MOST_BYTES:
        raise BadInput(f"{folder} holds {size:,} bytes, and code may have {_MOST_BYTES:,}. {_INSTEAD}")
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, file in files.items():
            writer.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED)
    if (size := len(archive.getvalue())) > _MOST_PACKED_BYTES:
        raise BadInput(
            f"{folder} packs to {size:,} bytes, and code may to {_MOST_PACKED_BYTES:,}. {_INSTEAD}"
        )
    return archive.getvalue()


def _code_files(names: Collection[str]) -> list[str]:
    kept = sorted(name for name in names if "__pycache__" not in name.split("/"))
    if not 0 < len(kept) <= _MOST_FILES:
        raise BadInput(
            f"The code has {len(kept):,} files, and may have 1 to {_MOST_FILES:,}. Name another folder."
        )
    return kept


def copy_code(code: Path, folder: Path) -> None:
    for name, file in list_files(code).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)
        with file.open("rb") as stream:
            if stream.read(2) == b"#!":  # Neither way of sending it keeps a file's mode.
                (folder / name).chmod(0o755)


@dataclass(frozen=True, kw_only=True)
class FetchCode(Step[Outputs], name="fetch-code"):
    needs = MOVING_FILES

    source: str = option(about="A folder beside the DAG, or a git address.", called="code", check=git_address)

    def run(self, workspace: Workspace) -> Outputs:
        if location := git_address(self.source):
            from ..sources import fetch  # The stores would slow the parsing of every DAG.

            fetched = fetch(workspace, location, _code_files)
            path = workspace.relative(fetched.path)
            return {
                "path": path,
                "cached": fetched.cached,
                "source": str(location),
                "revision": fetched.revision,
            }
        digest = hashlib.sha256(sent_along(ARCHIVE).read_bytes()).hexdigest()
        with zipfile.ZipFile(sent_along(ARCHIVE)) as archive:
            made = workspace.produce("code", {"sha256": digest}, archive.extractall)
        return {"path": made.path, "cached": made.cached, "source": self.source, "revision": digest}
