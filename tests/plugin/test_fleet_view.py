"""The fleet page's sums, on Airflow's own tables in SQLite, with pasts that real runs would take a month to make."""

import json
import uuid
from datetime import UTC, datetime

import pytest
from airflow.jobs.job import Job
from airflow.models.dag import DagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.taskinstancehistory import TaskInstanceHistory
from airflow.models.trigger import Trigger
from airflow.models.xcom import XComModel
from sqlalchemy import create_engine, event
from sqlalchemy.orm import Session

from airflow_trainer_provider._lifecycle.tries import with_usage
from airflow_trainer_provider._plugin.fleet_view import MAX_LISTED, fleet_view

HOUR, DAY = 3600, 86_400
NOW = 20_000 * DAY + 12 * HOUR
CURVE = "a curve"
NOTHING = {"held": 0, "asked": 0, "used": 0, "lost": 0}


def moment(at):
    return at and datetime.fromtimestamp(at, UTC)


def view(attempt, phase, since, **status):
    """With no `status`, it holds what the first release stored."""
    clock = {"queued": "queue", "starting": "startup", "running": "run"}.get(phase, "stopped")
    first = {"job": {"name": "job"}, "phase": phase, "queue": "gpus", "clock": clock, "since": since}
    status = first | {"queued_seconds": 0, "run_seconds": 0} | status
    return {"format": 1, "attempt": attempt, "status": status, "training": {"curves": CURVE}}


class Database:
    def __init__(self, session):
        self.session, self.tries, self.read = session, 0, []
        for dag_id, owners in (("sft", "bo, ana"), ("dpo", "ana, bo"), ("secret", "cy")):
            self.insert(DagModel, dag_id=dag_id, owners=owners)

    def insert(self, model, **values):
        for column in model.__table__.columns:
            if not (column.nullable or column.default or column.server_default):
                values.setdefault(column.name, self.blank(column))
        self.session.execute(model.__table__.insert().values(values))

    @staticmethod
    def blank(column):
        kind = type(getattr(column.type, "impl", column.type)).__name__
        return {"Integer": 0, "Boolean": False, "TIMESTAMP": moment(NOW)}.get(kind, "")

    def attempt(self):
        self.tries += 1
        return str(uuid.UUID(int=0xA << 124 | self.tries))

    def stored(self, attempt):
        return uuid.UUID(attempt) if getattr(TaskInstance.id.type, "as_uuid", False) else attempt

    def task(self, attempt, state, written, xcoms, dag_id="sft", *, ended=None, **columns):
        place = {"dag_id": dag_id, "run_id": attempt, "task_id": "train", "map_index": -1}
        self.insert(
            TaskInstance, **place, id=self.stored(attempt), state=state, end_date=moment(ended), **columns
        )
        for key, value in xcoms.items():
            self.insert(
                XComModel, **place, dag_run_id=self.tries, key=key, value=value, timestamp=moment(written)
            )

    def live(self, phase, since, state="running", dag_id="sft", *, heard=NOW, ended=None, **status):
        xcoms = {"training": view(attempt := self.attempt(), phase, since, **status)}
        self.task(attempt, state, since, xcoms, dag_id, ended=ended, last_heartbeat_at=moment(heard))

    def past(self, began, ended, used, lost=0, dag_id="sft", **status):
        status |= {"began": began, "accelerator_seconds": used, "lost_accelerator_seconds": lost}
        shown = view(attempt := self.attempt(), "succeeded", ended, **status)
        xcoms = {"training": shown, "training_usage": with_usage(None, shown)}
        self.task(attempt, "success", ended, xcoms, dag_id, ended=ended)

    def fleet(self):
        fleet = fleet_view(self.session, lambda dag_id: dag_id != "secret", NOW)
        return json.loads(json.dumps(fleet, allow_nan=False))


@pytest.fixture
def database():
    def parse(text):
        database.read.append(text)
        return json.loads(text)

    engine = create_engine("sqlite://", json_deserializer=parse)
    for model in (DagModel, TaskInstance, TaskInstanceHistory, XComModel, Trigger, Job):
        model.__table__.create(engine)
    with Session(engine) as session:
        yield (database := Database(session))
    engine.dispose()


