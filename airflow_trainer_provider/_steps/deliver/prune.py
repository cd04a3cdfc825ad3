"""The `prune` step: frees the room of what no job has made or reused for a while."""

import math
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .. import retention
from ..drafts import hold_if_abandoned, unfinished
from ..errors import BadInput
from ..files import RECORD, volume_time
from ..leases import hold_if_free
from ..locks import lock_file
from ..reporting import say
from ..step import Needs, Outputs, Step, option
from ..workspace import HOME, Workspace

Kind = Literal["checkpoints", "downloads", "datasets", "tokens", "conversions", "packages", "exports"]

# Checkpoints come first, as what a training needs may go only once the training has.
_FOLDERS = {
    "checkpoints": ["checkpoints"],
    "downloads": ["downloads", "code"],
    "datasets": ["datasets"],
    "tokens": ["tokens", "*-tokens"],
    "conversions": ["megatron", "mindspeed"],
    "packages": ["packages"],
    "exports": ["models"],
}


@dataclass(frozen=True, kw_only=True)
class Prune(Step[Outputs], name="prune"):
    """A folder stays for `keep_days`, or longer if one of its users asked. Those in `keep` stay anyway."""

    needs = Needs("tools", "little")
    fenced = False

    keep_days: float = option(about="Days that a folder stays after its last use.", gt=0)
    kinds: list[Kind] = option(["checkpoints"], "What to remove.")
    dry_run: bool = option(False, "Only report what would go.")
    keep: list[str] = field(default_factory=list)

    @classmethod
    def settings_from(cls, earlier: Mapping[str, Outputs]) -> dict[str, Any]:
        return {"keep": [outputs["path"] for outputs in earlier.values() if outputs.get("path")]}

    def run(self, workspace: Workspace) -> Outputs:
        if self.keep_days <= 0 or not set(self.kinds) <= _FOLDERS.keys():
            raise BadInput(f"Give keep_days above 0, and kinds out of {', '.join(_FOLDERS)}.")
        trainings = list((workspace.root / HOME).glob("checkpoints/[!.]*"))
        sizes, removed = {}, 0

        def tally(kind: str, bytes_in: Mapping[Path, int], going: list[Path]) -> None:
            nonlocal removed
            held, freed = sum(bytes_in.values()), sum(bytes_in[folder] for folder in going)
            sizes[kind] = {"folders": len(bytes_in), "bytes": held, "unused_bytes": freed}
            removed += 0 if self.dry_run else len(going)
            verb = "would go" if self.dry_run else "removed"
            say(f"{kind:<12}{len(bytes_in):>6} folders{held / 1e9:>12,.2f} GB{freed / 1e9:>12,.2f} GB {verb}")

        for kind, patterns in _FOLDERS.items():
            found = (
                each for pattern in patterns for each in (workspace.root / HOME).glob(f"{pattern}/[!.]*")
            )
            bytes_in = {folder: _size(folder) for folder in sorted(found) if folder.is_dir()}
            going = [
                each for each in bytes_in if kind in self.kinds and self._goes(each, trainings, workspace)
            ]
            trainings = [each for each in trainings if each not in going]
            tally(kind, bytes_in, going)
        drafts = {
            draft: _size(draft)
            for parent in (workspace.root / HOME).glob("*")
            for draft in unfinished(parent)
        }
        tally("unfinished", drafts, [draft for draft in drafts if self._draft_goes(draft, workspace)])
        say(f"Folders removed, as no job has used them for {self.keep_days:g} days: {removed}.")
        return {"removed": removed, "sizes": sizes}

    def _draft_goes(self, draft: Path, workspace: Workspace) -> bool:
        with hold_if_abandoned(draft, self.keep_days) as abandoned:
            if abandoned and self.dry_run:
                say(f"Would remove {workspace.relative(draft)}.")
                return True
            return abandoned and draft.exists() and _remove(draft, workspace)

    def _goes(self, folder: Path, trainings: list[Path], workspace: Workspace) -> bool:
        """Removes it if it is due, unless this is a dry run."""
        path = workspace.relative(folder)
        if not lock_file(folder).exists() or any(
            workspace.path(each).is_relative_to(folder) for each in self.keep
        ):
            return False
        if not _is_due(folder, self.keep_days, workspace):
            return False
        if retention.is_needed(path, trainings):
            say(f"Kept {path}, as a training whose checkpoints remain needs it.")
            return False
        if self.dry_run:
            say(f"Would remove {path}.")
            return True
        with hold_if_free(folder) as free:  # Asked again, as a job may have come and gone meanwhile.
            return free and _is_due(folder, self.keep_days, workspace) and _remove(folder, workspace)


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # A job may be replacing it.
                total += Path(parent, name).lstat().st_size
    return total


def _is_due(folder: Path, keep_days: float, workspace: Workspace) -> bool:
    try:
        unused_days = (volume_time(folder.parent) - retention.last_use(folder)) / retention.DAY
    except FileNotFoundError:  # A training is replacing its checkpoints.
        return False
    wish = retention.longest_wish(folder)
    if keep_days < unused_days <= wish:
        asked = "for ever" if wish == math.inf else f"for {wish:g} days"
        say(f"Kept {workspace.relative(folder)}, as one of its users asked to keep it {asked}.")
    return unused_days > max(keep_days, wish) and folder.exists()


def _remove(folder: Path, workspace: Workspace) -> bool:
    try:
        for record in list(folder.rglob(RECORD)):  # First, so that a half-removed output is not reused.
            record.unlink()
        shutil.rmtree(folder)
    except PermissionError:
        say(f"Kept {workspace.relative(folder)}, as it belongs to another UID.")
        return False
    retention.forget(folder)
    say(f"Removed {workspace.relative(folder)}.")
    return True
