"""`airflow-trainer explain`."""

import codecs
import gzip
import io
import json
import re
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from airflow_trainer_provider._cli.explain_log import explain_log
from airflow_trainer_provider._lifecycle import replay
from airflow_trainer_provider._lifecycle.fields import namespace_of
from airflow_trainer_provider._lifecycle.kinds import KINDS
from airflow_trainer_provider._lifecycle.state import JobState
from airflow_trainer_provider._objects import Object, dig, name_of
from airflow_trainer_provider.exceptions import InvalidInputError

MAX_BYTES = 128 * 2**20  # After decompression.
MAX_DEPTH = 100
_HOW_TO_SAVE = "Save `kubectl get trainjob,workload,jobset,job,pod,event -o json` to a file, and pass that."
_NOT_BLANK = re.compile(r"[^\s\ufeff\x1a]")  # Files that were joined keep their byte order marks.


def explain(
    file: Annotated[
        Path | None, typer.Argument(help="Saved `kubectl get` output or watch events; - is stdin.")
    ] = None,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A saved log of a pod or a task; - is stdin.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The job, as NAME, NAMESPACE/NAME or KIND/NAME.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole answer as JSON.")] = False,
) -> None:
    """Say what a job is doing and why, from saved objects or from its log. Needs no cluster."""
    if log and (file or name):
        raise typer.BadParameter("It goes with neither FILE nor --name.", param_hint="--log")
    if log:
        explain_log(log, as_json=as_json)
    elif file:
        _explain_objects(file, name, as_json=as_json)
    else:
        raise typer.BadParameter("Name a file of saved objects, or a log with --log.", param_hint="FILE")


def _explain_objects(file: Path, name: str | None, *, as_json: bool) -> None:
    try:
        states = _judge(file, name, only_one=as_json)
    except RecursionError:
        raise InvalidInputError(
            f"{file} is nested too deeply to be kubectl's output. {_HOW_TO_SAVE}"
        ) from None
    except (AttributeError, LookupError, TypeError) as error:
        # A file has not been through the API server's validation, as all that the lifecycle reads otherwise has.
        raise InvalidInputError(f"{file} holds a malformed object ({error}). {_HOW_TO_SAVE}") from error
    typer.echo(
        json.dumps({"format": 1, **states[0].to_dict()}, indent=2)
        if as_json
        else "\n\n".join(map(_describe, states))
    )


def _describe(state: JobState) -> str:
    facts = {
        "phase": state.phase,
        "reason": state.reason,
        "blocked": state.blocked and "yes, if it stays like this",
        "queue": state.queue,
        "evictions": state.evictions,
        "outputs": state.outputs and json.dumps(state.outputs),
    }
    return "\n".join([state.message, *(f"  {key + ':':<11}{value}" for key, value in facts.items() if value)])


def _judge(file: Path, name: str | None, *, only_one: bool) -> list[JobState]:
    documents = _documents(_text(file), file)
    changes = [change for document in documents for change in _changes(document, file)]
    jobs = _choose(replay.jobs_in(changes), name, file, only_one)
    is_recording = any(change.watched for change in changes)
    states = []
    for job in jobs:
        if is_recording:
            states.append(replay.judge_recording(job, changes, time.time()))
            continue
        if unseen := replay.left_out(job, changes):
            typer.echo(f"note: {file} holds no {', '.join(sorted(unseen))}. {_HOW_TO_SAVE}", err=True)
        states.append(replay.judge_listing(job, (change.obj for change in changes), unseen, time.time()))
    return states


def _choose(jobs: list[Object], name: str | None, file: Path, only_one: bool) -> list[Object]:
    def spellings(job: Object) -> set[str]:
        prefixes = "", f"{namespace_of(job)}/", f"{job['kind']}/"
        return {f"{prefix}{name_of(job)}".lower() for prefix in prefixes}

    def listed(some: list[Object]) -> str:
        titles = [f"{namespace_of(job)}/{name_of(job)} ({job['kind']})" for job in some]
        return ", ".join(titles[:10]) + (f" and {len(titles) - 10} more" if len(titles) > 10 else "")

    if not jobs:
        raise InvalidInputError(f"{file} holds no job ({', '.join(KINDS)}). {_HOW_TO_SAVE}")
    chosen = [job for job in jobs if name is None or name.lower() in spellings(job)]
    if not chosen:
        raise InvalidInputError(f'{file} holds no job named "{name}". Set --name to one of {listed(jobs)}.')
    if only_one and len(chosen) > 1:
        raise InvalidInputError(f"{file} holds {len(chosen)} jobs. Set --name to one of {listed(chosen)}.")
    return chosen


def _text(file: Path) -> str:
    try:
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if data.startswith(b"\x1f\x8b") and len(data) <= MAX_BYTES:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        why = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"Cannot read {file}: {why}. {_HOW_TO_SAVE}") from error
    if len(data) > MAX_BYTES:
        raise InvalidInputError(f"{file} is over {MAX_BYTES // 2**20} MB. Save only the job's namespace.")
    encoding = json.detect_encoding(data)  # By byte order mark, or by where the zero bytes fall.
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        # Names and reasons are ASCII, so a wrong guess can garble no more than a quoted message.
        is_narrow = encoding.startswith("utf-8")
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252" if is_narrow else encoding, "replace")


def _documents(text: str, file: Path) -> Iterator[Any]:
    text = re.sub(r"(?m)^```.*", "", text)  # Copied from a ticket or a chat.
    start = _NOT_BLANK.search(text)
    if start and start[0] not in "{[":
        yield from _yaml_documents(text, file)
        return
    decoder = json.JSONDecoder()
    while start:
        try:
            document, end = decoder.raw_decode(text, start.start())
        except ValueError as error:
            raise InvalidInputError(f"{file} is not valid JSON ({error}). {_HOW_TO_SAVE}") from error
        yield document
        start = _NOT_BLANK.search(text, end)


def _yaml_documents(text: str, file: Path) -> list[Any]:
    import yaml

    class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
        """Leaves times as the text that they are in JSON."""

    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
    try:
        depth = 0
        for event in yaml.parse(text, Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                what = "is nested too deeply" if depth > MAX_DEPTH else "uses a YAML alias"
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise InvalidInputError(
                    f"{file} {what} at line {line}, as kubectl never does. {_HOW_TO_SAVE}"
                )
        return [document for document in yaml.load_all(text, Loader) if document is not None]
    except (yaml.YAMLError, ValueError) as error:
        why = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InvalidInputError(f"{file} is neither JSON nor valid YAML ({why}). {_HOW_TO_SAVE}") from error


def _changes(document: Any, file: Path, item_kind: str = "") -> Iterator[replay.Change]:
    if isinstance(document, list):
        for item in document:
            yield from _changes(item, file, item_kind)
    elif isinstance(document, dict) and "items" in document:
        # The API's own lists, unlike kubectl's, name their items' kind only once.
        yield from _changes(document["items"] or [], file, document.get("kind", "").removesuffix("List"))
    elif isinstance(document, dict) and "object" in document:
        if document.get("type") not in ("BOOKMARK", "ERROR"):
            for change in _changes(document["object"], file):
                yield change._replace(watched=True, deleted=document.get("type") == "DELETED")
    elif dig(document, "metadata", "name") and (item_kind or "kind" in document):
        yield replay.Change({"kind": item_kind} | document)
    else:
        raise InvalidInputError(f"{file} holds something that is not a Kubernetes object. {_HOW_TO_SAVE}")
