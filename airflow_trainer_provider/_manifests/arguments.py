"""Validates a user's arguments against the `option` fields of a dataclass, with pydantic."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cache
from typing import Annotated, Any, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from airflow_trainer_provider._manifests.options import Arguments, parse_arguments
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.errors import BadInput
from airflow_trainer_provider.exceptions import InvalidInputError

PENDING: Any = object()  # Stands for a value that a template or another task has yet to give.


def from_text(value: Any) -> Any:
    """The number that a text spells. Pydantic alone would not take "1e4" for a whole one."""
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    return value


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('must be a dict, a list or JSON, such as {"name": "value"} or ["name"]') from None


OrText = BeforeValidator(from_text)  # A template renders to text.
Count = Annotated[int, Field(ge=1, lt=2**31), OrText]


class _Options(Arguments):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=())


def declared(cls: type, beside: type | None = None) -> dict[str, Any]:
    """The `option` fields of `cls` that `beside` does not have, by the names that users know."""
    others = {each.name for each in fields(beside)} if beside else set()
    return {
        each.metadata["called"] or each.name: each
        for each in fields(cls)
        if "about" in each.metadata and each.name not in others
    }


@cache
def model_of(cls: type, beside: type | None = None) -> type[Arguments]:
    """Every field may be left out, as a value may be pending."""
    made: dict[str, Any] = {}
    for name, each in declared(cls, beside).items():
        kinds = {get_origin(kind) or kind for kind in (each.type, *get_args(each.type))}
        extras: list[Any] = [Field(lt=2**31), OrText] if each.type is int else []
        if each.type == int | str:  # A number stays one, though it came as text.
            extras.append(OrText)
        if kinds & {dict, list}:
            extras.append(BeforeValidator(_from_json))
        if each.metadata["check"]:
            extras.append(_checked_by(each.metadata["check"]))
        default = each.default if each.default_factory is MISSING else each.default_factory()
        field = Field(description=each.metadata["about"], **each.metadata["bounds"])
        made[name] = Annotated[each.type, field, *extras], None if default is MISSING else default
    return pydantic.create_model(cls.__name__, __base__=_Options, **made)


def read(cls: type, given: Mapping[str, Any], beside: type | None = None) -> Object:
    """The typed values of the options, by their fields' names. A pending one has its default, or None."""
    known = {name: None if value is PENDING else value for name, value in given.items()}
    checked = parse_arguments(model_of(cls, beside), known)
    for name, each in declared(cls, beside).items():
        if each.default is each.default_factory is MISSING and given.get(name) in (None, "", []):
            raise InvalidInputError(f"Invalid argument: {name}: is missing. Set it.")
    return {each.name: getattr(checked, name) for name, each in declared(cls, beside).items()}


def _checked_by(check: Callable[[Any], object]) -> AfterValidator:
    """Holds a value to a check of the steps', before it can reach a manifest."""

    def validate(value: Any) -> Any:
        try:
            check(value)
        except BadInput as error:
            raise ValueError(str(error)) from None
        return value.strip() if isinstance(value, str) else value

    return AfterValidator(validate)
