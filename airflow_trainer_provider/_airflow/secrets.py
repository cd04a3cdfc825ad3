"""Which texts in a task's arguments are secret."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_trainer_provider._airflow.compat import mask_secret, redact, secrets_masker
from airflow_trainer_provider._cluster.masking import escapings, texts

_SHORTEST = 6  # Anything shorter, like "false", stands in too many other texts.
# Airflow takes any name with "token" in it for a secret's, which among language models most are not.
_HARMLESS = re.compile(r"token(s|i[sz])|.*_(file|path|dir)$|^no_proxy$", re.IGNORECASE)


def secrets_in(value: Any) -> set[str]:
    """What Airflow masks in this process, and the values of variables with names like HF_TOKEN."""
    known = secrets_masker().replacer
    found = {match[0] for _, text in texts(value) for match in known.finditer(text)} if known else set()
    return found | set(_named(value))


def mask_secrets_in(value: Any) -> None:
    """Have Airflow mask them all in this task's log and rendered templates, also as rendering escapes them."""
    for form in {form for secret in secrets_in(value) for form in escapings(secret)}:
        mask_secret(form)


def masked(value: Any, name: str | None = None) -> Any:
    """Hide what Airflow hides in a log, at any depth, and variables with names like a secret's."""
    if isinstance(value, dict):
        return {
            key: masked(each, value.get("name") if key == "value" else None) for key, each in value.items()
        }
    if isinstance(value, list):
        return [masked(each) for each in value]
    return redact(value, name) if isinstance(value, str) else value


def _named(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, text in _variables(value.get("env")):
            sensitive = secrets_masker().should_hide_value_for_key(_HARMLESS.sub("", str(name)))
            if sensitive and isinstance(text, str) and len(text) >= _SHORTEST:
                yield from (text, text.replace("$$", "$"))
        value = list(value.values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from _named(each)


def _variables(env: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(env, Mapping):
        yield from env.items()
    elif isinstance(env, list | tuple):
        yield from ((each.get("name"), each.get("value")) for each in env if isinstance(each, Mapping))
