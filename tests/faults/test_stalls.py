"""Only a job that makes no progress is restarted. Its stall_timeout is 8 seconds, in which it takes 16 steps."""

import signal

import pytest

from tests.support.sandbox import wait_until

pytestmark = pytest.mark.cluster


def steps(world, run):
    file = world.gates.folder / f"{run.id}.steps"
    return len(file.read_text().split()) if file.exists() else 0


def are_heard(world, runs):
    for run, step in [(run, steps(world, run) + 2) for run in runs]:
        run.logs(f'"step": {step},')


def trains_beyond_the_timeout(world, run):
    enough = steps(world, run) + 18
    wait_until(lambda: steps(world, run) >= enough, "18 more steps")


def test_an_outage_a_new_triggerer_and_long_pauses_cause_no_restart_and_a_hang_does(world):
    runs = saving, evaluating, hanging = [world.airflow.trigger("watched") for _ in range(3)]
    for run in runs:
        run.reaches("deferred")
    are_heard(world, runs)

    with world.proxy.away():
        trains_beyond_the_timeout(world, hanging)
    are_heard(world, runs)

    world.airflow.stop(world.airflow.triggerers.pop(), signal.SIGTERM)
    trains_beyond_the_timeout(world, hanging)
    world.airflow.start_triggerer()
    are_heard(world, runs)
    assert [len(world.gates.starts(run.id)) for run in runs] == [1, 1, 1]

    # The pauses begin before the hang, and end only once that has been noticed.
    pauses = []
    for run, activity in ((saving, "saving"), (evaluating, "evaluating")):
        pauses.append(world.gates.folder / f"{run.id}.{activity}")
        pauses[-1].touch()
        run.logs(f'"activity": "{activity}"')
    (world.gates.folder / f"{world.gates.started(hanging.id)}.hang").touch()
    hanging.logs("has stalled. It has made no progress for")
    for pause in pauses:
        pause.unlink()
    world.gates.started(hanging.id, times=2)

    world.gates.open(hanging.id)
    world.finishes_once(saving, evaluating)
    assert hanging.ends() == "success", hanging.log()
    assert [run.result()["restarts"] for run in runs] == [0, 0, 1]
    assert [run.task()["try_number"] for run in runs] == [1, 1, 1]
    assert len(world.gates.starts(hanging.id)) == 2
