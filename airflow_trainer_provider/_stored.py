"""Dataclasses to JSON values and back, for what one release writes and another reads."""

import json
from dataclasses import field, fields, is_dataclass, replace
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def later(default: T) -> T:
    """A field that the first release did not have. It is written only when it does not hold its default.

    That release refuses a field that it does not know, and a key that gained one would name something else.
    """
    return field(default=default, metadata={"later": True})


def without_later_fields(value: Any) -> Any:
    return replace(value, **{each.name: each.default for each in fields(value) if each.metadata.get("later")})


def dump(value: Any) -> dict[str, Any]:
    return {
        each.name: dump(held) if is_dataclass(held) else held
        for each in fields(value)
        for held in [getattr(value, each.name)]
        if not (each.metadata.get("later") and held == each.default)
    }


def as_json(value: Any) -> dict[str, Any]:
    """As `dump`, with lists for tuples. `dump` keeps them, as a sweep's stored key is made from their repr."""
    plain: dict[str, Any] = json.loads(json.dumps(dump(value)))
    return plain


def load(kind: type[T], stored: Any) -> T:
    """Unknown fields are ignored, and missing ones take their defaults. Raises ValueError for anything else."""
    loaded: T = _adapter(kind).validate_python(stored)  # type: ignore[arg-type]
    return loaded


def prepare(*kinds: type) -> None:
    """Do now the slow part of the first `load` of each."""
    for kind in kinds:
        _adapter(kind)


@cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter  # Late, as the command line would pay for it before it prints its help.

    return TypeAdapter(kind)
