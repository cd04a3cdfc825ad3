"""The engine that is a user's own program. It is given a model and data, and leaves a model or an adapter."""

import json
import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..activity import announcing, megabytes_moved
from ..checkpoints import Checkpoints
from ..errors import BadInput
from ..export import adapter
from ..export.checks import check_export, copy_companions, has_tokenizer
from ..export.merging import merge_adapter
from ..export.step import ExportModel
from ..files import list_files, make_shared_folder, read_json
from ..loadable import check_loadable
from ..own_code import running
from ..process import run_program
from ..records import Record
from ..reporting import RESULT_VARIABLE, say
from ..step import Checkpoint, option
from ..torchrun import is_first_node, torchrun_with
from ..workspace import Workspace
from .base import Engine
from .options import Options
from .recipe import BaseRecipe
from .train import Train

_END = 2**31  # Stands for the last step, which only the script knows.
# A Trainer's own saves, and its pickled arguments, which may hold the pod's tokens.
_LEFT_BEHIND = re.compile(r"^checkpoint-\d+/|(^|/)training_args\.bin$")
_SHARED = ("stop_at_step", "report_to")


@dataclass(frozen=True, kw_only=True)
class ScriptOptions(Options):
    options: dict[str, Any] = option({})

    @classmethod
    def spelt(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        own = {name: value for name, value in given.items() if name not in _SHARED}
        return {"options": own, **{name: given[name] for name in _SHARED if name in given}}


@dataclass(frozen=True)
class Recipe(BaseRecipe):
    checkpoint_name = "output-{}"

    command: list[str]
    code: str | None
    image: str  # It may hold the code.
    packages: str | None
    model: str
    data: list[str]
    options: dict[str, Any]
    device: str
    world_size: int  # Nothing says that a script's checkpoints load under another.


@dataclass(frozen=True, kw_only=True)
class RunScript(Train, ScriptOptions, name="script-train"):
    command: list[str] = option()
    dataset: str
    code: str | None = None
    packages: str | None = None

    def run(self, workspace: Workspace) -> Checkpoint:
        code, dataset = workspace.path(self.code) if self.code else None, workspace.path(self.dataset)
        recipe = Recipe(
            command=self.command,
            code=workspace.fingerprint(code) if code else None,
            image=self.image,
            packages=self.packages,
            model=workspace.fingerprint(workspace.path(self.model)),
            data=[workspace.fingerprint(dataset / f"{split}.jsonl") for split in ("train", "validation")],
            options=self.options,
            device=self.device,
            world_size=self.world_size,
        )
        made = self.train(workspace, recipe, _END, lambda: self._run(workspace, recipe, code))
        ours = {name: made[name] for name in ("path", "cached", "world_size", "warning") if name in made}
        return Checkpoint(made.get("reported", {}), **ours)

    def reads(self, *, resuming: bool) -> list[str]:
        return [self.model, self.dataset, *filter(None, [self.code])]

    def _run(self, workspace: Workspace, recipe: Recipe, code: Path | None) -> None:
        checkpoints, last = recipe.checkpoints(workspace), self.last_step(_END)
        output, result = checkpoints.draft(last), checkpoints.drafts / "result.json"
        if not is_first_node():
            if not _is_laid_out_for(checkpoints, last, workspace.force):
                return
        elif checkpoints.facts(last):
            return
        else:
            shutil.rmtree(checkpoints.home / "unfinished", ignore_errors=True)  # An earlier release's output.
            checkpoints.adopt_saves()
            make_shared_folder(output)
        options = self.options | {name: value for name in _SHARED if (value := getattr(self, name))}
        variables = {
            running.MODEL_VARIABLE: workspace.path(self.model),
            running.DATASET_VARIABLE: workspace.path(self.dataset),
            running.CHECKPOINTS_VARIABLE: checkpoints.own_saves,
            running.OUTPUT_VARIABLE: output,
            running.OPTIONS_VARIABLE: json.dumps(options),
            RESULT_VARIABLE: result,
        }
        self._start(code, {name: str(value) for name, value in variables.items()})
        if is_first_node():
            self._seal(checkpoints, recipe, output, read_json(result))

    def _start(self, code: Path | None, variables: dict[str, str]) -> None:
        before, cwd = os.environ.copy(), Path.cwd()
        with running.working_copy(code) as folder:
            try:
                os.environ.update(variables)
                os.chdir(folder if code else cwd)
                if self.command[0] == "torchrun":  # Ours lets the workers finish a save after SIGTERM.
                    torchrun_with(self.command[1:])
                else:
                    run_program(self.command)
            finally:
                os.chdir(cwd)
                os.environ.clear()
                os.environ.update(before)

    def _seal(self, checkpoints: Checkpoints, recipe: Recipe, output: Path, reported: Any) -> None:
        described = any((output / name).exists() for name in ("config.json", adapter.CONFIG))
        if not (described and any(output.glob("*.safetensors"))):
            raise BadInput(
                f"The script ended well, and left no model in ${running.OUTPUT_VARIABLE}. "
                "Have it call save_pretrained on that folder, with a whole model or a PEFT adapter."
            )
        reported = reported if isinstance(reported, dict) else {}
        if len(json.dumps(reported)) > 2000:
            raise BadInput(f"The script wrote over 2,000 bytes to ${RESULT_VARIABLE}. Report less.")
        reported = json.loads(json.dumps(reported), parse_constant=lambda _: None)  # JSON has no NaN.
        last = self.last_step(_END)
        inputs = {"origin": self.origin(model=recipe.model), "settings": recipe.settings()}
        with announcing("saving", megabytes_moved):
            checkpoints.seal(last, inputs, world_size=self.world_size, reported=reported, by_script=True)


def _is_laid_out_for(checkpoints: Checkpoints, last: int, force: bool) -> bool:
    """Waits for the first node, as the nodes meet only in the script. False if its output is there already."""
    say("Waiting for the first node to lay out the script's folders.")
    while not _is_listed(checkpoints.draft(last), below=checkpoints.home.parent):
        if (not force or checkpoints.has_started_afresh()) and checkpoints.facts(last):
            return False
        time.sleep(0.2)
    return True


def _is_listed(path: Path, *, below: Path) -> bool:
    """NFS would remember for a minute that a name which was asked for is missing."""
    with suppress(FileNotFoundError):
        return path == below or (_is_listed(path.parent, below=below) and path in path.parent.iterdir())
    return False


class ExportOutput(ExportModel, name="script-export"):
    engine = "script"

    def write(self, workspace: Workspace, source: Path, record: Record, draft: Path) -> dict[str, Any]:
        base, is_adapter = workspace.path(self.model), (source / adapter.CONFIG).exists()
        copy_companions(base, draft, only_code=True)
        copy_companions(source if has_tokenizer(source) else base, draft)  # Never parts of both.
        if is_adapter:
            merge_adapter(base, source, draft)
        else:
            for name, file in list_files(source).items():
                if not _LEFT_BEHIND.search(name):
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, draft / name)
        return {"parameters": check_export(draft)}


SCRIPT = Engine(
    name="script",
    image=None,
    options=ScriptOptions,
    train=RunScript,
    export=ExportOutput,
    may_train_an_adapter=lambda options: True,
    check_export=check_loadable,
)
