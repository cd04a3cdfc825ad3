"""`airflow-trainer delete`, `gc` and `doctor`."""

import configparser
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from airflow_trainer_provider._cli.cluster import (
    Cluster,
    Context,
    Format,
    Kubeconfig,
    Namespace,
    Output,
    log,
    print_json,
    print_table,
)
from airflow_trainer_provider._cli.lookup import NoSuchJobError, find_job
from airflow_trainer_provider._cluster.api import Api, list_all
from airflow_trainer_provider._cluster.garbage import Garbage, find_garbage, remove
from airflow_trainer_provider._cluster.jobs import JobRef, read_parts
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.resources import PODS
from airflow_trainer_provider._cluster.stopping import delete_job, wait_for_parts
from airflow_trainer_provider._lifecycle.fields import is_deleting, namespace_of
from airflow_trainer_provider._lifecycle.kinds import KINDS
from airflow_trainer_provider._objects import Object, labels_of, name_of
from airflow_trainer_provider.exceptions import InvalidInputError

if TYPE_CHECKING:
    from airflow_trainer_provider._cluster.client import KubernetesApi

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def delete(
    jobs: Annotated[list[str], typer.Argument(metavar="JOB...", help="NAME, or KIND/NAME.")],
    force: Annotated[
        bool, typer.Option("--force", help="Remove the pods at once, with no time to save a checkpoint.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Delete jobs, and wait until their pods are gone."""

    async def run(api: "KubernetesApi", namespace: str) -> None:
        found, left_behind = [], []
        for name in jobs:
            try:
                found.append(await find_job(api, namespace, name))
            except NoSuchJobError:
                # Force is mostly wanted after a plain deletion has hung.
                if not force or not (pods := await _stuck_pods(api, namespace, name.rpartition("/")[2])):
                    raise
                left_behind += pods
        await _remove_pods(api, left_behind)
        for job in found:
            await delete_job(api, JobRef.to(job))
            typer.echo(f"{job['kind'].lower()}/{name_of(job)} deleted")
            if (claim := Claim.of(job)) and not claim.outlives_task and not KINDS[job["kind"]].ending(job):
                log.info("Task %s.%s will fail, and may retry with a new job.", claim.dag_id, claim.task_id)
        for job in found:
            if force:
                await _remove_pods(api, (await read_parts(api, job))[0])
            await wait_for_parts(api, job)

    Cluster(namespace, context, kubeconfig).run(run)


async def _stuck_pods(api: Api, namespace: str, job: str) -> list[Object]:
    def belongs(pod: Object) -> bool:
        labels = labels_of(pod)
        return any(
            kind.job_name(label, labels[label]) == job
            for kind in KINDS.values()
            for label in kind.pod_labels
            if label in labels
        )

    return [pod for pod in await list_all(api, PODS, namespace) if is_deleting(pod) and belongs(pod)]


async def _remove_pods(api: "KubernetesApi", parts: list[Object]) -> None:
    for part in parts:
        if part["kind"] == PODS.kind:
            await api.delete(PODS, namespace_of(part), name_of(part), force=True)
            typer.echo(f"pod/{name_of(part)} force deleted")


def gc(
    really: Annotated[
        bool, typer.Option("--delete", help="Delete them. Without it, only list them.")
    ] = False,
    older_than: Annotated[str, typer.Option(metavar="7d", help="How long a finished job is kept.")] = "7d",
    cluster_runtimes: Annotated[
        bool, typer.Option("--cluster-runtimes", help="Collect ClusterTrainingRuntimes too.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    output: Output = Format.TEXT,
) -> None:
    """Find our old finished jobs, and our runtimes and ConfigMaps that nothing has used for a day."""
    if not (age := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", older_than)):
        raise InvalidInputError(f"--older-than is {older_than!r}. Give a number and a unit: 90m, 12h or 7d.")

    async def run(api: Api, namespace: str) -> list[Garbage]:
        seconds, collected = float(age[1]) * _SECONDS_IN[age[2]], []
        for garbage in await find_garbage(api, namespace, seconds, cluster_runtimes=cluster_runtimes):
            if really and not await remove(api, garbage):
                log.info("Passed over %s, as it has just changed.", garbage)
                continue
            collected.append(garbage)
            if output is Format.TEXT:
                typer.echo(f"{'Deleted' if really else 'Would delete'} {garbage}")
        if not collected:
            log.info("Nothing to collect in namespace %s.", namespace)
        elif not really:
            log.info("Nothing was deleted. Add --delete to do it.")
        return collected

    collected = Cluster(namespace, context, kubeconfig).run(run)
    if output is Format.JSON:
        print_json({"deleted": really, "objects": [garbage.to_dict() for garbage in collected]})


def doctor(
    queue: Annotated[
        str | None,
        typer.Option(help="Airflow's default queue. Without it, this machine's Airflow settings are read."),
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    output: Output = Format.TEXT,
) -> None:
    """Check the controllers, runtimes, queues and permissions. Exits 1 if there is a problem."""
    from airflow_trainer_provider._cluster.doctor import examine
    from airflow_trainer_provider._manifests.options import one_queue

    if queue is None:
        queue = one_queue(_airflow_setting("queue_name"), "[trainer] queue_name")
    examining = partial(examine, default_queue=one_queue(queue, "--queue"))
    checks = Cluster(namespace, context, kubeconfig).run(examining)
    if output is Format.JSON:
        print_json({"checks": [check._asdict() for check in checks]})
    else:
        print_table([check.status, check.subject, check.message] for check in checks)
    if any(check.status == "problem" for check in checks):
        raise typer.Exit(1)


def _airflow_setting(name: str) -> str:
    """An option of `[trainer]`, from where Airflow looks. Importing Airflow would write to its home."""
    if (value := os.environ.get(f"AIRFLOW__TRAINER__{name.upper()}")) is not None:
        return value
    file = os.environ.get("AIRFLOW_CONFIG") or Path(
        os.environ.get("AIRFLOW_HOME", "~/airflow"), "airflow.cfg"
    )
    settings = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeError):
        settings.read(Path(file).expanduser())
    return settings.get("trainer", name, fallback="")
