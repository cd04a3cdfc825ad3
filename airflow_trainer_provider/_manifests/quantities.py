"""Kubernetes quantities, and the resources of a container."""

import re
from decimal import Decimal

from airflow_trainer_provider._objects import Object, is_accelerator

_QUANTITY = re.compile(
    r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2}|[KMGTPE]i|[numkMGTPE])?"
)
_FACTORS = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("num kMGTPE", start=-3)},
    **{f"{suffix}i": Decimal(1024) ** power for power, suffix in enumerate("KMGTPE", start=1)},
}


def parse(text: object) -> Decimal | None:
    match = _QUANTITY.fullmatch(str(text))
    if not match:
        return None
    return Decimal(match[1]) * _FACTORS[match[2]] if match[2] in _FACTORS else Decimal(match[0])


def amount(text: object) -> Decimal:
    return parse(text) or Decimal(0)


def is_extended(name: str) -> bool:
    """Whether Kubernetes wants a whole number of it, with the request equal to the limit."""
    return "/" in name and "kubernetes.io/" not in name


def requested(resources: Object) -> dict[str, Decimal]:
    named = resources.get("limits", {}) | resources.get("requests", {})
    return {name: amount(value) for name, value in named.items()}


def accelerators(resources: Object) -> int:
    """How many devices of any vendor these resources hold."""
    return int(sum(count for name, count in requested(resources).items() if is_accelerator(name)))


def complete(base: Object, wanted: Object) -> Object:
    """`wanted` laid over `base`, with a bound inherited from `base` moved where it would contradict `wanted`."""
    requests = base.get("requests", {}) | wanted.get("requests", {})
    limits = base.get("limits", {}) | wanted.get("limits", {})
    for name in wanted.get("requests", {}).keys() - wanted.get("limits", {}).keys():
        if is_extended(name) or (name in limits and amount(limits[name]) < amount(requests[name])):
            limits[name] = requests[name]
    for name in (wanted.get("limits", {}).keys() - wanted.get("requests", {}).keys()) & requests.keys():
        if is_extended(name) or amount(limits[name]) < amount(requests[name]):
            requests[name] = limits[name]
    merged = (
        base | wanted | {"requests": dict(sorted(requests.items())), "limits": dict(sorted(limits.items()))}
    )
    return {key: value for key, value in merged.items() if value}
