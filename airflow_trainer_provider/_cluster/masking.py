"""Keeps the secrets that a job was given out of all that we repeat of it.

Only the worker that submits a job knows which of its texts are secret. It notes on the job where they stand,
and whoever waits reads them from there. So no secret, and no hash of one, is stored anywhere else.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from airflow_trainer_provider._cluster.api import HIDDEN, Api
from airflow_trainer_provider._cluster.jobs import JobRef, read_job
from airflow_trainer_provider._cluster.resources import BY_KIND
from airflow_trainer_provider._lifecycle.snapshot import Snapshot
from airflow_trainer_provider._objects import MASK_ANNOTATION, Object, annotations_of, dig

log = logging.getLogger(__name__)

FindSecrets = Callable[[Any], Collection[str]]

_STARS = "***"
_SHELL_APOSTROPHE = "'\"'\"'"
_SHORTEST_LINE = 8  # Of a secret that has several, which a log relays one by one.


class Mask:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = frozenset(secrets)
        self._learned: tuple[str, str] | None = None
        self._pattern = _pattern(self.secrets)
        self._pods: dict[int, tuple[Object, Object]] = {}  # By id: as it was last given, and masked.

    async def learn(self, api: Api, job: Object) -> None:
        """Call it before repeating anything of `job`. It asks Kubernetes once, and only if there are secrets."""
        ref, note = JobRef.to(job), annotations_of(job).get(MASK_ANNOTATION)
        if not note or self._learned == (ref.uid, note):
            return
        places, whole = _places(note), await read_job(api, ref)
        runtime = None
        if whole and any(path.startswith("/runtime/") for path, _, _ in places):
            runtime = await _read_runtime(api, whole)
        found = dict(texts({"job": whole, "runtime": runtime}))
        self.secrets |= {found[path][start:end] for path, start, end in places if path in found}
        self._pattern, self._learned = _pattern(self.secrets), (str(ref.uid), note)
        self._pods = {}

    def text(self, text: str) -> str:
        return self._pattern.sub(_STARS, text) if self._pattern else text

    def value(self, value: Any) -> Any:
        """Any JSON value, with its keys."""
        if isinstance(value, dict):
            return {self.value(key): self.value(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(each) for each in value]
        return self.text(value) if isinstance(value, str) else value

    def snapshot(self, snapshot: Snapshot | None) -> Snapshot | None:
        """With every message masked before it is cut or quoted. A pod's result is one of them."""
        if not (snapshot and self._pattern):
            return snapshot
        parts = ("job", "workload", "jobset", "jobs", "glimpses", "events")
        masked = {part: self._messages(getattr(snapshot, part)) for part in parts}
        # One event changes one pod of hundreds, and what is worked out from the others is kept by their identity.
        known = self._pods
        self._pods = {id(pod): known.get(id(pod)) or (pod, self._pod(pod)) for pod in snapshot.pods}
        return replace(snapshot, pods=tuple(pod for _, pod in self._pods.values()), **masked)

    def _pod(self, pod: Object) -> Object:
        return pod if (masked := self._messages(pod)) == pod else masked

    def _messages(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self._messages, value))
        if not isinstance(value, dict):
            return value
        return {
            key: self._message(each) if key == "message" and isinstance(each, str) else self._messages(each)
            for key, each in value.items()
        }

    def _message(self, text: str) -> str:
        if (result := _as_object(text)) is None:
            return self.text(text)
        masked = self.value(result)
        return text if masked == result else json.dumps(masked, ensure_ascii=False, separators=(",", ":"))


def mask_annotation(job: Object, runtime: Object | None, find: FindSecrets) -> dict[str, str]:
    """Says where each secret that `find` sees in them first stands."""
    both = {"job": {"spec": job.get("spec")}, "runtime": {"spec": dig(runtime, "spec")}}
    unplaced, places = set(find(both)), []
    for path, text in texts(both):
        for secret in sorted(each for each in unplaced if each in text):
            unplaced.remove(secret)
            places.append([path, start := text.index(secret), start + len(secret)])
    return {MASK_ANNOTATION: json.dumps({"format": 1, "places": places})} if places else {}


def texts(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each text in a JSON value, also as a pod would read it, under a path that admission leaves valid."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from texts(each, f"{path}/{key}")
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value):
            # A webhook may put its own variables and containers before ours.
            yield from texts(each, f"{path}/{dig(each, 'name', default=index)}")
    elif isinstance(value, str):
        yield path, value
        if (unescaped := value.replace("$$", "$").replace(_SHELL_APOSTROPHE, "'")) != value:
            yield f"{path}/$", unescaped
        yield from texts(_as_object(value), f"{path}/json")


def escapings(secret: str) -> set[str]:
    """The secret, and the ways in which it may stand in a manifest."""
    quoted = secret, secret.replace("'", _SHELL_APOSTROPHE)
    return {*quoted, *(each.replace("$", "$$") for each in quoted)}


async def _read_runtime(api: Api, job: Object) -> Object | None:
    if not (ref := dig(job, "spec", "runtimeRef")):
        return None
    try:
        resource = BY_KIND[ref.get("kind") or "ClusterTrainingRuntime"]
        return await api.get(resource, job["metadata"]["namespace"], ref["name"])
    except HIDDEN as error:
        log.warning("Secrets that are written in the job's runtime cannot be masked: %s", error)
        return None


def _places(note: str) -> list[tuple[str, int, int]]:
    with suppress(LookupError, TypeError, ValueError):
        return [(str(path), int(start), int(end)) for path, start, end in json.loads(note)["places"]]
    return []


def _as_object(text: str) -> Object | None:
    if text.lstrip("\ufeff \t\r\n").startswith("{"):
        with suppress(RecursionError, ValueError):
            parsed: Object = json.loads(text.lstrip("\ufeff"))
            if text.count("[") + text.count("{") <= 256:  # Or walking it could exhaust the stack.
                return parsed
    return None


def _pattern(secrets: Iterable[str]) -> re.Pattern[str] | None:
    forms = {form for secret in secrets for form in _forms(secret) if form}
    return re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True)))) if forms else None


def _forms(secret: str) -> Iterator[str]:
    """As it is, as Python and JSON print it, and as it stands in a manifest and in a step's settings."""
    as_json = json.dumps(secret)[1:-1]
    yield from (*escapings(secret), repr(secret)[1:-1], as_json)
    yield as_json.replace("$", r"\u0024").replace("/", r"\u002f")
    yield from (line for line in map(str.strip, secret.splitlines()) if len(line) >= _SHORTEST_LINE)