def test_jobs_and_hours_add_up_by_queue_dag_and_owner(database):
    database.live("running", NOW - HOUR, accelerators=8)
    database.live("starting", NOW - 5, dag_id="dpo", asked=4, accelerators=1, queue=None)
    database.live("queued", NOW - 60, asked=16, position=[2, 2])
    database.past(NOW - 3 * HOUR, NOW - 2 * HOUR, used=2 * HOUR, lost=HOUR, dag_id="dpo", queue="spot")

    fleet = database.fleet()
    assert fleet["total"] == {"held": 12, "asked": 16, "used": 10 * HOUR, "lost": HOUR}
    assert {by: [tuple(group.values()) for group in groups] for by, groups in fleet["groups"].items()} == {
        "queue": [("gpus", 8, 16, 8 * HOUR, 0), ("spot", 0, 0, 2 * HOUR, HOUR), (None, 4, 0, 0, 0)],
        "dag_id": [("sft", 8, 16, 8 * HOUR, 0), ("dpo", 4, 0, 2 * HOUR, HOUR)],
        "owner": [("ana, bo", 12, 16, 10 * HOUR, HOUR)],
    }
    assert [(job["accelerators"], job["run_seconds"]) for job in fleet["holding"]["jobs"]] == [
        (8, HOUR),
        (4, 0),
    ]
    assert [(job["position"], job["queued_seconds"]) for job in fleet["waiting"]["jobs"]] == [([2, 2], 60)]


def test_a_dag_that_may_not_be_read_changes_nothing(database):
    database.live("running", NOW - HOUR, accelerators=8)
    alone = database.fleet()
    database.live("running", NOW - HOUR, dag_id="secret", heard=NOW - HOUR, accelerators=64)
    database.live("queued", NOW - HOUR, dag_id="secret", asked=64)
    database.past(NOW - DAY, NOW - HOUR, used=DAY, lost=HOUR, dag_id="secret")
    assert database.fleet() == alone


def test_hours_are_spread_over_their_days_and_cut_at_the_first(database):
    midnight = NOW - 12 * HOUR
    database.past(midnight - 31 * DAY, midnight - 27 * DAY, used=400, lost=40)
    database.past(midnight - 40 * DAY, midnight - 39 * DAY, used=999)
    database.live("running", midnight - 60 * DAY, accelerators=1)
    days = database.fleet()["days"]
    assert [day["used"] for day in days] == pytest.approx([DAY + 100, DAY + 100, *[DAY] * 27, 12 * HOUR])
    assert [day["lost"] for day in days] == [10, 10, *[0] * 28]


@pytest.mark.parametrize(
    "state", ["failed", "success", "skipped", "removed", "upstream_failed", "up_for_retry", None]
)
def test_a_job_last_seen_running_ends_with_its_task(database, state):
    database.live("running", NOW - 3 * HOUR, state, ended=NOW - HOUR, accelerators=8)
    fleet = database.fleet()
    assert (fleet["holding"]["count"], fleet["total"]) == (0, NOTHING | {"used": 16 * HOUR})


def test_a_cleared_try_counts_until_it_was_cleared_and_an_adopted_job_counts_once(database):
    def running(since, job):
        return view(database.attempt(), "running", since, accelerators=1, uid=job, first_uid=job)

    cleared, lost, adopter = (
        running(NOW - 9 * HOUR, "a"),
        running(NOW - 5 * HOUR, "b"),
        running(NOW - 5 * HOUR, "b"),
    )
    for number, (each, ended) in enumerate([(cleared, NOW - 7 * HOUR), (lost, NOW - 4 * HOUR)]):
        attempt = database.stored(each["attempt"])
        database.insert(
            TaskInstanceHistory,
            task_instance_id=attempt,
            dag_id="sft",
            try_number=number,
            end_date=moment(ended),
        )
    # Cleared again, and not yet begun: the view is still that of the try before.
    database.insert(
        TaskInstanceHistory,
        task_instance_id=database.stored(adopter["attempt"]),
        dag_id="sft",
        try_number=2,
        end_date=moment(NOW - 2 * HOUR),
    )
    summary = with_usage(with_usage(None, cleared), lost)
    database.task(attempt := database.attempt(), "queued", NOW - 4 * HOUR, {"training_usage": summary})
    place = {"dag_id": "sft", "run_id": attempt, "task_id": "train", "dag_run_id": database.tries}
    database.insert(XComModel, **place, key="training", value=adopter, timestamp=moment(NOW - 3 * HOUR))

    fleet = database.fleet()
    assert (fleet["holding"]["count"], fleet["total"]) == (0, NOTHING | {"used": (2 + 3) * HOUR})


