from airflow_trainer_provider._cluster.conclusion import conclude
from airflow_trainer_provider._cluster.jobs import JobRef
from airflow_trainer_provider._cluster.wait_types import Assignment
from airflow_trainer_provider._lifecycle.policy import Limits, Wait
from airflow_trainer_provider._lifecycle.snapshot import Snapshot, gather
from airflow_trainer_provider._objects import QUEUE_LABEL
from tests.lifecycle.objects import T0, exited, pod, trainjob

ADMISSION = Assignment(JobRef("TrainJob", "ml", "train", "uid"), Limits(), until="admitted")


async def test_a_job_that_failed_in_its_queue_was_not_admitted():
    job = {
        "kind": "TrainJob",
        "metadata": {"namespace": "ml", "name": "train", "uid": "uid", "labels": {QUEUE_LABEL: "queue"}},
        "spec": {"suspend": True},
        "status": {"conditions": [{"type": "Failed", "status": "True", "message": "no such runtime"}]},
    }
    workload = {"kind": "Workload", "metadata": {"name": "workload"}}
    outcome = await conclude(None, ADMISSION, ADMISSION.judge(Snapshot(job, workload), None, 0))
    assert "no such runtime" in outcome.error


async def test_nor_was_one_that_is_gone():
    assert (await conclude(None, ADMISSION, ADMISSION.judge(None, None, 0))).reason == "Deleted"


def test_a_node_whose_clock_is_behind_does_not_make_a_verdict_overdue():
    ended = gather(trainjob(), [pod(0, exited(0, 100))])
    assignment, now = Assignment(JobRef.to(ended.job), Limits()), T0 + 100 + 7200
    assert assignment.judge(ended, None, now, busy_at=now - 15).decision == Wait(1785)
