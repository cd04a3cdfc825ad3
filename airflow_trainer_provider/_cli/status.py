"""`airflow-trainer list` and `describe`."""

import asyncio
import json
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby
from operator import itemgetter
from typing import Annotated

import typer

from airflow_trainer_provider._cli.cluster import (
    Cluster,
    Context,
    Format,
    Kubeconfig,
    Namespace,
    Output,
    log,
    plain,
    print_json,
    print_table,
    short_duration,
)
from airflow_trainer_provider._cli.lookup import JobName, find_job, kind_named
from airflow_trainer_provider._cluster.api import Api, ApiError, ForbiddenError, UnavailableError
from airflow_trainer_provider._cluster.conclusion import conclude
from airflow_trainer_provider._cluster.informers import queue_positions
from airflow_trainer_provider._cluster.inventory import list_jobs, read_snapshots
from airflow_trainer_provider._cluster.jobs import JobRef, read_parts, with_events
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.resources import BY_KIND
from airflow_trainer_provider._cluster.wait_types import Assignment
from airflow_trainer_provider._lifecycle.demand import accelerators_asked
from airflow_trainer_provider._lifecycle.fields import created_at, last_seen_at, namespace_of
from airflow_trainer_provider._lifecycle.kinds import KINDS
from airflow_trainer_provider._lifecycle.pods import Pod, ranked
from airflow_trainer_provider._lifecycle.policy import Judgement, Limits, judge
from airflow_trainer_provider._lifecycle.snapshot import Snapshot, gather
from airflow_trainer_provider._lifecycle.state import JobState, Phase
from airflow_trainer_provider._manifests.names import label_value
from airflow_trainer_provider._objects import DAG_LABEL, Object, dig
from airflow_trainer_provider.exceptions import InvalidInputError

_SHOWN_EVENTS = 20


def list_command(
    queue: Annotated[str | None, typer.Option(help="Only the jobs in this LocalQueue.")] = None,
    kind: Annotated[str | None, typer.Option(help="Only the jobs of this kind.")] = None,
    dag: Annotated[str | None, typer.Option(help="Only the jobs of this DAG.")] = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="The jobs of every namespace.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    output: Output = Format.TEXT,
) -> None:
    """List the jobs of every kind, oldest first, with their accelerators and their Airflow tasks."""
    if all_namespaces and namespace is not None:
        raise InvalidInputError(f"-A lists every namespace, and -n only {namespace!r}. Give one of them.")
    kinds = [kind_named(kind)] if kind else list(KINDS)

    async def read(api: Api, namespace: str) -> tuple[list[Object], float]:
        snapshots = await _find(api, None if all_namespaces else namespace, kinds, dag)
        summaries = [_summary(each, _judge(api, each)) for each in snapshots]
        summaries.sort(key=itemgetter("created_at", "namespace", "name"))
        if not (chosen := [job for job in summaries if queue in (None, job["queue"])]):
            log.info("No jobs found in %s.", "any namespace" if all_namespaces else f"namespace {namespace}")
        return chosen, api.now()

    jobs, now = Cluster(namespace, context, kubeconfig).run(read)
    if output is Format.JSON:
        print_json({"items": jobs})
    elif jobs:
        rows = [_row(job, now) for job in jobs]
        columns = [name for name in rows[0] if all_namespaces or name != "namespace"]
        print_table([[*map(str.upper, columns)], *([*map(row.get, columns)] for row in rows)])


async def _find(api: Api, namespace: str | None, kinds: list[str], dag: str | None) -> list[Snapshot]:
    labels = f"{DAG_LABEL}={label_value(dag)}" if dag else ""
    jobs, forbidden = await list_jobs(api, namespace, kinds, labels=labels)
    if kinds[0] in forbidden and not jobs:
        if namespace:
            raise forbidden[kinds[0]]
        raise ForbiddenError(
            f"This account may not list {BY_KIND[kinds[0]]} across namespaces. Use -n NAMESPACE in place "
            "of -A, or ask the cluster's administrator for a ClusterRole that allows it."
        )
    if forbidden:
        log.info("Left out, as they may not be listed: %s.", ", ".join(sorted(forbidden)))
    # A namespace at a time, as the right to see pods may differ from one to the next.
    groups = groupby(sorted(jobs, key=namespace_of), namespace_of)
    found = await asyncio.gather(*(read_snapshots(api, name, list(group)) for name, group in groups))
    return [snapshot for snapshots in found for snapshot in snapshots]


