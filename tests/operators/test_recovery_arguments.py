"""What `max_restarts` and a list of queues make of a job, and what its error holds. test_recovery.py runs them."""

import pickle

import pytest
from airflow.sdk import task

from airflow_trainer_provider._airflow.arguments import result_of
from airflow_trainer_provider._airflow.compat import AirflowFailException
from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider._cluster.wait_types import Outcome
from airflow_trainer_provider._manifests import structure
from airflow_trainer_provider._manifests.restarts import restarting
from airflow_trainer_provider._manifests.runtimes import is_generated
from airflow_trainer_provider._objects import QUEUE_LABEL, labels_of, name_of
from airflow_trainer_provider.exceptions import InvalidInputError, JobFailedError
from airflow_trainer_provider.operators import KueueJobOperator
from airflow_trainer_provider.pipelines import Site
from tests.manifests import samples

LAUNCHED = ["-IS", "/opt/airflow-trainer/launcher.zip"]


def decorated(command, **arguments):
    def train():
        pass

    task.trainjob(**arguments)(train)()


def from_manifest(command, image, **arguments):
    manifest = samples.job(trainer={"image": image, "command": command})
    del manifest["spec"]["runtimeRef"]
    KueueJobOperator(manifest=manifest, **arguments)


def test_without_restarts_the_runtime_is_the_released_one(plan):
    planned, trainer, _ = plan(stall_timeout="auto", fail_on_nan=True)
    assert (name_of(planned.runtime), trainer["command"]) == (
        "airflow-torch-d17e443a79",
        ["python", "train.py"],
    )


@pytest.mark.parametrize("how", [{}, {"site": Site(hardware="cpu")}, {"add": from_manifest}])
def test_with_restarts_a_bare_command_runs_under_the_launcher(plan, how):
    planned, trainer, pod = plan(max_restarts=3, **how)

    assert trainer["command"][-4:] == [*LAUNCHED, "python", "train.py"]
    assert {"name": "AIRFLOW_TRAINER_RESTARTS", "value": "1"} in pod["containers"][0]["env"]
    assert planned.runtime["spec"]["template"]["spec"]["failurePolicy"]["maxRestarts"] == 23
    assert is_generated(planned.runtime)
    assert restarting(planned.runtime, 3) == planned.runtime
    assert [each["kind"] for each in planned.prerequisites] == ["TrainingRuntime", "ConfigMap"]


@pytest.mark.parametrize(
    "how",
    [{"command": None}, {"command": ["tune", "run"]}, {"requirements": ["trl"]}, {"add": decorated}],
    ids=["entrypoint", "torchtune", "requirements", "function"],
)
def test_some_commands_get_no_launcher_beside_them(plan, how):
    planned, trainer, _ = plan(max_restarts=3, **how)
    assert trainer.get("command") == plan(**how)[1].get("command")
    assert "onExitCodes" in str(structure.trainer_job(planned.runtime))


@pytest.mark.parametrize(
    "how", [{"runtime": samples.runtime()}, {"pod_spec": {"restartPolicy": "OnFailure"}}]
)
def test_a_job_that_cannot_restart_in_place_is_left_as_it_is(plan, how):
    assert plan(max_restarts=3, **how)[0] == plan(**how)[0]


@pytest.mark.parametrize(
    "how",
    [
        {"queue_name": ["reserved", "spot"]},
        {"queue_name": ("{{ params.queues[0] }}", "spot")},
        {"queue_name": "{{ params.queues }}"},
        {"queue_name": "{{ params.queues | tojson }}"},
        {"queue_name": "reserved, spot"},
        {"site": Site(queue_name=["{{ params.queues[0] }}", "spot"])},
        {"site": Site(queue_name=["a", "b", "c"]), "queue_name": ["reserved", "spot"]},
        {"add": decorated, "queue_name": ["reserved", "spot"]},
        {"add": from_manifest, "queue_name": ["reserved", "spot"]},
    ],
)
def test_a_job_goes_to_the_first_of_its_queues(plan, how):
    planned, _, _ = plan(params={"queues": ["reserved", "spot"]}, **how)
    assert (labels_of(planned.job)[QUEUE_LABEL], plan.task._queues()) == ("reserved", ["reserved", "spot"])


@pytest.mark.parametrize(
    ("queues", "message"),
    [
        ([], "is an empty list"),
        (["a", "b", "a"], 'lists "a" twice'),
        (["a", ""], "cannot be a LocalQueue's name"),
        (["a", None], "queue_name"),
        (["a", "Team B"], '"Team B" cannot be'),
        (["a", "b" * 64], "cannot be a LocalQueue's name"),
        (["a", ["b"]], r"queue_name\[1\]"),
        ({"a", "b"}, "queue_name"),
        ("[a, b]", "queue"),
        ("a,", "cannot be a LocalQueue's name"),
    ],
)
def test_a_bad_list_of_queues_is_refused(plan, queues, message):
    with pytest.raises(InvalidInputError, match=message):
        plan(queue_name=queues)


@pytest.mark.parametrize("retryable", [True, False])
def test_an_errors_fields_survive_pickling(retryable):
    fields = {"reason": "Error", "cause": "Hardware", "node": "gpu-7", "rank": 0, "exit_code": 1}
    outcome = Outcome(JobRef("TrainJob", "team", "sft"), "failed", error="No.", retryable=retryable, **fields)
    with pytest.raises(JobFailedError) as raised:
        result_of(outcome)

    error = pickle.loads(pickle.dumps(raised.value))
    assert (str(error), vars(error)) == ("No.", fields | {"job": "sft"})
    assert isinstance(error, AirflowFailException) != retryable
    assert set(vars(JobFailedError("As before.")).values()) == {None}