@pytest.mark.parametrize(("silence", "hours"), [(5, 3), (HOUR, 2)])
def test_a_deferred_job_is_known_until_its_triggerers_last_heartbeat(database, silence, hours):
    database.insert(Job, id=1, latest_heartbeat=moment(NOW - silence))
    database.insert(Trigger, id=1, triggerer_id=1)
    xcoms = {"training": view(attempt := database.attempt(), "running", NOW - 3 * HOUR, accelerators=1)}
    database.task(attempt, "deferred", NOW - 3 * HOUR, xcoms, trigger_id=1)

    fleet = database.fleet()
    (job,) = fleet["holding"]["jobs"]
    assert (job["run_seconds"], fleet["total"]["used"]) == (hours * HOUR, hours * HOUR)
    assert fleet["unwatched"] == (
        {"count": 0, "since": None} if hours == 3 else {"count": 1, "since": NOW - HOUR}
    )


@pytest.mark.parametrize(("stored", "hours"), [({}, 0), ({"accelerators": 4}, 4)])
def test_hours_that_an_earlier_release_did_not_record_are_owned_up_to(database, stored, hours):
    shown = view(attempt := database.attempt(), "succeeded", NOW - HOUR, run_seconds=HOUR, **stored)
    database.task(attempt, "success", NOW - HOUR, {"training": shown}, ended=NOW - HOUR)
    database.live("queued", NOW - HOUR)
    database.past(NOW - 2 * HOUR, NOW - HOUR, used=0, run_seconds=HOUR)
    fleet = database.fleet()
    assert (fleet["waiting"]["count"], fleet["unrecorded"]) == (1, 1)
    assert fleet["total"] == NOTHING | {"used": hours * HOUR}


def test_what_other_tasks_keep_under_our_keys_is_left_out(database):
    database.past(NOW - 2 * HOUR, NOW - HOUR, used=HOUR)
    alone = database.fleet()
    for value in (None, "text", 3, [1], {"status": "ok"}, {"format": 1, "tries": [{"attempt": 1}, 2]}):
        database.task(database.attempt(), "running", NOW, {"training": value})
        database.task(database.attempt(), "running", NOW, {"training_usage": value})
    for status in ({"accelerators": 1e308}, {"accelerators": -1}, {"run_seconds": "nan"}, {"queue": {}}):
        database.live("running", NOW - HOUR, **status)
    assert database.fleet() == alone


def test_more_tasks_take_no_more_queries_and_no_curve_is_read(database):
    queries = []

    def cost(tasks):
        for _ in range(tasks):
            database.past(NOW - 2 * HOUR, NOW - HOUR, used=1)
            database.live("queued", NOW - HOUR, asked=1)
        queries.clear()
        database.read.clear()
        return database.fleet(), len(queries)

    event.listen(database.session.bind, "before_cursor_execute", lambda *query: queries.append(query))
    (_, few), (fleet, many) = cost(1), cost(MAX_LISTED)
    assert few == many == 5
    assert fleet["total"] == NOTHING | {"asked": MAX_LISTED + 1, "used": MAX_LISTED + 1}
    assert (fleet["waiting"]["count"], len(fleet["waiting"]["jobs"])) == (MAX_LISTED + 1, MAX_LISTED)
    assert any('"queued"' in text for text in database.read)
    # A finished task's view is not even unpacked.
    assert not any(CURVE in text or '"succeeded"' in text for text in database.read)
