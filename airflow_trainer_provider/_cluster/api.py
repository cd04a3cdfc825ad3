"""The few verbs that everything else is built on. A cluster and the local backend both provide them."""

from collections.abc import AsyncGenerator, Mapping
from typing import Protocol

from airflow_trainer_provider._cluster.resources import Resource
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider.exceptions import TrainerError


class ApiError(TrainerError):
    """The API server answered, and the answer was no."""


class NotFoundError(ApiError):
    """No such object."""


class NotServedError(ApiError):
    """No such kind of object, or no such verb on it."""


class ForbiddenError(ApiError):
    """These credentials may not do that."""


class ConflictError(ApiError):
    """The name is taken, or a precondition does not hold."""


class RejectedError(ApiError):
    """The request is invalid, or an admission webhook denied it."""


class QuotaFullError(RejectedError):
    """A ResourceQuota has no room for the object until another is deleted."""


class ExpiredError(ApiError):
    """The resource version is too old to continue from."""


class UnavailableError(TrainerError):
    """No usable answer came, and asking again may bring one."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnauthorizedError(UnavailableError):
    """One side does not trust the other. A call fails at once, but a waiter outlasts it."""


HIDDEN = (ForbiddenError, NotServedError)  # Either way we cannot see it, which is not the same as missing.


class Api(Protocol):
    """Selectors are Kubernetes' own strings. Cluster-scoped resources ignore `namespace`."""

    def now(self) -> float:
        """The time by the clock that stamps the objects. It is right once any request has been answered."""

    async def default_namespace(self) -> str: ...

    async def read(self, path: str) -> Object:
        """GET a path that is not a stored object, such as an OpenAPI document."""

    async def get(self, resource: Resource, namespace: str, name: str) -> Object | None: ...

    def pages(
        self, resource: Resource, namespace: str, *, labels: str = "", fields: str = ""
    ) -> AsyncGenerator[tuple[list[Object], str], None]:
        """List objects a page at a time, each page with the list's resource version."""

    def watch(
        self, resource: Resource, namespace: str, *, since: str, labels: str = ""
    ) -> AsyncGenerator[tuple[str, Object], None]:
        """Yield (event type, object) until the server ends the watch."""

    async def create(
        self, resource: Resource, namespace: str, obj: Object, *, dry_run: bool = False
    ) -> Object:
        """Create strictly: an unknown field is an error."""

    async def patch(self, resource: Resource, namespace: str, name: str, changes: Object) -> Object:
        """Apply a JSON merge patch. `metadata.uid` and `metadata.resourceVersion` in it are preconditions."""

    async def delete(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        *,
        preconditions: Mapping[str, str] | None = None,
        force: bool = False,
    ) -> None:
        """Delete an object and, in the background, what it owns. One that is already gone is no error.

        With `force` a pod is gone at once, whether or not its node has stopped it.
        """

    async def evict(self, namespace: str, pod: str, *, uid: str, grace_seconds: int) -> None:
        """Stop a pod as draining its node would."""

    def log(
        self,
        namespace: str,
        pod: str,
        container: str,
        *,
        follow: bool = False,
        since: str | None = None,
        tail: int | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """Yield chunks of a log whose lines each start with an RFC 3339 time and a space."""

    async def close(self) -> None: ...


async def list_all(
    api: Api, resource: Resource, namespace: str, *, labels: str = "", fields: str = ""
) -> list[Object]:
    pages = api.pages(resource, namespace, labels=labels, fields=fields)
    return [obj async for page, _ in pages for obj in page]


async def served_version(api: Api, resource: Resource) -> str:
    """The most preferred version of `resource` that the cluster serves."""
    try:
        served = {entry["version"] for entry in (await api.read(f"/apis/{resource.group}"))["versions"]}
    except NotServedError:
        served = set()
    for version in resource.versions:
        if version in served:
            return version
    raise not_installed(resource)


def not_installed(resource: Resource) -> NotServedError:
    return NotServedError(
        f"The cluster does not serve {resource}. Install the controller for {resource.kind}."
    )
