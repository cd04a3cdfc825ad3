"""Starts each TrainJob's supervisor, and puts the store in order after one has ended, however it did.

A supervisor holds the lock on its charter, a file with its job and runtime, for as long as it lives.
"""

import fcntl
import json
import math
import shutil
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow_trainer_provider._cluster.resources import PODS
from airflow_trainer_provider._local.cache import is_locked
from airflow_trainer_provider._local.host import now
from airflow_trainer_provider._local.pod_status import PodStatus, grace_period, is_finished
from airflow_trainer_provider._local.store import StateStore
from airflow_trainer_provider._objects import Object, dig, labels_of


def charter_of(store: StateStore, job: Object) -> Path:
    return store.private / "supervisors" / f"{job['metadata']['uid']}.json"


def start(store: StateStore, job: Object, runtime: Object) -> Object:
    """Store a new job, with a supervisor that outlives this process."""
    charter = charter_of(store, job)
    charter.parent.mkdir(exist_ok=True)
    with charter.open("w") as file, charter.with_suffix(".log").open("w") as log:
        fcntl.flock(file, fcntl.LOCK_EX)
        json.dump({"job": job, "runtime": runtime}, file)
        file.flush()
        job = store.put(job)
        supervisor = [sys.executable, "-P", "-m", "airflow_trainer_provider._local.supervisor"]
        # Through a shell that exits at once, so that whoever kills our children does not find it.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *supervisor, store.home, charter],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[file.fileno()],
            start_new_session=True,
            check=True,
        )
    return job


def settle_abandoned(store: StateStore) -> None:
    for charter in (store.private / "supervisors").glob("*.json"):
        if _is_abandoned(charter):
            with store.changing():
                if _is_abandoned(charter):  # It may only have been new, or another reader came first.
                    with suppress(json.JSONDecodeError):  # Cut short before its job was stored.
                        settle(store, json.loads(charter.read_text())["job"])
                    charter.unlink(missing_ok=True)


def settle(store: StateStore, job: Object) -> None:
    """Nothing runs for this job any more: make the store say so."""
    charter = charter_of(store, job)
    log = charter.with_suffix(".log")
    if (current := store.latest(job)) is None:
        store.remove_dependents(job)
    elif not has_ended(current):
        message = (
            "The process that ran this job on the local backend was killed or crashed, or the machine "
            f"restarted. Run the job again. That process's log is {log}"
        )
        for pod in store.all(PODS, job["metadata"]["namespace"]):
            if labels_of(pod)["jobset.sigs.k8s.io/jobset-uid"] == job["metadata"]["uid"] and not is_finished(
                pod
            ):
                status = PodStatus(pod)
                status.finish(json.dumps({"format": 1, "error": message}))  # As a pod reports its own.
                store.put(pod | {"status": status.render()})
                shutil.rmtree(store.pod_folder(pod) / "scratch", ignore_errors=True)
        store.put(with_condition(current, "Failed", "SupervisorLost", message))
        charter.unlink(missing_ok=True)
        return
    log.unlink(missing_ok=True)
    charter.unlink(missing_ok=True)


def has_ended(job: Object) -> bool:
    return any(one["type"] in ("Complete", "Failed") for one in dig(job, "status", "conditions", default=[]))


def with_condition(job: Object, kind: str, reason: str, message: str, *, holds: bool = True) -> Object:
    others = [one for one in dig(job, "status", "conditions", default=[]) if one["type"] != kind]
    new = {
        "type": kind,
        "status": str(holds),
        "reason": reason,
        "message": message,
        "lastTransitionTime": now(),
    }
    return job | {"status": job.get("status", {}) | {"conditions": [*others, new]}}


def terminating(pod: Object, within: int | None = None) -> Object:
    """The pod, marked for its supervisor to stop. A later call can only shorten its grace."""
    grace = grace_period(pod) if within is None else within
    if dig(pod, "metadata", "deletionGracePeriodSeconds", default=math.inf) <= grace:
        return pod
    deadline = (datetime.now(UTC) + timedelta(seconds=grace)).strftime("%Y-%m-%dT%H:%M:%SZ")
    return pod | {
        "metadata": pod["metadata"] | {"deletionTimestamp": deadline, "deletionGracePeriodSeconds": grace}
    }


def _is_abandoned(charter: Path) -> bool:
    with suppress(FileNotFoundError), charter.open("rb") as file:
        return not is_locked(file)
    return False