def _row(job: Object, now: float) -> Object:
    task = job["task"] or {}
    index = task.get("map_index", -1)
    return {key: job[key] for key in ("namespace", "kind", "name", "queue", "phase", "reason")} | {
        "accelerators": job["accelerators_asked"] or None,
        "age": short_duration(now - job["created_at"]),
        "dag": task.get("dag_id"),
        "task": task.get("task_id") if index < 0 else f"{task['task_id']}[{index}]",
    }


def describe(
    job: JobName,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    output: Output = Format.TEXT,
) -> None:
    """Say what a job is doing and why, with its place in the queue, its pods and its events."""

    async def read(api: Api, namespace: str) -> tuple[Object, float]:
        found = await find_job(api, namespace, job)
        snapshot = await with_events(api, gather(found, *await read_parts(api, found)))
        judgement = _judge(api, snapshot)
        facts = _summary(snapshot, judgement)
        if judgement.state.phase is Phase.FAILED:
            looking = Assignment(JobRef.to(found), Limits())
            facts["message"] = (await conclude(api, looking, judgement, snapshot=snapshot)).error
        facts |= {
            "position": await _position(api, judgement.state),
            "pods": [_pod(pod) for pod in ranked(snapshot)],
            "events": [_event(event) for event in sorted(snapshot.events, key=last_seen_at)[-_SHOWN_EVENTS:]],
            "unseen": sorted(snapshot.unseen),
        }
        return facts, judgement.at

    facts, now = Cluster(namespace, context, kubeconfig).run(read)
    if output is Format.JSON:
        print_json(facts)
    else:
        _print_description(facts, now)


def _judge(api: Api, snapshot: Snapshot) -> Judgement:
    return judge(snapshot, None, Limits(), api.now())


def _summary(snapshot: Snapshot, judgement: Judgement) -> Object:
    claim = Claim.of(snapshot.job)
    task = ("dag_id", "run_id", "task_id", "map_index", "try_number")
    return judgement.state.to_dict() | {
        "accelerators_asked": accelerators_asked(judgement.state, snapshot),
        "created_at": created_at(snapshot.job),
        "queued_seconds": round(judgement.history.queued_seconds(judgement.at), 1),
        "run_seconds": round(judgement.history.run_seconds(judgement.at), 1),
        "task": claim and {key: asdict(claim)[key] for key in task},
    }


async def _position(api: Api, state: JobState) -> int | None:
    if state.phase is Phase.QUEUED and state.queue and state.workload:
        with suppress(ApiError, UnavailableError):
            return (await queue_positions(api, state.namespace, state.queue)).get(state.workload)
    return None


def _pod(pod: Pod) -> Object:
    containers = pod.init_containers + pod.containers
    states = [state for container in containers for state in container.get("state", {}).values()]
    faults = [state["reason"] for state in states if state.get("reason") not in (None, "Completed")]
    return {
        "name": pod.name,
        "rank": pod.rank,
        "status": "Terminating" if dig(pod.obj, "metadata", "deletionTimestamp") else (*faults, pod.phase)[0],
        "restarts": sum(container.get("restartCount", 0) for container in containers),
        "node": dig(pod.obj, "spec", "nodeName"),
    }


def _event(event: Object) -> Object:
    about = event["involvedObject"]
    return {
        "at": last_seen_at(event),
        "reason": event.get("reason"),
        "object": f"{about.get('kind', '').lower()}/{about.get('name')}",
        "message": event.get("message"),
    }


def _print_description(job: Object, now: float) -> None:
    typer.echo("\n".join(map(plain, job["message"].splitlines())) + "\n")
    task = job["task"]
    facts = {
        "Phase": job["phase"],
        "Reason": job["reason"],
        "Blocked": job["blocked"] and "yes, if it stays like this",
        "Queue": job["queue"],
        "Position": job["position"],
        "Accelerators": job["accelerators_asked"],
        "Queued for": job["queue"] and short_duration(job["queued_seconds"]),
        "Ran for": job["run_seconds"] and short_duration(job["run_seconds"]),
        "Evictions": job["evictions"],
        "Task": task and "{dag_id}.{task_id} of {run_id}, try {try_number}".format_map(task),
        "Outputs": job["outputs"] and json.dumps(job["outputs"]),
        "Cannot see": ", ".join(job["unseen"]),
    }
    print_table([f"{key}:", value] for key, value in facts.items() if value)
    events = [{"age": short_duration(now - event["at"])} | event for event in job["events"]]
    for title, rows in (("Pods", job["pods"]), ("Events", events)):
        if rows:
            typer.echo(f"\n{title}:")
            columns = [key for key in rows[0] if key != "at"]
            print_table([[*map(str.upper, columns)], *([*map(row.get, columns)] for row in rows)], "  ")
