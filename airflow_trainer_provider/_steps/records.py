"""The record in a finished output: what it was made from, by which image, and what its files hold."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .checksums import Checksums
from .files import RECORD, list_files, read_json, write_json
from .reporting import say

IMAGE_VARIABLE = "AIRFLOW_TRAINER_IMAGE"
_SAMPLES, _SAMPLE_BYTES = 16, 16 << 10

Record = dict[str, Any]


def recorded_files(folder: Path) -> dict[str, Path]:
    """PyTorch keeps the index of a distributed checkpoint in a hidden file."""
    indexes = {file.relative_to(folder).as_posix(): file for file in folder.rglob(".metadata")}
    return list_files(folder) | indexes


def write_record(
    folder: Path,
    kind: str,
    inputs: Mapping[str, Any],
    facts: Mapping[str, Any],
    checksums: Mapping[str, str],
    rules: int = 1,
) -> None:
    """A file that has no checksum is stamped, which costs the same whatever its size."""
    files = recorded_files(folder)
    record = {
        "format": 1,
        "kind": kind,
        "inputs": inputs,
        "facts": facts,
        "files": {name: file.stat().st_size for name, file in files.items()},
        "checksums": checksums,
    }
    if stamps := {name: _stamp(file) for name, file in files.items() if name not in checksums}:
        record["stamps"] = stamps
    if rules > 1:
        record["rules"] = rules
    if image := os.environ.get(IMAGE_VARIABLE):
        record["image"] = image
    write_json(folder / RECORD, record)


def intact_record(folder: Path) -> Record | None:
    """The record of a finished output, unless one of its files has since been deleted or cut short."""
    record = read_json(folder / RECORD)
    if not isinstance(record, dict) or record.get("format") != 1:
        return None
    for name, size in record["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            say(f"{folder / name} is missing or has changed, so its folder cannot be reused.")
            return None
    return record


def verified_record(folder: Path, checksums: Checksums, *, thoroughly: bool = False) -> Record | None:
    """Also checks the files' content, as far as the record knows it. Reads little unless `thoroughly`."""
    record = intact_record(folder)
    if record is None:
        return None
    written = record.get("checksums", {})
    found = checksums.of({name: folder / name for name in written}, thoroughly=thoroughly)
    damaged = [name for name in written if found[name] != written[name]]
    damaged += [name for name, stamp in record.get("stamps", {}).items() if not _fits(stamp, folder / name)]
    if damaged:
        say(f"{folder / damaged[0]} has changed since it was written, so its folder cannot be reused.")
        return None
    return record


def image_warning(path: str, record: Record) -> dict[str, str]:
    """Says so if another image made what is being reused, and returns that as a step's outputs."""
    ours = os.environ.get(IMAGE_VARIABLE)
    theirs = record.get("image") or record["inputs"].get("origin", {}).get("image")
    if not ours or theirs in (None, ours):
        return {}
    warning = (
        f"{path} was made by the image {theirs}, and is reused under {ours}. Set force to make it again."
    )
    say(f"warning: {warning}")
    return {"warning": warning}


def _stamp(file: Path) -> dict[str, Any]:
    with file.open("rb", buffering=0) as stream:
        status, digest = os.fstat(stream.fileno()), hashlib.sha256()
        for index in range(_SAMPLES):
            stream.seek(max(status.st_size - _SAMPLE_BYTES, 0) * index // (_SAMPLES - 1))
            digest.update(stream.read(_SAMPLE_BYTES))
    return {"inode": status.st_ino, "modified": status.st_mtime_ns, "samples": digest.hexdigest()}


def _fits(stamp: Mapping[str, Any], file: Path) -> bool:
    now = _stamp(file)
    # A copy, as on a restored volume, has a time of its own.
    rewritten = now["inode"] == stamp["inode"] and now["modified"] != stamp["modified"]
    return now["samples"] == stamp["samples"] and not rewritten
