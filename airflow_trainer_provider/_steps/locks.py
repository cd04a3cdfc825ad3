"""The kernel's lock on a folder, which it frees when a job dies. On a shared volume, use `leases`."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import BadInput
from .files import make_shared_folder


def lock_file(folder: Path) -> Path:
    """Its modification time tells when the folder was last used."""
    return folder.with_name(f".{folder.name}.lock")


@contextmanager
def lock(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Holds a folder, which need not exist yet. Without `wait`, yields whether it was free."""
    make_shared_folder(folder.parent)
    # The file stays, or two jobs could lock two files of one name. Only a takeover wants that.
    descriptor = os.open(lock_file(folder), os.O_RDWR | os.O_CREAT, 0o666)
    try:
        with suppress(PermissionError):
            os.fchmod(descriptor, 0o666)
        yield _flock(descriptor, folder, wait) and _is_still_named(descriptor, lock_file(folder))
    finally:
        os.close(descriptor)


def _is_still_named(descriptor: int, file: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), file.stat())
    return False


def _flock(descriptor: int, folder: Path, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError as error:
        raise BadInput(
            f"Cannot lock {folder}: {error.strerror}. Use a volume with file locks, such as NFSv4 or CephFS."
        ) from None
    return True
