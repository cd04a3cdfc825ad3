"""The `publish` step: makes a destination hold an export, and touches nothing that is not ours."""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..drafts import adopt_partial
from ..errors import BadInput, StepError
from ..files import RECORD, content_key, list_files, read_json, write_json
from ..leases import hold
from ..locations import Location, parse_destination
from ..records import verified_record
from ..reporting import say
from ..step import ADDRESSES, MOVING_FILES, Outputs, Step, option
from ..stores import open_store
from ..stores.base import FILES_AT_ONCE, Entry, Store
from ..stores.blocks import copy_file, forget_remains
from ..threads import in_parallel
from ..workspace import HOME, Workspace

_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*", "*.gguf")


@dataclass(frozen=True, kw_only=True)
class Publish(Step[Outputs], name="publish"):
    needs = MOVING_FILES
    fenced = False

    model: str
    destination: str = option(about=f"If set, {ADDRESSES}.", check=parse_destination)

    def run(self, workspace: Workspace) -> Outputs:
        location, folder = parse_destination(self.destination), workspace.path(self.model)
        if not folder.is_relative_to(workspace.root / HOME):
            return _publish(workspace, _snapshot(workspace, folder), location)
        return _publish(workspace, self.model, location)


def _snapshot(workspace: Workspace, folder: Path) -> str:
    """A user's own folder may change while it is sent, and has no record to tell which files are ours."""
    if not folder.is_dir():
        raise BadInput(
            f"{workspace.relative(folder)} is not a whole export, as it is no folder. Check the path."
        )

    files, content = list_files(folder), workspace.fingerprint(folder)

    def copy(draft: Path) -> None:
        in_parallel(lambda name: copy_file(files[name], draft / name), files, FILES_AT_ONCE)
        if content_key(workspace.checksums.of(list_files(draft))) != content:
            shutil.rmtree(draft, ignore_errors=True)
            raise StepError(f"{workspace.relative(folder)} changed while it was being copied. Try again.")
        for name in files:
            forget_remains(draft / name)

    inputs = {"from": workspace.relative(folder), "content": content}
    return workspace.produce("models", inputs, copy, resuming=True).path


def _publish(workspace: Workspace, model: str, location: Location) -> Outputs:
    folder = workspace.path(model)
    _check(workspace, model, thoroughly=False)
    files = {**list_files(folder), RECORD: folder / RECORD}

    say(f"Looking up {location}.")
    place = content_key(location.scheme, location.address, location.revision, location.path)
    with (
        hold(workspace.folder("publishing", place)) as lease,
        open_store(workspace, location, writing=True) as store,
    ):
        present = store.list()
        ours = _published_before(store, present)
        _refuse_to_overwrite(location, present.keys() - ours, files)
        uploads = _differing(store, present, files)
        deletions = sorted(ours - files.keys())
        if not (uploads or deletions):
            say(f"{location} already holds this model.")
            return {"destination": str(location), "revision": store.revision, "cached": True}
        _check(workspace, model, thoroughly=True)
        kept = adopt_partial(lease.folder)
        store.stage(uploads, kept)
        lease.check()
        if store.atomic:
            store.write(uploads, deletions)
        else:
            _write_in_stages(store, {**uploads, RECORD: files[RECORD]}, deletions, ours | files.keys())
        shutil.rmtree(kept, ignore_errors=True)
        if wrong := _differing(store, store.list(), files):
            raise StepError(f"{min(wrong)} at {location} differs from what was sent. Try again.")
    say(f"Published to {location}. Files written: {len(uploads)}. Removed: {len(deletions)}.")
    return {"destination": str(location), "revision": store.revision, "cached": False}


def _check(workspace: Workspace, model: str, *, thoroughly: bool) -> None:
    record = verified_record(workspace.path(model), workspace.checksums, thoroughly=thoroughly)
    if record is None:
        raise BadInput(
            f"{model} is not a whole export, so it was not published. Clear the task that made it."
        )
    if thoroughly and "checksums" not in record:
        say(
            f"An earlier release made {model} and recorded no checksums, so only its files' sizes are checked."
        )


def _published_before(store: Store, present: Mapping[str, Entry]) -> set[str]:
    """The record at the destination names the files that an earlier run put there."""
    if RECORD not in present:
        return set()
    store.download(present[RECORD], store.scratch / RECORD)
    record = read_json(store.scratch / RECORD)
    if not isinstance(record, dict) or record.get("format") != 1:
        raise BadInput(
            f"{RECORD} at {store.location} is damaged, or from a newer version. Publish somewhere else."
        )
    return {RECORD, *record["files"]} & present.keys()


def _refuse_to_overwrite(location: Location, foreign: Collection[str], files: Collection[str]) -> None:
    for name in sorted(foreign):
        # Another model's weights, left beside ours, could be the ones that get loaded.
        if (
            name in files
            or name.partition("/")[0] in files
            or ("/" not in name and any(map(Path(name).match, _WEIGHTS)))
        ):
            raise BadInput(
                f"{location} holds {name}, which no earlier run put there. "
                "Publish to a new folder or branch, or remove that model first."
            )


def _differing(store: Store, present: Mapping[str, Entry], files: Mapping[str, Path]) -> dict[str, Path]:
    same = in_parallel(lambda name: name in present and store.holds(present[name], files[name]), files)
    return {name: file for name, file in files.items() if not same[name]}


def _write_in_stages(store: Store, uploads: dict[str, Path], deletions: list[str], ours: set[str]) -> None:
    """If this is cut short, the record says so, and the next try still knows which files are ours."""
    record, notice = uploads.pop(RECORD), store.scratch / "incomplete.json"
    write_json(notice, {"format": 1, "incomplete": True, "files": dict.fromkeys(sorted(ours - {RECORD}))})
    store.write({RECORD: notice}, [])
    store.write(uploads, deletions)
    store.write({RECORD: record}, [])
