"""The `prepare-dataset` step."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import BadInput, StepError
from ..files import content_key, list_files, read_json
from ..locations import Location, parse_source
from ..reporting import say
from ..sources import fetch
from ..step import ADDRESSES, MOVING_FILES, Dataset, Step, option
from ..workspace import Output, Workspace
from .kinds import Kind, Stage
from .mixing import check_weights
from .prepare import (
    REPORT,
    TRAIN,
    VALIDATION,
    Options,
    Source,
    TooManyBadRows,
    prepare,
    prepare_sources,
    settle_kind,
)
from .preview import as_one_warning, with_bad_examples
from .selection import select

_RULES = 2  # Raise it when the same files would give other rows, so that cached ones are made again.
_ALWAYS_IN_KEY = ("validation_split", "columns", "max_bad_fraction", "max_length")


def _check_mix(mix: Mapping[str, float]) -> None:
    for address in mix:
        parse_source(address)  # First, as the next message names the address, which may hold a password.
    check_weights(mix)


@dataclass(frozen=True, kw_only=True)
class PrepareDataset(Step[Dataset], name="prepare-dataset"):
    needs = MOVING_FILES

    source: str = option("", f'"sample", or {ADDRESSES}.', called="dataset", check=parse_source)
    mix: dict[str, float] = option(
        {}, "In place of one dataset: each address, and its weight.", check=_check_mix
    )
    kind: Kind | None = option(None, "What to read the rows as, if they could be of two kinds.")
    stage: Stage | None = option(None, "The stage of the training that takes the rows.")
    seed: int = option(1, "Decides which rows a mix repeats, and their order.", ge=0)
    validation_split: float = option(Options.validation_split, "The share of rows held out.", ge=0, lt=1)
    columns: dict[str, str] = option({}, "Which column holds what, if that is not detected.")
    max_bad_fraction: float = Options.max_bad_fraction
    model: str | None = None
    max_length: int | None = None

    def run(self, workspace: Workspace) -> Dataset:
        if bool(self.source) == bool(self.mix):
            raise BadInput("Give either a dataset or a mix of several.")
        options = Options(
            self.validation_split,
            self.columns or {},
            self.max_bad_fraction,
            self.max_length,
            self.kind,
            self.stage,
        )
        sources, revisions = [], []
        for address, weight in (self.mix or {self.source: 1}).items():
            fetched = fetch(workspace, _in_datasets(parse_source(address)), _data_files)
            sources.append(Source(list_files(fetched.path), address if self.mix else "", weight))
            revisions.append(fetched.revision)
        kind = settle_kind(sources, options)  # Before the cache, which does not know the stage.
        output = self._produce(workspace, sources, options, kind)
        report = read_json(output.folder / REPORT) or {}
        origin = (
            {"source": str(parse_source(self.source)), "revision": revisions[0]}
            if self.source
            else {"source": ", ".join(self.mix), "revision": None}
        )
        warning = as_one_warning([*output.warning.values(), *report.get("warnings", [])])
        outputs = output.outputs() | warning | {"kind": kind, **origin}
        return Dataset(with_bad_examples(outputs, report))

    def _produce(self, workspace: Workspace, sources: list[Source], options: Options, kind: Kind) -> Output:
        model = workspace.path(self.model) if self.model else None

        def content() -> Any:
            keys = [
                content_key(
                    {name: workspace.sha256(each.files[name]) for name in _data_files(each.files, quiet=True)}
                )
                for each in sources
            ]
            return (
                [[each.name, each.weight, key] for each, key in zip(sources, keys, strict=True)]
                if self.mix
                else keys[0]
            )

        inputs = {
            "rules": 1,
            "data": content(),
            "tokenizer": model and workspace.fingerprint(model),
            **{name: getattr(options, name) for name in _ALWAYS_IN_KEY},
            **({"kind": kind} if self.kind or kind != "chat" else {}),
            **({"seed": self.seed} if self.mix else {}),
        }

        def build(draft: Path) -> dict[str, int]:
            try:
                if self.mix:
                    summary = prepare_sources(sources, draft, options, model, kind, self.seed)
                else:
                    summary = prepare(sources[0].files, draft, options, model, kind)
            except TooManyBadRows as error:
                report = (draft / REPORT).replace(workspace.folder("refused", f"{content_key(inputs)}.json"))
                raise BadInput(
                    f"{error}\nThe full report is {workspace.relative(report)} on the PVC."
                ) from None
            if content() != inputs["data"]:
                changed = self.source or "A source of the mix"
                raise StepError(f"{changed} changed while it was being read. Try again once it is written.")
            return {name: count for name, count in summary.items() if name.endswith("rows")}

        return workspace.produce("datasets", inputs, build, rules=_RULES, data_files=(TRAIN, VALIDATION))


def _in_datasets(location: Location) -> Location:
    if location.scheme != "hf":
        return location
    return replace(location, address=f"datasets/{location.address.removeprefix('datasets/')}")


def _data_files(names: Collection[str], *, quiet: bool = False) -> list[str]:
    selection = select(names)
    if not quiet:
        for name, reason in selection.skipped.items():
            say(f"Skipped {name}: {reason}.")
    return selection.train + selection.validation
