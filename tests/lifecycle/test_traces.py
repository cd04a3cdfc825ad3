"""The lifecycle against recordings of the real controllers."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_trainer_provider._lifecycle.assess import assess
from airflow_trainer_provider._lifecycle.demand import accelerators_asked
from airflow_trainer_provider._lifecycle.fields import uid_of
from airflow_trainer_provider._lifecycle.job_history import JobHistory, advance
from airflow_trainer_provider._lifecycle.policy import GiveUp, Limits, decide
from airflow_trainer_provider._lifecycle.replay import judge_recording, snapshots
from airflow_trainer_provider._lifecycle.snapshot import gather, slim
from airflow_trainer_provider._lifecycle.state import JobState, Phase, Reason
from airflow_trainer_provider._objects import RECORD_ANNOTATION
from airflow_trainer_provider._stored import load
from tests.lifecycle.recordings import EXPECTED, assert_verdict, changes_of, job_of, listing_of, moments_of

SUCCESSES = [trace for trace, verdict in EXPECTED.items() if verdict["phase"] == "succeeded"]
every_trace = pytest.mark.parametrize("trace", EXPECTED)


def follow(trace, unseen=frozenset()):
    """What a waiter sees, with its history stored and read back at every step."""
    uid, history = uid_of(job_of(trace)), JobHistory()
    for now, objects in moments_of(trace):
        if uid in objects:
            visible = [obj for obj in objects.values() if obj["kind"] not in unseen]
            state = assess(gather(objects[uid], visible, unseen))
            written = advance(history, state, now)
            history = JobHistory.of({"metadata": {"annotations": {RECORD_ANNOTATION: written.dumps()}}})
            assert history == written
            yield now, state, history


@every_trace
def test_a_waiter_reaches_the_expected_verdict(trace):
    *_, (_, state, history) = follow(trace)
    assert_verdict(trace, (history.verdict or state).to_dict())


@pytest.mark.parametrize("trace", SUCCESSES)
@pytest.mark.parametrize(
    "unseen", ["", "JobSet Job", "Workload", "Pod Event", "Workload JobSet Job Pod Event"]
)
def test_a_job_that_succeeds_never_looks_failed_or_stays_blocked_whatever_can_be_read(trace, unseen):
    for now, state, history in follow(trace, frozenset(unseen.split())):
        assert state.phase is not Phase.FAILED
        assert not isinstance(decide(state, history, Limits(blocked_grace=3, startup_timeout=8), now), GiveUp)
    assert history.verdict.phase is Phase.SUCCEEDED


def test_a_job_asks_for_its_accelerators_before_it_has_pods():
    trace = "queued-then-admitted"
    slimmed = [change._replace(obj=slim(change.obj)) for change in changes_of(trace)]
    seen = [(assess(each), each) for each in snapshots(job_of(trace), slimmed) if each.workload]
    assert {state.phase for state, _ in seen} >= {Phase.QUEUED, Phase.STARTING, Phase.RUNNING}
    assert {accelerators_asked(state, snapshot) for state, snapshot in seen} == {2}


@every_trace
def test_slimmed_objects_give_the_same_state(trace):
    changes = changes_of(trace)
    slimmed = [change._replace(obj=slim(change.obj)) for change in changes]
    whole, thin = (list(map(assess, snapshots(job_of(trace), each))) for each in (changes, slimmed))
    assert thin == whole
    assert len(json.dumps(slimmed)) < len(json.dumps(changes)) * 0.7


@every_trace
def test_seeing_the_same_again_is_no_news(trace):
    for now, state, history in follow(trace):
        assert advance(history, state, now + 1000) == history
        assert load(JobState, json.loads(json.dumps(state.to_dict()))) == state


def test_trainer_2981_3737_a_finished_job_that_runs_again_keeps_its_first_verdict():
    steps = list(follow("failed-then-jobset-deleted"))
    first = next(n for n, (_, state, _) in enumerate(steps) if state.terminal)
    assert Phase.RUNNING in {state.phase for _, state, _ in steps[first:]}
    assert {history.verdict.failure.pod for _, _, history in steps[first:]} == {"train-node-0-0-tcl2l"}


@pytest.mark.parametrize("trace", ["preempted-then-readmitted", "preempted-graceful-exit-zero"])
def test_a_preemption_is_counted_and_timed(trace):
    steps = list(follow(trace))
    now, _, history = steps[-1]
    assert Reason.PREEMPTED in {state.reason for _, state, _ in steps}
    assert history.verdict.evictions == 1
    assert history.queued_seconds(now + 500) == pytest.approx(9, abs=2)
    assert history.run_seconds(now + 500) == pytest.approx(23, abs=2)


@pytest.mark.parametrize(("trace", "evictions"), [("drained-then-restarted", 1), ("jobset-restarts", 0)])
def test_a_restart_is_an_eviction_only_after_a_drain(trace, evictions):
    *_, (_, _, history) = follow(trace)
    assert history.verdict.evictions == evictions


def test_a_job_that_nobody_watched_is_timed_by_its_own_timestamps():
    *_, (now, _, watched) = follow("queued-then-admitted")
    state = assess(gather(job_of("queued-then-admitted"), listing_of("queued-then-admitted")["items"]))
    late = advance(JobHistory(), state, now + 86400)
    assert late.queued_seconds(now) == pytest.approx(watched.queued_seconds(now), abs=1)
    assert late.run_seconds(now) == pytest.approx(watched.run_seconds(now), abs=1)
    assert late.queued_seconds(now) > 9


def test_initializers_count_as_running_so_a_long_download_meets_no_startup_timeout():
    states = [state for _, state, _ in follow("initializers") if "dataset-initializer" in state.message]
    assert {state.phase for state in states} == {Phase.RUNNING}


def test_pods_missing_for_lack_of_quota_show_as_starting_before_events_are_fetched():
    *_, (_, state, _) = follow("resource-quota", frozenset({"Event"}))
    assert (state.phase, state.reason) == (Phase.STARTING, None)


@pytest.mark.parametrize("trace", ["resource-quota", "unschedulable", "over-quota"])
def test_the_message_holds_still_while_nothing_changes(trace):
    messages = {state.message for _, state, _ in follow(trace) if state.reason == EXPECTED[trace]["reason"]}
    assert len(messages) == 1


# A drained pod that exits with 0 has to be seen before its job ends, so order does matter to that one.
@settings(max_examples=100)
@given(st.sampled_from(sorted(set(EXPECTED) - {"drained-exit-zero"})), st.randoms(use_true_random=True))
def test_the_verdict_holds_in_any_order_across_watches(trace, random):
    watches = {}
    for change in changes_of(trace):
        watches.setdefault(change.obj["kind"], []).append(change)
    speeds, shuffled = {kind: random.uniform(0.05, 1) for kind in watches}, []
    while kinds := [kind for kind in watches if watches[kind]]:
        shuffled.append(watches[random.choices(kinds, [speeds[kind] for kind in kinds])[0]].pop(0))

    state, expected = judge_recording(job_of(trace), shuffled, 2e9), EXPECTED[trace]
    # Pods that came and went while the job's watch lagged cannot be blamed. A waiter reads afresh instead.
    seen = [each for each in snapshots(job_of(trace), shuffled) if assess(each).since == state.since]
    had_culprit = any(pod["status"]["phase"] == "Failed" for each in seen for pod in each.pods)
    reason = "Unknown" if expected["reason"] == "ExitCode" and not had_culprit else expected["reason"]
    assert (state.phase, state.reason) == (expected["phase"], reason)
