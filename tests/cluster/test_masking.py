from airflow_trainer_provider._cluster.masking import Mask
from airflow_trainer_provider._lifecycle.snapshot import gather
from tests.lifecycle.objects import exited, pod, running, trainjob


def test_a_pod_is_masked_once_and_again_when_it_changes():
    mask, job = Mask(["hunter22"]), trainjob(nodes=3)
    pods = [pod(0, running()), pod(1, exited(1, at=9, message="bad hunter22")), pod(2, running())]
    first = mask.snapshot(gather(job, pods)).pods
    pods[2] = pod(2, exited(1, at=9, message="hunter22 too"))
    second = mask.snapshot(gather(job, pods)).pods
    assert second[0] is pods[0]
    assert second[1] is first[1]
    assert "hunter22" not in str(second)
    assert "*** too" in str(second[2])
