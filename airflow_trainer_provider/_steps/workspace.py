"""The PVC that steps share, and the outputs that they cache on it."""

import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import retention
from .checksums import Checksums
from .drafts import new_draft, remove_abandoned_drafts
from .drafts import replacing as replacing
from .errors import BadInput, NotMadeYet
from .files import RECORD, content_key, list_files, make_readable, make_shared_folder, touch
from .leases import hold
from .locks import lock_file
from .records import Record, image_warning, recorded_files, verified_record, write_record
from .reporting import say
from .room import explaining_no_room, is_full, passing_if_full

WORKSPACE_VARIABLE = "AIRFLOW_TRAINER_WORKSPACE"
HOME = "airflow-trainer/v1"  # A new layout gets a new number, so two versions can share a PVC.

Build = Callable[[Path], Mapping[str, Any] | None]


@dataclass(frozen=True)
class Output:
    folder: Path
    path: str  # Relative to the workspace, as steps pass it to each other.
    cached: bool
    facts: dict[str, Any]
    warning: dict[str, str] = field(default_factory=dict)

    def outputs(self) -> dict[str, Any]:
        return {**self.facts, "path": self.path, "cached": self.cached, **self.warning}


class Workspace:
    """With `force`, no output is reused. With `look_only`, none is made."""

    def __init__(self, root: Path, *, force: bool = False, look_only: bool = False) -> None:
        self.root = root.resolve()
        self.force = force
        self.look_only = look_only
        self.has_built = False  # Some output that it could not reuse.
        self.checksums = Checksums(self.root / HOME / "checksums")
        self._inputs: dict[Path, Record] = {}  # The earlier outputs that this step works from.

    @classmethod
    def from_environment(cls, *, force: bool = False, look_only: bool = False) -> "Workspace":
        root = os.environ.get(WORKSPACE_VARIABLE, "")
        if not root or not Path(root).is_dir():
            raise BadInput(f"{WORKSPACE_VARIABLE} is {root!r}, which is no folder. Mount the PVC there.")
        return cls(Path(root), force=force, look_only=look_only)

    def path(self, relative: str) -> Path:
        """The place that a user or an earlier step named, which need not exist."""
        path = (self.root / relative).resolve()
        if Path(relative).is_absolute() or not path.is_relative_to(self.root):
            raise BadInput(f"{relative!r} leads out of the PVC. Give a path relative to the PVC's root.")
        return path

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def folder(self, kind: str, key: str) -> Path:
        """Where an output lives. Creates only its parent."""
        parent = self.root / HOME / kind
        try:
            make_shared_folder(parent)
        except OSError as error:
            if is_full(error):
                raise
            raise BadInput(
                f"UID {os.getuid()} cannot create {parent}: {error.strerror}. "
                "Make the PVC writable for that UID, or run the steps as its owner."
            ) from None
        return parent / key

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Room on the PVC, as a pod's own disk is small. If this job dies, a later one clears it."""
        name = self.folder("scratch", uuid.uuid4().hex)
        remove_abandoned_drafts(name.parent)
        draft = new_draft(name)
        try:
            with hold(name):
                draft.mkdir()
                try:
                    with explaining_no_room(name.parent):
                        yield draft
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
        finally:
            lock_file(name).unlink(missing_ok=True)  # Safe, as no job will use this name again.

    def fingerprint(self, path: Path) -> str:
        """A key for the content of a file or a folder, wherever it lies. Refuses a damaged output of ours."""
        if not path.is_dir():
            self.rely_on(path)
            return content_key(self.sha256(path))
        if output := self._output_around(path):  # Not relied on: a tokenizer's user reads no weights.
            self._verified(output)
        return content_key(self.checksums.of(list_files(path)))

    def sha256(self, file: Path) -> str:
        """A large file is read again only once it has been touched."""
        return self.checksums.of({file.name: file})[file.name]

    def whole(self, relative: str) -> Record:
        """The record of an earlier step's output, checked quickly now, and by `verify_inputs` in full."""
        folder = self.path(relative)
        self._inputs[folder] = self._verified(folder)
        return self._inputs[folder]

    def rely_on(self, path: Path) -> None:
        """As `whole`, for what may as well be the user's own, and so have no record."""
        if output := self._output_around(path):
            self.whole(self.relative(output))

    def verify_inputs(self) -> None:
        """Reads every byte of them. Call before making something of them, and not to reuse what was made."""
        for folder in self._inputs:
            self._verified(folder, thoroughly=True)

    def produce(
        self,
        kind: str,
        inputs: Mapping[str, Any],
        build: Build,
        *,
        resuming: bool = False,
        rules: int = 1,
        data_files: Collection[str] = (),
    ) -> Output:
        """The output for these inputs, built only if no job has built it.

        `build` fills a folder, checks what it wrote, and returns facts to keep in the record. The folder is
        empty, unless `resuming`: then it holds what an earlier try left. Raise `rules` when the same inputs may
        give a better output: one from under older rules is then made again, and keeps its name. It counts as
        cached if its `data_files` come out as they were.
        """
        folder = self.folder(kind, content_key(inputs))
        path = self.relative(folder)
        remove_abandoned_drafts(folder.parent)
        with hold(folder) as lease:
            record = None if self.force else verified_record(folder, self.checksums)
            if record and record.get("rules", 1) >= rules:
                say(f"Reusing {path}, as its inputs have not changed.")
                warning = {} if kind == "downloads" else image_warning(path, record)
                output = Output(folder, path, True, record["facts"], warning)
            elif self.look_only:
                raise NotMadeYet
            else:
                self.has_built = True
                self.verify_inputs()
                before = record and self._checksums_in(folder, data_files)
                with (
                    explaining_no_room(folder.parent),
                    replacing(folder, resuming=resuming, check=lease.check) as draft,
                ):
                    with explaining_no_room(folder.parent):
                        facts = dict(build(draft) or {})
                    make_readable(draft)  # First, as a change of mode makes a file's checksum unknown.
                    write_record(draft, kind, inputs, facts, self.checksums.of(recorded_files(draft)), rules)
                if confirmed := bool(before and before == self._checksums_in(folder, data_files)):
                    say(f"An earlier release made {path}. It has been checked, and its data stays as it was.")
                output = Output(folder, path, confirmed, facts)
        if folder.parent == self.root / HOME / "models":
            self._release_checkpoints()
        return output

    def _checksums_in(self, folder: Path, names: Collection[str]) -> dict[str, str]:
        return self.checksums.of({name: file for name, file in list_files(folder).items() if name in names})

    def _verified(self, folder: Path, *, thoroughly: bool = False) -> Record:
        record = verified_record(folder, self.checksums, thoroughly=thoroughly)
        if record is None:
            raise BadInput(f"{self.relative(folder)} is not whole any more. Clear the task that made it.")
        if folder.is_relative_to(self.root / HOME):
            with passing_if_full():
                touch(lock_file(self._training_around(folder) or folder))  # Counts as a use, for prune.
        return record

    def _release_checkpoints(self) -> None:
        for folder, record in self._inputs.items():
            if training := self._training_around(folder):
                retention.release(training, record["facts"]["id"])

    def _output_around(self, path: Path) -> Path | None:
        """A model that was published to the PVC has a record too, but is the user's to edit."""
        within = (each for each in (path, *path.parents) if each.is_relative_to(self.root / HOME))
        return next((each for each in within if (each / RECORD).exists()), None)

    def _training_around(self, path: Path) -> Path | None:
        return next((each for each in path.parents if each.parent == self.root / HOME / "checkpoints"), None)
