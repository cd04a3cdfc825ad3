"""Files that travel with a job."""

import base64
import hashlib
import posixpath
import re
from collections.abc import Mapping, Sequence

from airflow_trainer_provider._manifests.findings import shown
from airflow_trainer_provider._manifests.structure import content_hash
from airflow_trainer_provider._objects import FORMAT_LABEL, FORMAT_VERSION, Object, name_of
from airflow_trainer_provider.exceptions import InvalidInputError

MAX_BYTES = 1_000_000  # A ConfigMap holds 1 MiB.
NAMED = re.compile(r"airflow-files-[0-9a-f]{10}")

_CHECK_AND_RUN = """\
import hashlib, os, pathlib, sys
end = sys.argv.index("--")
for path, digest in zip(sys.argv[1:end:2], sys.argv[2:end:2]):
    if hashlib.sha256(pathlib.Path(path).read_bytes()).hexdigest() != digest:
        sys.exit(path + " is not the file that was sent with this job. Delete its ConfigMap, and run the task again.")
os.execv(sys.executable, [sys.executable, *sys.argv[end + 1:]])
"""


def files_config_map(files: Mapping[str, bytes]) -> Object:
    """An immutable ConfigMap, named by its content, of files keyed by their absolute path in the pod."""
    size = sum(map(len, files.values()))
    if size > MAX_BYTES:
        largest = max(files, key=lambda path: len(files[path]))
        raise InvalidInputError(
            f"The files sent with the job have {size:,} bytes and may have {MAX_BYTES:,}. "
            f"Put the largest, {shown(largest)}, on a volume or in the image."
        )
    data = {_key(path): base64.b64encode(files[path]).decode() for path in sorted(files)}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": f"airflow-files-{content_hash(data)}", "labels": {FORMAT_LABEL: FORMAT_VERSION}},
        "immutable": True,
        "binaryData": data,
    }


def file_volumes(files: Mapping[str, bytes]) -> list[tuple[Object, Object]]:
    """A volume and its mount for each folder that `files` are in. It hides what the image has there."""
    if not files:
        return []
    config_map = name_of(files_config_map(files))
    folders: dict[str, list[Object]] = {}
    for path in sorted(files):
        # Kubernetes cannot make a mount point inside a read-only volume, so a subfolder shares its parent's.
        folder = min((top for top in map(posixpath.dirname, files) if path.startswith(f"{top}/")), key=len)
        folders.setdefault(folder, []).append({"key": _key(path), "path": posixpath.relpath(path, folder)})
    return [
        (
            {"name": f"airflow-files-{index}", "configMap": {"name": config_map, "items": items}},
            {"name": f"airflow-files-{index}", "mountPath": folder, "readOnly": True},
        )
        for index, (folder, items) in enumerate(folders.items())
    ]


def checking(files: Mapping[str, bytes], command: Sequence[str] | None) -> Sequence[str] | None:
    """A Python command that first checks `files`, as their ConfigMap can be replaced while the job is queued."""
    if not files or not command or command[0] not in ("python", "python3"):
        return command
    digests = [word for path in sorted(files) for word in (path, hashlib.sha256(files[path]).hexdigest())]
    return [command[0], "-c", _CHECK_AND_RUN, *digests, "--", *command[1:]]


def _key(path: str) -> str:
    if not re.match(r"/[^/]+/", path) or posixpath.normpath(path) != path:
        raise InvalidInputError(f"Cannot send a file to {shown(path)}. Use a path like /opt/job/config.json.")
    return f"{content_hash(path)}-{re.sub(r'[^-.A-Za-z0-9_]', '_', posixpath.basename(path))[-100:]}"
