import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_trainer_provider._manifests.names import (
    is_named_for,
    job_name,
    label_value,
    longest_name,
    owner_hash,
)
from airflow_trainer_provider.exceptions import InvalidInputError
from tests.manifests import samples

OWNER = "0123456789abcdef0123456789abcdef"
LIMITS = [
    (samples.job(""), samples.runtime(), 48),
    (samples.job("", trainer={"numNodes": 10}), samples.runtime(), 48),
    (samples.job("", trainer={"numNodes": 11}), samples.runtime(), 47),
    (samples.job(""), samples.initializer_runtime(), 33),
    (samples.job(""), samples.mpi_runtime(), 44),
    (samples.workload("Job"), None, 63),
    (samples.workload("Job", completionMode="Indexed", completions=12), None, 60),
    (samples.workload("JobSet"), None, 48),
    (samples.workload("PyTorchJob"), None, 50),
    (samples.workload("RayJob"), None, 47),
    (samples.workload("RayCluster"), None, 53),
]


def name(job, runtime=None, *, fallback="dag.task", try_number=1):
    return job_name(job, runtime, fallback=fallback, owner=OWNER, try_number=try_number)


def test_stored_formats_do_not_change():
    assert owner_hash("prod", "dag", "run", "task", -1) == "f84f9ab5e0de9a2827403621ff3ed516"
    assert label_value("nightly_train") == "nightly_train"
    assert label_value("manual__2026-01-01T00:00:00+00:00") == "manual__2026-01-01T00-00-00-00-00-4fb63a19"
    assert name(samples.job("sft"), try_number=2) == "sft-012345-2"
    assert name(samples.job(""), fallback="Résumé_DAG.train") == "resume-dag-train-012345-1"
    assert name(samples.job(""), fallback="训练") == "job-012345-1"
    assert name(samples.job() | {"metadata": {"generateName": "try-"}}) == "try-012345-1"


@pytest.mark.parametrize(("job", "runtime", "most"), LIMITS)
def test_a_name_leaves_room_for_those_of_its_pods(job, runtime, most):
    assert longest_name(job, runtime) == most
    longest = job | {"metadata": {"name": "a" * (most - 11)}}
    assert len(name(longest, runtime, try_number=999)) == most
    with pytest.raises(InvalidInputError, match=f"may have at most {most - 11}"):
        name(job | {"metadata": {"name": "a" * (most - 10)}}, runtime)


@pytest.mark.parametrize("given_name", ["My_Job", "7b", "a.b", "a\n", "a; rm"])
def test_an_invalid_name_is_refused_rather_than_changed(given_name):
    with pytest.raises(InvalidInputError, match="is not valid"):
        name(samples.job(given_name))


@given(st.sampled_from(LIMITS), st.text(max_size=300), st.integers(0, 10**6))
def test_any_fallback_and_try_give_a_valid_name(limit, fallback, try_number):
    job, runtime, most = limit
    made = name(job | {"metadata": {}}, runtime, fallback=fallback, try_number=try_number)
    assert len(made) <= most
    assert re.fullmatch(rf"[a-z][-a-z0-9]*(?<!-)-012345-{try_number}", made)


@given(st.text(max_size=200) | st.text("a-._", max_size=80), st.text(min_size=1))
def test_label_values_are_valid_and_keep_texts_apart(text, more):
    assert re.fullmatch(r"(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?", label_value(text))
    assert len(label_value(text)) <= 63
    assert label_value(text) != label_value(text + more)


def test_the_parts_of_an_owner_cannot_run_together():
    assert (
        len({owner_hash("a", "b"), owner_hash("ab"), owner_hash('a", "b'), owner_hash(1), owner_hash("1")})
        == 5
    )


@pytest.mark.parametrize("restarts", [0, 1, 10])
def test_every_job_of_a_task_is_known_by_its_name(restarts):
    name = job_name(
        samples.job(""), samples.runtime(), fallback="x" * 80, owner=OWNER, try_number=1, restarts=restarts
    )
    assert len(name) <= 48
    assert is_named_for(OWNER, name)
    assert not is_named_for(OWNER[::-1], name)
