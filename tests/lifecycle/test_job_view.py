import json

import pytest

from airflow_trainer_provider._lifecycle.assess import assess, deleted
from airflow_trainer_provider._lifecycle.curve import TrainingProgress
from airflow_trainer_provider._lifecycle.job_history import Clock, JobHistory, advance
from airflow_trainer_provider._lifecycle.job_view import MAX_PODS, JobView, pods_of, status_of
from airflow_trainer_provider._lifecycle.ledger import Ledger
from airflow_trainer_provider._lifecycle.queueing import position_range
from airflow_trainer_provider._lifecycle.snapshot import gather
from airflow_trainer_provider._lifecycle.state import JobState, Phase
from tests.lifecycle.objects import T0, exited, pod, running, trainjob
from tests.lifecycle.recordings import EXPECTED, job_of, moments_of


def view_of(trace, looks=slice(None)):
    """As if the waiter were restarted before each look."""
    view, history, uid = JobView("a"), JobHistory(), job_of(trace)["metadata"]["uid"]
    for now, objects in list(moments_of(trace))[looks]:
        if uid in objects:
            snapshot = gather(objects[uid], objects.values())
            history = advance(history, state := assess(snapshot), now)
            state = history.verdict or state
            view = JobView.resume(json.loads(json.dumps(view.to_dict())), "a")
            view.see(state, status_of(state, history, None), now)
    return view


def stages(view):
    return [stage for stage, _ in view.timeline]


def test_a_preemption_shows_between_two_runs():
    assert stages(view_of("preempted-then-readmitted")) == [
        *("queued", "starting", "running", "evicted"),
        *("starting", "running", "succeeded"),
    ]


def test_stages_that_passed_unseen_are_filled_in():
    assert stages(view_of("success", slice(-1, None))) == ["queued", "starting", "running", "succeeded"]


@pytest.mark.parametrize("trace", EXPECTED)
def test_a_timeline_only_goes_forward(trace):
    times = [at for _, at in view_of(trace).timeline]
    assert times
    assert times == sorted(times)


def test_a_job_that_drains_a_long_queue_changes_its_place_only_a_few_times():
    places = [position_range(position) for position in range(1, 1001)]
    assert all(low <= position <= high for position, (low, high) in enumerate(places, 1))
    assert len({tuple(each) for each in places}) == 17


def test_the_pod_that_failed_is_listed_however_many_there_are():
    pods = [pod(rank, exited(3, at=9) if rank == 199 else running()) for rank in range(200)]
    snapshot = gather(trainjob(nodes=200), pods)
    state = assess(snapshot)
    status = pods_of(state, snapshot)
    assert (len(status["pods"]), status["pod_count"]) == (MAX_PODS, 200)
    assert (status["pods"][-1]["rank"], status["pods"][-1]["exit_code"]) == (199, 3)


@pytest.mark.parametrize("stored", [None, "text", [], {"format": 2}, {"format": 1, "attempt": "a"}])
def test_what_cannot_be_read_starts_a_new_view(stored):
    assert JobView.resume(stored, "a") == JobView("a")


def test_a_tasks_next_job_is_not_shown_with_the_last_ones_ending_or_accelerators():
    view = view_of("success")
    view.end({"phase": "succeeded", "error": None, "accelerators": 16}, T0)
    state = assess(gather(trainjob(), [pod(0, running())]))
    view.see(state, status_of(state, advance(JobHistory(), state, T0), None), T0)
    assert (view.status["phase"], view.status.keys() & {"error", "accelerators"}) == ("running", set())


@pytest.mark.parametrize("counted_while", ["running", "starting"])
def test_a_restart_shows_on_the_timeline_and_is_no_eviction(counted_while):
    view = JobView("a")
    for at, phase, restarts in (
        (0, "running", 0),
        (10, counted_while, 1),
        (12, "starting", 1),
        (20, "running", 1),
    ):
        state = JobState("TrainJob", "ml", "sft", Phase(phase), since=T0 + at)
        view.see(state, status_of(state, JobHistory(restarts=restarts), None), T0 + at)
    assert view.timeline[1:] == [["restarted", T0 + 10], ["running", T0 + 20]]
    assert (view.status["restarts"], "evicted" in stages(view)) == (1, False)


def look(view, phase, at, *, seen=None, history=None, **status):
    state = JobState("TrainJob", "ml", "sft", Phase(phase), since=T0 + at)
    view.see(state, status_of(state, history or JobHistory(), None) | status, T0 + (seen or at))


def test_a_stall_lasts_from_the_last_progress_to_the_next():
    look(view := JobView("a"), "running", 0)
    view.stall(T0 + 5, T0 + 65)
    look(view, "running", 0, seen=70)
    view.stall(None, T0 + 80)
    assert view.timeline == [["running", T0], ["stalled", T0 + 5], ["running", T0 + 80]]


def test_a_job_ends_when_it_ended_however_late_that_is_seen():
    look(view := JobView("a"), "running", 10)
    look(view, "failed", 9, seen=500)
    assert view.timeline[-1] == ["failed", T0 + 10]


def test_a_job_that_was_deleted_unseen_keeps_the_time_that_it_was_seen_to_run():
    history = JobHistory(clock=Clock.RUN, since=T0, past_queued=7, ledger=Ledger(accelerators=2))
    look(view := JobView("a"), "running", 0, history=history, queue="training")
    view.training.heard_at = T0 + 180
    gone = deleted("TrainJob", "ml", "sft")
    view.see(gone, status_of(gone, advance(JobHistory(), gone, T0 + 900), None), T0 + 900)
    view.end({"phase": "failed", "error": "gone", "run_seconds": 0, "accelerator_seconds": 0}, T0 + 900)
    assert view.timeline == [["running", T0], ["failed", T0 + 180]]
    shown = [view.status[key] for key in ("queue", "queued_seconds", "run_seconds", "accelerator_seconds")]
    assert shown == ["training", 7, 180, 360]


def test_the_clocks_of_a_tasks_jobs_add_up_even_if_one_is_first_seen_at_its_end():
    view = JobView("a")
    for uid, phase in (("x", "running"), ("y", "succeeded"), ("z", "running")):
        look(view, phase, 0, uid=uid)
        view.end({"phase": "succeeded", "error": None, "queued_seconds": 1, "run_seconds": 10}, T0)
    assert view.status["earlier_jobs"] == {"queued_seconds": 2, "run_seconds": 20}
    assert (view.status["first_uid"], view.status["uid"]) == ("x", "z")


@pytest.mark.parametrize(("unread", "matters"), [("rank 3", True), ("rank 0", False)])
def test_only_the_log_that_draws_the_curve_can_cut_it_short(unread, matters):
    view = JobView("a", training=TrainingProgress(speaker="rank 3"))
    view.miss({unread})
    assert view.status.get("is_cut_short", False) is matters
