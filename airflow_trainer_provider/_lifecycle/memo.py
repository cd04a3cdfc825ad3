"""Most changes to a job's pods are to their statuses, and leave who they are as it was."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from airflow_trainer_provider._objects import Object, dig

T = TypeVar("T")

_IDENTITY = "uid", "name", "namespace", "creationTimestamp", "labels", "ownerReferences"


class Memo(Generic[T]):
    """One result that depends only on the identities of some objects, in their order, and on a context."""

    def __init__(self) -> None:
        self._last: tuple[Sequence[Object], object, T] | None = None

    def get(self, objects: Sequence[Object], context: object, work: Callable[[], T]) -> T:
        if self._last and self._last[1] == context and _are_the_same(self._last[0], objects):
            result = self._last[2]
        else:
            result = work()
        self._last = objects, context, result
        return result


def _are_the_same(before: Sequence[Object], now: Sequence[Object]) -> bool:
    return len(before) == len(now) and all(
        dig(old, "metadata", key) == dig(new, "metadata", key)
        for old, new in zip(before, now, strict=True)
        if old is not new
        for key in _IDENTITY
    )
