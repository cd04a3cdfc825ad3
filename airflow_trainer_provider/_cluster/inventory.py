"""Finds the jobs in a namespace, whoever made them."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from airflow_trainer_provider._cluster.api import HIDDEN, Api, ForbiddenError, NotServedError, list_all
from airflow_trainer_provider._cluster.jobs import sources_of
from airflow_trainer_provider._cluster.resources import BY_KIND, Resource
from airflow_trainer_provider._lifecycle.kinds import KINDS
from airflow_trainer_provider._lifecycle.snapshot import Snapshot, gather, slim
from airflow_trainer_provider._objects import Object, dig, labels_of, name_of


async def list_jobs(
    api: Api, namespace: str | None, kinds: Iterable[str] = KINDS, *, labels: str = "", fields: str = ""
) -> tuple[list[Object], dict[str, ForbiddenError]]:
    """The jobs that are no part of another, and the kinds that are installed but may not be listed.

    A `namespace` of None means all of them.
    """
    forbidden: dict[str, ForbiddenError] = {}

    async def read(kind: str) -> list[Object]:
        resource = replace(BY_KIND[kind], namespaced=namespace is not None)
        with suppress(NotServedError):
            try:
                return await list_all(api, resource, namespace or "", labels=labels, fields=fields)
            except ForbiddenError as error:
                # Permissions are checked first, so a kind that is not installed is forbidden too.
                await api.read(f"/apis/{resource.group}/{resource.versions[0]}")
                forbidden[kind] = error
        return []

    found = await asyncio.gather(*map(read, kinds))
    return [job for jobs in found for job in jobs if not _is_part(job)], forbidden


def _is_part(job: Object) -> bool:
    return any(owner["kind"] in KINDS for owner in dig(job, "metadata", "ownerReferences", default=()))


async def read_snapshots(api: Api, namespace: str, jobs: Sequence[Object]) -> list[Snapshot]:
    """Takes one list for each sort of part, however many jobs there are."""
    parts: dict[tuple[Resource, str, str], list[Object]] = defaultdict(list)
    unseen: set[str] = set()

    async def read(resource: Resource, label: str) -> None:
        try:
            async for page, _ in api.pages(resource, namespace, labels=label):
                for obj in page:
                    parts[resource, label, labels_of(obj)[label] if label else name_of(obj)].append(slim(obj))
        except HIDDEN:
            unseen.add(resource.kind)

    sorts = {(source.resource, source.label) for job in jobs for source in sources_of(job)}
    await asyncio.gather(*(read(*sort) for sort in sorts))
    return [
        gather(job, [obj for source in sources_of(job) for obj in parts[source]], frozenset(unseen))
        for job in jobs
    ]
