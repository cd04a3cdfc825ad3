"""Reads the parts that all Kubernetes objects share. Times are seconds since the epoch."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from airflow_trainer_provider._objects import Object, dig, labels_of


def moment(text: Any) -> float | None:
    return _parsed(text) if isinstance(text, str) else None


@lru_cache(maxsize=4096)  # Each look at a job reads the same few times.
def _parsed(text: str) -> float | None:
    try:
        parsed = datetime.fromisoformat(text)
        return (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        return None


def earliest(times: Iterable[float | None]) -> float | None:
    return min([time for time in times if time is not None], default=None)


def latest(times: Iterable[float | None]) -> float | None:
    return max([time for time in times if time is not None], default=None)


def uid_of(obj: Object | None) -> str:
    return str(dig(obj, "metadata", "uid", default=""))


def namespace_of(obj: Object) -> str:
    return str(dig(obj, "metadata", "namespace", default=""))


def created_at(obj: Object | None) -> float | None:
    return moment(dig(obj, "metadata", "creationTimestamp"))


def is_deleting(obj: Object) -> bool:
    return dig(obj, "metadata", "deletionTimestamp") is not None


def each_at(value: Any, path: str) -> list[Any]:
    """All that lies at a dotted path, which may lead through lists."""
    found = [value]
    for key in path.split("."):
        held = (dig(each, key, default=[]) for each in found)
        found = [item for each in held for item in (each if isinstance(each, list) else [each])]
    return found


def number_label(obj: Object, label: str) -> int:
    return whole(labels_of(obj).get(label))


def whole(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


def condition(obj: Object | None, name: str, status: str = "True") -> Object:
    """The condition if it has that status, and otherwise an empty, false one."""
    for found in dig(obj, "status", "conditions", default=()):
        if found.get("type") == name and found.get("status") == status:
            return found
    return {}


def changed_at(found: Object) -> float | None:
    return moment(found.get("lastTransitionTime"))


def last_seen_at(event: Object) -> float:
    """The old and the new events API each fill different fields."""
    times = dig(event, "series", "lastObservedTime"), event.get("lastTimestamp"), event.get("eventTime")
    return latest(map(moment, times)) or created_at(event) or 0.0


def quote(text: Any, limit: int = 400) -> str:
    """Someone else's words, fit for the middle of one line. Their end often holds the cause, so it stays."""
    line = " ".join("".join(c if c.isprintable() else " " for c in str(text or "")).split()).rstrip(".")
    return line if len(line) <= limit else f"{line[: limit // 2]} ... {line[-limit // 2 :]}"
