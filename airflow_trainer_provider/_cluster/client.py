"""The `Api` of a real cluster."""

import asyncio
import json
import math
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from urllib.parse import quote

from airflow_trainer_provider._cluster.api import NotFoundError, NotServedError, not_installed, served_version
from airflow_trainer_provider._cluster.refusals import status_error
from airflow_trainer_provider._cluster.resources import PODS, Resource
from airflow_trainer_provider._cluster.transport import Loader, Request, Transport
from airflow_trainer_provider._objects import Object

_PAGE_SIZE = 100  # Decoding a page must not hold up the event loop.
_FEW_LINES, _LOG_SLICE = 1024, 8192  # Bytes.
_WRITE = {"fieldManager": "airflow-trainer", "fieldValidation": "Strict"}


class KubernetesApi:
    """A watch lasts `watch_seconds`, which bounds how long a dead one goes unnoticed."""

    def __init__(self, load: Loader, *, watch_seconds: int = 90) -> None:
        self._transport = Transport(load)
        self._watch_seconds = watch_seconds
        self._versions: dict[Resource, str] = {}
        self._backlogs = asyncio.Lock()

    async def close(self) -> None:
        await self._transport.close()

    def now(self) -> float:
        return self._transport.clock.now()

    async def default_namespace(self) -> str:
        return (await self._transport.credentials(grace=math.inf)).namespace

    async def read(self, path: str) -> Object:
        return await self._transport.call(Request("GET", path))

    async def get(self, resource: Resource, namespace: str, name: str) -> Object | None:
        with suppress(NotFoundError):
            return await self._call("GET", resource, namespace, name)
        return None

    async def pages(
        self, resource: Resource, namespace: str, *, labels: str = "", fields: str = ""
    ) -> AsyncGenerator[tuple[list[Object], str], None]:
        query = {"labelSelector": labels, "fieldSelector": fields, "limit": str(_PAGE_SIZE)}
        while True:
            page = await self._call("GET", resource, namespace, query=query)
            # The items of built-in lists do not say what they are.
            identity = {"apiVersion": page["apiVersion"], "kind": resource.kind}
            yield [identity | item for item in page["items"] or ()], page["metadata"]["resourceVersion"]
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def watch(
        self, resource: Resource, namespace: str, *, since: str, labels: str = ""
    ) -> AsyncGenerator[tuple[str, Object], None]:
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "labelSelector": labels,
            "resourceVersion": since,
            "timeoutSeconds": str(self._watch_seconds),
        }
        path = await self._path(resource, namespace)
        request = Request("GET", path, query, timeout=self._watch_seconds * 1.1 + 2)
        unfinished = b""
        async with aclosing(self._transport.stream(request)) as chunks:
            async for chunk in chunks:
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "ERROR":
                        raise status_error(event["object"])
                    yield event["type"], event["object"]

    async def create(
        self, resource: Resource, namespace: str, obj: Object, *, dry_run: bool = False
    ) -> Object:
        query = _WRITE | ({"dryRun": "All"} if dry_run else {})
        return await self._call("POST", resource, namespace, query=query, body=obj)

    async def patch(self, resource: Resource, namespace: str, name: str, changes: Object) -> Object:
        return await self._call("PATCH", resource, namespace, name, query=_WRITE, body=changes)

    async def delete(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        *,
        preconditions: Mapping[str, str] | None = None,
        force: bool = False,
    ) -> None:
        options: Object = {"propagationPolicy": "Background", "preconditions": dict(preconditions or {})}
        if force:
            options["gracePeriodSeconds"] = 0
        with suppress(NotFoundError):
            await self._call("DELETE", resource, namespace, name, body=options)

    async def evict(self, namespace: str, pod: str, *, uid: str, grace_seconds: int) -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod},
            "deleteOptions": {"gracePeriodSeconds": grace_seconds, "preconditions": {"uid": uid}},
        }
        path = await self._path(PODS, namespace, pod)
        await self._transport.call(Request("POST", f"{path}/eviction", {}, eviction))

    async def log(
        self,
        namespace: str,
        pod: str,
        container: str,
        *,
        follow: bool = False,
        since: str | None = None,
        tail: int | None = None,
    ) -> AsyncGenerator[bytes, None]:
        query = {"container": container, "timestamps": "true", "follow": str(follow).lower()}
        if since:
            query["sinceTime"] = since
        if tail:
            query["tailLines"] = str(tail)
        request = Request("GET", await self._path(PODS, namespace, pod) + "/log", query, timeout=120)
        async with aclosing(self._transport.stream(request)) as chunks:
            async for chunk in chunks:
                for start in range(0, len(chunk), _LOG_SLICE):
                    if len(chunk) > _FEW_LINES:
                        # After a restart every job has a backlog, and a slice of each at once would stall the loop.
                        async with self._backlogs:
                            await asyncio.sleep(0)
                    yield chunk[start : start + _LOG_SLICE]

    async def _call(
        self,
        method: str,
        resource: Resource,
        namespace: str,
        name: str = "",
        *,
        query: Mapping[str, str] | None = None,
        body: Object | None = None,
    ) -> Object:
        path = await self._path(resource, namespace, name)
        try:
            return await self._transport.call(Request(method, path, query or {}, body))
        except NotServedError:
            self._versions.pop(resource, None)  # An upgrade may have retired the version.
            raise not_installed(resource) from None

    async def _path(self, resource: Resource, namespace: str, name: str = "") -> str:
        parts = ["apis", resource.group] if resource.group else ["api"]
        parts.append(await self._version(resource))
        if resource.namespaced:
            parts += ["namespaces", namespace]
        parts += [resource.plural, name] if name else [resource.plural]
        return "".join("/" + quote(part, safe="") for part in parts)

    async def _version(self, resource: Resource) -> str:
        if len(resource.versions) == 1:
            return resource.versions[0]
        if resource not in self._versions:
            self._versions[resource] = await served_version(self, resource)
        return self._versions[resource]
