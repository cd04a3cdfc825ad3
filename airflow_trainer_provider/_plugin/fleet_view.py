"""The fleet page: who holds accelerators, who waits for them, and what was used of them each day."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import NamedTuple

from sqlalchemy.orm import Session

from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._plugin import fleet_records
from airflow_trainer_provider._plugin.fleet_records import LiveJob

DAYS = 30  # In UTC, and today is one of them.
MAX_LISTED = 100

_DAY = 86_400
_HOLDING = ("starting", "running")  # Kueue has given a job its quota before it starts.


class _Account(NamedTuple):
    queue: str | None
    dag_id: str
    owner: str | None


@dataclass
class _Sums:
    held: int = 0
    asked: int = 0
    used: float = 0.0  # Accelerator-seconds, which include the lost ones.
    lost: float = 0.0

    def add(self, other: "_Sums") -> None:
        for name, amount in vars(other).items():
            setattr(self, name, getattr(self, name) + amount)


def fleet_view(session: Session, may_read: Callable[[str], bool], now: float) -> Object:
    """The other DAGs are left out of the queries, so no figure can tell of them."""
    owners = {dag: owner for dag, owner in fleet_records.owners_by_dag(session).items() if may_read(dag)}
    since = (now // _DAY - DAYS + 1) * _DAY
    accounts: dict[_Account, _Sums] = defaultdict(_Sums)
    days = [_Sums() for _ in range(DAYS)]

    live = list(fleet_records.live_jobs(session, list(owners), now))
    jobs = [_shown(job, owners[job.task["dag_id"]], now) for job in live]
    for job in jobs:
        sums = _Sums(held=job["accelerators"]) if _holds(job) else _Sums(asked=job["accelerators"])
        accounts[_Account(job["queue"], job["dag_id"], job["owner"])].add(sums)

    known_until = {job.attempt: job.known_until for job in live}
    unrecorded = 0
    for dag_id, usage, ended in fleet_records.usage(session, list(owners), since):
        unrecorded += usage.unrecorded
        account = accounts[_Account(usage.queue, dag_id, owners[dag_id])]
        stretches = [(usage.began, usage.at, usage.used, usage.lost)]
        if usage.accelerators and (end := known_until.get(usage.attempt, ended)) and end > usage.at:
            stretches.append((usage.at, end, usage.accelerators * (end - usage.at), 0.0))
        for start, end, used, lost in stretches:
            for day, share in _shares(start - since, min(end, now) - since):
                for sums in (account, days[day]):
                    sums.used += share * used
                    sums.lost += share * min(lost, used)

    total, unwatched = _Sums(), [job.known_until for job in live if job.known_until < now]
    for sums in accounts.values():
        total.add(sums)
    return {
        "now": now,
        "since": since,
        "total": asdict(total),
        "holding": _listed([job for job in jobs if _holds(job)], "accelerators", "run_seconds"),
        "waiting": _listed([job for job in jobs if not _holds(job)], "queued_seconds"),
        "unwatched": {"count": len(unwatched), "since": max(unwatched, default=None)},
        "unrecorded": unrecorded,
        "days": [{"used": day.used, "lost": day.lost} for day in days],
        "groups": {by: _grouped(accounts, by) for by in _Account._fields},
    }


def _shown(job: LiveJob, owner: str | None, now: float) -> Object:
    status = job.status
    elapsed = max(0.0, job.known_until - status.since)
    return job.task | {
        "owner": owner,
        **{name: getattr(status, name) for name in ("queue", "phase", "reason", "blocked", "position")},
        "accelerators": status.asked or status.accelerators,
        "queued_seconds": status.queued_seconds + elapsed * (status.clock == "queue"),
        "run_seconds": status.run_seconds + elapsed * (status.clock == "run"),
        "unwatched_seconds": now - job.known_until,
    }


def _holds(job: Object) -> bool:
    return job["phase"] in _HOLDING


def _shares(start: float, end: float) -> Iterator[tuple[int, float]]:
    """Each day that a stretch of time touches, and how much of the stretch falls on it. Day 0 begins at 0."""
    start = min(start, end - 1)
    for day in range(max(0, int(start // _DAY)), int(end // _DAY) + 1):
        yield day, (min(end, (day + 1) * _DAY) - max(start, day * _DAY)) / (end - start)


def _listed(jobs: list[Object], *most: str) -> Object:
    jobs.sort(key=lambda job: [-job[name] for name in most])
    return {"count": len(jobs), "jobs": jobs[:MAX_LISTED]}


def _grouped(accounts: dict[_Account, _Sums], by: str) -> list[Object]:
    groups: dict[str | None, _Sums] = defaultdict(_Sums)
    for account, sums in accounts.items():
        groups[getattr(account, by)].add(sums)
    rows = [{"name": name, **asdict(sums)} for name, sums in groups.items() if sums != _Sums()]
    return sorted(rows, key=lambda row: (-row["used"], -row["held"], -row["asked"], row["name"] or ""))
