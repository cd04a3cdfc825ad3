"""Whether a cluster, and these credentials, are fit to run jobs."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Literal, NamedTuple

from airflow_trainer_provider._cluster.api import (
    HIDDEN,
    Api,
    NotFoundError,
    NotServedError,
    UnavailableError,
    list_all,
    served_version,
)
from airflow_trainer_provider._cluster.informers import queue_positions
from airflow_trainer_provider._cluster.permissions import LEAST, ROLES, Permission, Role
from airflow_trainer_provider._cluster.resources import (
    CLUSTER_RUNTIMES,
    JOBSETS,
    LOCAL_QUEUES,
    PYTORCHJOBS,
    RAYJOBS,
    RUNTIMES,
    TRAINJOBS,
    WORKLOADS,
    Resource,
)
from airflow_trainer_provider._lifecycle.fields import condition, quote
from airflow_trainer_provider._manifests import checks
from airflow_trainer_provider._manifests.dialects import Dialect, detect_dialect
from airflow_trainer_provider._objects import dig, name_of
from airflow_trainer_provider.exceptions import InvalidInputError

Release = tuple[int, int, int]

_DEPLOYMENTS = Resource("Deployment", "deployments", "apps", ("v1",), namespaced=False)  # In every namespace.
_REVIEWS = Resource(
    "SelfSubjectAccessReview", "selfsubjectaccessreviews", "authorization.k8s.io", ("v1",), namespaced=False
)
_KUEUES_DEFAULT = "default"  # Kueue itself puts a job that names no queue in the LocalQueue of this name.
_IMAGE = re.compile(r"/(trainer-controller-manager|jobset|kueue):v?(\d+)\.(\d+)\.(\d+)")
# Each Kueue writes to a TrainJob in one dialect: the first release that speaks it, and the first that does not.
_KUEUE_FOR: dict[Dialect, tuple[Release, Release | None, str]] = {
    Dialect.V2_0: ((0, 14, 0), (0, 14, 5), "0.14.0 to 0.14.4"),
    Dialect.V2_1: ((0, 14, 5), (0, 17, 0), "0.14.5 to 0.16"),
    Dialect.V2_2: ((0, 17, 0), (0, 20, 0), "0.17 to 0.19"),
    Dialect.V2_3: ((0, 20, 0), None, "0.20 or newer"),
}


class Check(NamedTuple):
    subject: str
    status: Literal["ok", "note", "warning", "problem"]
    message: str


async def examine(api: Api, namespace: str, default_queue: str = "") -> list[Check]:
    server = Check("Kubernetes", "ok", (await api.read("/version"))["gitVersion"])
    sections = (
        _controllers(api),
        _runtimes(api, namespace),
        _queues(api, namespace),
        _default_queue(api, namespace, default_queue),
        _roles(api, namespace),
    )
    return [server, *[check for section in sections async for check in section]]


def compatibility(dialect: Dialect, kueue: Release | None, kueue_api: str) -> Check:
    first, beyond, span = _KUEUE_FOR[dialect]
    needs = f"Trainer {dialect} needs Kueue {span}"
    if kueue:
        fits = first <= kueue and (beyond is None or kueue < beyond)
    elif (kueue_api == "v1beta1" and first >= (0, 15, 0)) or (kueue_api != "v1beta1" and dialect == "2.0"):
        fits = False  # v1beta2 came with Kueue 0.15.
    else:
        return Check("Together", "note", f"{needs}. Kueue's release cannot be told from here, so check it.")
    if fits:
        return Check("Together", "ok", f"{needs}, and has it.")
    return Check(
        "Together", "problem", f"{needs}, or an admitted TrainJob may never start. Upgrade the older."
    )


async def _controllers(api: Api) -> AsyncIterator[Check]:
    releases = await _releases(api)

    def installed(subject: str, image: str, served: str) -> Check:
        release = ".".join(map(str, releases[image])) if image in releases else "release unknown"
        return Check(subject, "ok", f"{release}, {served}")

    dialect = None
    if not await _version(api, TRAINJOBS):
        yield Check("Trainer", "problem", "is not installed. Install Kubeflow Trainer 2.0 to 2.3.")
    else:
        try:
            schema = await api.read(f"/openapi/v3/apis/{TRAINJOBS.group}/{TRAINJOBS.versions[0]}")
            dialect = detect_dialect(schema)
            yield installed("Trainer", "trainer-controller-manager", f"schema of {dialect}")
        except InvalidInputError as error:
            yield Check("Trainer", "problem", str(error))
        except HIDDEN as error:
            yield Check("Trainer", "note", f"is installed, but its schema cannot be read: {error}")
    if version := await _version(api, JOBSETS):
        yield installed("JobSet", "jobset", f"API {version}")
    else:
        yield Check("JobSet", "problem", "is not installed, and no TrainJob starts without it. Install it.")
    if version := await _version(api, WORKLOADS):
        yield installed("Kueue", "kueue", f"API {version}")
        if dialect:
            yield compatibility(dialect, releases.get("kueue"), version)
    else:
        yield Check("Kueue", "note", "is not installed, so jobs start at once whatever queue they name.")
    others = {"Training Operator": PYTORCHJOBS, "KubeRay": RAYJOBS}
    for subject, resource in others.items():
        if version := await _version(api, resource):
            yield Check(subject, "ok", f"API {version}")


async def _version(api: Api, resource: Resource) -> str | None:
    with suppress(NotServedError):
        version = await served_version(api, resource)
        # Other Kubeflow projects share the group kubeflow.org.
        served = (await api.read(f"/apis/{resource.group}/{version}"))["resources"]
        return version if any(each["name"] == resource.plural for each in served) else None
    return None


async def _releases(api: Api) -> dict[str, Release]:
    """By image name. Only a controller's image says which release it is."""
    with suppress(*HIDDEN):
        return {
            found[1]: (int(found[2]), int(found[3]), int(found[4]))
            async for page, _ in api.pages(_DEPLOYMENTS, "")
            for deployment in page
            for container in deployment["spec"]["template"]["spec"]["containers"]
            if (found := _IMAGE.search(container.get("image", "")))
        }
    return {}


