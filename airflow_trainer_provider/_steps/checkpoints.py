"""A training's folder of checkpoints, which outlives the jobs that write it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from . import retention
from .checksums import Checksums, smallest
from .errors import AlreadyTraining
from .fence import Fence
from .files import (
    RECORD,
    flush,
    flush_tree,
    make_readable,
    make_shared_folder,
    read_json,
    sha256,
    touch,
    write_json,
)
from .generations import own_generation
from .leases import RUN_VARIABLE as RUN_VARIABLE
from .leases import Lease, held_by_predecessor, hold, holder
from .records import Record, intact_record, recorded_files, verified_record, write_record
from .reporting import say
from .threads import in_parallel

_LOOKUP_SECONDS = 15  # For which a lookup may hold the folder.
_SAVE_SECONDS = 600  # For which an evicted pod may, as it finishes its checkpoint.
_HASHED_AT_SEAL_BYTES = 256 << 20  # About a second's worth: the pod may be in its grace period.
_FINAL = ".final"
_AGAIN = "again-"
_FORCED = "forced.json"
_SAVES = "saves"


@dataclass(frozen=True)
class Checkpoints:
    """A checkpoint is whole once it has a record, which is written after the framework is done with it.

    The framework saves among the job's `drafts`. Whatever changes `home` from there on goes through the `fence`.
    """

    home: Path
    pattern: str  # The framework's name for a checkpoint, such as "iter_{:07d}".

    @property
    def folder(self) -> Path:
        """Where whole checkpoints are: `home`, unless `force` found a checkpoint there that had to stay."""
        return self._folders()[-1]

    @cached_property
    def fence(self) -> Fence:
        return Fence(self.home)

    @property
    def drafts(self) -> Path:
        return self.fence.own / "saving"

    @property
    def own_saves(self) -> Path:
        """Where a user's script keeps checkpoints of its own, which we neither seal nor prune."""
        return self.home / (f"{_SAVES}-{generation}" if (generation := own_generation()) else _SAVES)

    def draft(self, step: int) -> Path:
        return self.drafts / self.pattern.format(step)

    def path(self, step: int) -> Path:
        return self.folder / self.pattern.format(step)

    def facts(self, step: int) -> dict[str, Any] | None:
        record = intact_record(self.path(step))
        return record["facts"] if record else None

    def latest(self, up_to: int) -> int:
        """The step to resume from, which is 0 at the start."""
        return next((step for step in self._in(self.folder) if step <= up_to and self.facts(step)), 0)

    def seal(self, step: int, inputs: dict[str, Any], **facts: Any) -> None:
        """Takes no longer for a large checkpoint than flushing it does."""
        path = self.draft(step)
        make_readable(path)
        flush_tree(path)
        files = recorded_files(path)
        checksums = in_parallel(lambda name: sha256(files[name]), smallest(files, _HASHED_AT_SEAL_BYTES))
        # The id tells a checkpoint from one that was trained again under the same name.
        facts = {"id": uuid.uuid4().hex, "step": step, **facts}
        write_record(path, "checkpoint", inputs, facts, dict(sorted(checksums.items())))
        flush(path)  # Before an earlier checkpoint is pruned.
        make_shared_folder(self.folder)
        self.fence.move(path, self.path(step))
        flush(self.folder)

    def add_facts(self, step: int, **facts: Any) -> None:
        record = read_json(self.path(step) / RECORD)
        self._rewrite(step, {**record, "facts": {**record["facts"], **facts}})

    def replace_stamps(self, step: int, checksums: Checksums) -> None:
        """Gives a checksum to each file that was only stamped."""
        record = read_json(self.path(step) / RECORD)
        if stamps := record.pop("stamps", None):
            record["checksums"] |= checksums.of({name: self.path(step) / name for name in stamps})
            self._rewrite(step, record)

    def remove(self, checkpoint: Path, reason: str) -> None:
        say(f"Removing {checkpoint.name}, as {reason}.")
        self.fence.remove(checkpoint)

    def prune(self, step: int, keep: int) -> None:
        """Keeps the last `keep` up to `step`, or more if a user asked, and those that a job ended with."""
        keep = max(keep, retention.most_kept(self.home))
        for old in [path for other, path in self._in(self.folder).items() if other <= step][keep:]:
            if not (old / _FINAL).exists():
                self.fence.remove(old)

    def finish(self, step: int) -> None:
        if not (self.path(step) / _FINAL).exists():
            (self.path(step) / _FINAL).touch()
        self.prune(step, keep=1)

    @contextmanager
    def claimed(self, *, idling: bool) -> Iterator[Lease]:
        """Holds the folder for this job. One pod of the job calls this, and the methods below inside it.

        `idling` says that accelerators idle while it waits, so that it gives way to another training.
        """
        patience = _SAVE_SECONDS if held_by_predecessor(self.home) else _LOOKUP_SECONDS

        def give_way(waited: float) -> None:
            if idling and waited >= patience:
                raise AlreadyTraining(holder(self.home), self.home)

        with hold(self.home, give_up=give_way) as lease, self.fence.raised(lease.check):
            yield lease

    def adopt_saves(self) -> None:
        """Moves a script's checkpoints to `own_saves`. A file takes their place, so that its writes there fail."""
        if self.own_saves.is_file():
            self.own_saves.unlink()
        for earlier in self._saves():
            while earlier != self.own_saves and not earlier.is_file():
                if earlier.is_dir() and self.own_saves.exists():  # The earlier script has made it again.
                    self.fence.remove(earlier)
                elif earlier.is_dir():
                    earlier.rename(self.own_saves)
                with suppress(FileExistsError):
                    earlier.touch(exist_ok=False)
        make_shared_folder(self.own_saves)

    def start_afresh(self) -> None:
        """Once a run: a job that comes back from a preemption must not throw its own progress away."""
        if self.has_started_afresh():
            return
        run = os.environ.get(RUN_VARIABLE) or uuid.uuid4().hex
        following = self.home / f"{_AGAIN}{_number(self.folder, _AGAIN) + 1}"
        if kept := self._clear(self._folders(), "force is set"):
            say(
                f"Keeping {kept[-1].name}, as another run has yet to export it. Training in {following.name}."
            )
            make_shared_folder(following)
        for saves in self._saves():
            self.fence.remove(saves)
        make_shared_folder(self.home)
        write_json(self.home / _FORCED, {"format": 1, "run": run})
        touch(retention.forced_note(self.home, run))

    def has_started_afresh(self) -> bool:
        run = os.environ.get(RUN_VARIABLE, "")
        was_last = read_json(self.home / _FORCED) == {"format": 1, "run": run}
        return was_last or retention.forced_note(self.home, run).exists()

    def remove_unsound(self, checksums: Checksums) -> None:
        """Leaves only whole checkpoints, at a cost that does not grow with their size."""
        self._clear(self._folders()[:-1], "a forced training has replaced it")
        for path in self._in(self.folder).values():
            if not verified_record(path, checksums):
                self.remove(path, "it is not whole")

    def latest_sound(self, up_to: int, checksums: Checksums) -> int:
        """As `latest`, having read all of a checkpoint that is to be trained on."""
        while 0 < (step := self.latest(up_to)) < up_to:
            if verified_record(self.path(step), checksums, thoroughly=True):
                break
            self.remove(self.path(step), "it is damaged")
        return step

    def _clear(self, folders: list[Path], reason: str) -> list[Path]:
        """Returns the checkpoints that had to stay."""
        reserved, kept = retention.reserved(self.home), []
        for folder in folders:
            for path in self._in(folder).values():
                if (record := intact_record(path)) and record["facts"]["id"] in reserved:
                    kept.append(path)
                else:
                    self.remove(path, reason)
            if folder != self.home and not self._in(folder):
                self.fence.remove(folder)
        return kept

    def _rewrite(self, step: int, record: Record) -> None:
        write_json(draft := self.fence.own / RECORD, record)
        self.fence.move(draft, self.path(step) / RECORD)

    def _saves(self) -> list[Path]:
        return [path for path in self.home.glob(f"{_SAVES}*") if path.is_dir()]

    def _folders(self) -> list[Path]:
        """Oldest first. Found by listing, which NFS does not answer from a stale cache."""
        return [self.home, *sorted(self.home.glob(f"{_AGAIN}*"), key=lambda path: _number(path, _AGAIN))]

    def _in(self, folder: Path) -> dict[int, Path]:
        """By step, newest first."""
        prefix = self.pattern.partition("{")[0]
        paths = (path for path in folder.glob(f"{prefix}*") if path.name.removeprefix(prefix).isdigit())
        return dict(sorted(((_number(path, prefix), path) for path in paths), reverse=True))


def _number(path: Path, prefix: str) -> int:
    digits = path.name.removeprefix(prefix)
    return int(digits) if path.name.startswith(prefix) and digits.isdigit() else 0
