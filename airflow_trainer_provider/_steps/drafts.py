"""An output is written under a hidden name, and appears by one rename."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .files import flush, flush_tree, make_readable, make_shared_folder, volume_time
from .generations import own_generation
from .leases import hold_if_free
from .locks import lock_file
from .retention import DAY

_PARTIAL_DAYS = 7


@contextmanager
def replacing(
    folder: Path, *, resuming: bool = False, check: Callable[[], None] = lambda: None
) -> Iterator[Path]:
    """Yields a draft, which takes the folder's place if all goes well. Hold the folder.

    The draft is empty, unless `resuming`: then it outlives a failure, and is yielded again. `check` raises if
    the folder is no longer held. After it, a job that takes over removes both ends of the renames that follow.
    """
    for abandoned in folder.parent.glob(".*.*.draft"):
        if _target(abandoned) == folder:
            shutil.rmtree(abandoned, ignore_errors=True)
    old = new_draft(folder) / "replaced"
    if resuming:
        draft = adopt_partial(folder)
    else:
        (draft := new_draft(folder)).mkdir()
    try:
        yield draft
        make_readable(draft)
        flush_tree(draft)  # Or a crash could leave the name, and files of the right size that hold zeros.
        if replaces := folder.exists():
            old.parent.mkdir()
        check()
        if replaces:
            folder.rename(old)
        draft.rename(folder)
        flush(folder.parent)
    except Exception:
        check()  # The likely cause, if the draft has gone.
        raise
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        if not resuming:
            shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(old.parent, ignore_errors=True)


def new_draft(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.draft")


def adopt_partial(folder: Path) -> Path:
    """Where a transfer keeps what its next try can use, under a name that no earlier job knows. Hold the folder."""
    own = folder.with_name(f".{folder.name}.{own_generation() or 'download'}.partial")
    for earlier in folder.parent.glob(".*.*.partial"):
        if _target(earlier) == folder and not own.exists():
            earlier.rename(own)
    make_shared_folder(own)
    return own


def unfinished(parent: Path) -> list[Path]:
    return sorted([*parent.glob(".*.*.draft"), *parent.glob(".*.*.partial")])


def remove_abandoned_drafts(parent: Path) -> None:
    for draft in unfinished(parent):
        with hold_if_abandoned(draft) as abandoned:
            if abandoned:
                shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def hold_if_abandoned(draft: Path, days: float = _PARTIAL_DAYS) -> Iterator[bool]:
    """A draft is abandoned when its job has died, and a partial one when no try has followed for `days`."""

    def is_given_up() -> bool:
        with suppress(FileNotFoundError):
            idle = volume_time(draft.parent) - lock_file(_target(draft)).stat().st_mtime
            return idle > min(days, _PARTIAL_DAYS) * DAY
        return False

    if draft.suffix == ".draft" or is_given_up():
        with hold_if_free(_target(draft)) as free:  # Asked again, as a job may have come and gone meanwhile.
            yield free and (draft.suffix == ".draft" or is_given_up())
    else:
        yield False


def _target(draft: Path) -> Path:
    return draft.with_name(draft.name[1:].rsplit(".", 2)[0])