async def _runtimes(api: Api, namespace: str) -> AsyncIterator[Check]:
    for resource in (RUNTIMES, CLUSTER_RUNTIMES):
        try:
            runtimes = await list_all(api, resource, namespace)
        except HIDDEN as error:
            yield Check(resource.kind, "note", f"cannot be listed: {error}")
            continue
        if not runtimes:
            yield Check(resource.kind, "ok", "none")
        for runtime in runtimes:
            if findings := checks.check(runtime):
                yield Check(resource.kind, "note", f"{name_of(runtime)}: {findings[0]}")
            else:
                yield Check(resource.kind, "ok", name_of(runtime))


async def _queues(api: Api, namespace: str) -> AsyncIterator[Check]:
    try:
        queues = await list_all(api, LOCAL_QUEUES, namespace)
    except HIDDEN as error:
        yield Check("LocalQueue", "note", f"cannot be listed: {error}")
        return
    if not queues:
        yield Check("LocalQueue", "note", f"none in {namespace}. Create one with KueueQueueOperator.")
    for queue in queues:
        title = f"{name_of(queue)} on ClusterQueue {queue['spec']['clusterQueue']}"
        if condition(queue, "Active"):
            admitted, pending = (
                dig(queue, "status", f"{n}Workloads", default=0) for n in ("admitted", "pending")
            )
            yield Check("LocalQueue", "ok", f"{title}: {admitted} admitted, {pending} pending")
        else:
            why = quote(condition(queue, "Active", "False").get("message")) or "Kueue has not looked at it"
            yield Check("LocalQueue", "problem", f"{title} admits nothing: {why}.")


async def _default_queue(api: Api, namespace: str, queue: str) -> AsyncIterator[Check]:
    if not await _version(api, WORKLOADS):
        return
    name = queue or _KUEUES_DEFAULT
    exists, where = await _has_queue(api, namespace, name), f'jobs that name no queue go to "{name}"'
    if exists:
        yield Check("Default queue", "ok", where)
    elif not queue:
        yield Check(
            "Default queue",
            "warning",
            "none, so jobs that name no queue, as the shipped DAGs do, bypass Kueue and its quotas. "
            "Set [trainer] queue_name in Airflow. If it is set there, pass it as --queue.",
        )
    elif exists is None:
        yield Check("Default queue", "note", f"{where}. Whether that exists cannot be told from here.")
    else:
        fix = "Create it, or correct [trainer] queue_name."
        yield Check("Default queue", "problem", f"{where}, which is no LocalQueue in {namespace}. {fix}")


async def _has_queue(api: Api, namespace: str, name: str) -> bool | None:
    with suppress(*HIDDEN):
        return await api.get(LOCAL_QUEUES, namespace, name) is not None
    try:  # The least role may not read a queue, but it may ask who waits in one.
        await queue_positions(api, namespace, name)
    except NotFoundError:
        return False
    except (*HIDDEN, UnavailableError):
        return None
    return True


async def _roles(api: Api, namespace: str) -> AsyncIterator[Check]:
    async def allowed(role: Role, permission: Permission) -> bool:
        resource, _, subresource = permission.resource.partition("/")
        attributes = permission._asdict() | {"resource": resource, "subresource": subresource}
        attributes["namespace"] = namespace if role.kind == "Role" else ""
        review = await api.create(_REVIEWS, "", {"spec": {"resourceAttributes": attributes}})
        return bool(review["status"]["allowed"])

    for role in ROLES:
        answers = await asyncio.gather(*(allowed(role, permission) for permission in role.permissions))
        missing = [str(each) for each, may in zip(role.permissions, answers, strict=True) if not may]
        if not missing:
            yield Check("Permissions", "ok", f"may {role.purpose}")
            continue
        lacks = "all of it" if not any(answers) else ", ".join(missing)
        message = f"to {role.purpose}, bind the {role} from docker/rbac.yaml. Missing: {lacks}."
        yield Check("Permissions", "problem" if role is LEAST else "note", message)
