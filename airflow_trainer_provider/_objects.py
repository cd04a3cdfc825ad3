"""Kubernetes objects as plain dicts, and the keys that this package puts on them."""

import re
from collections.abc import Mapping
from typing import Any

Object = dict[str, Any]

# These are stored on users' clusters: docs/compatibility.md governs any change.
PREFIX = "trainer.airflow.apache.org"
FORMAT_LABEL = f"{PREFIX}/format"  # On everything that we create, and on nothing else.
FORMAT_VERSION = "1"
OWNER_LABEL = f"{PREFIX}/owner"
DAG_LABEL = f"{PREFIX}/dag"
TASK_LABEL = f"{PREFIX}/task"
CLAIM_ANNOTATION = f"{PREFIX}/claim"
RECORD_ANNOTATION = f"{PREFIX}/record"
ORDER_ANNOTATION = f"{PREFIX}/order"
MASK_ANNOTATION = f"{PREFIX}/mask"
LAST_USED_ANNOTATION = f"{PREFIX}/last-used"

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
JOB_UID_LABEL = "kueue.x-k8s.io/job-uid"

_DEVICE = re.compile(r"gpu|npu|tpu|xpu|ppu|mlu|dcu|gcu|ascend|neuron|gaudi|^mig-", re.IGNORECASE)
# Sharing plugins name fractions of a device, such as nvidia.com/gpumem and huawei.com/Ascend910B-memory.
_FRACTION = re.compile(r"mem|(?<!neuron)core|percent|ratio", re.IGNORECASE)


def dig(value: Any, *path: str, default: Any = None) -> Any:
    """The value at `path`, or `default` where any part of it is absent or null."""
    for key in path:
        if type(value) is not dict and not isinstance(value, Mapping):  # The first test is ten times as fast.
            return default
        value = value.get(key)
    return default if value is None else value


def name_of(obj: Object) -> str:
    return str(dig(obj, "metadata", "name", default=""))


def labels_of(obj: Object) -> dict[str, str]:
    try:  # Without `dig`, as it is called several times for each pod of each look at a job.
        return obj["metadata"]["labels"] or {}
    except (KeyError, TypeError):
        return {}


def annotations_of(obj: Object) -> dict[str, str]:
    return dig(obj, "metadata", "annotations", default={})


def is_accelerator(resource: str) -> bool:
    """Whether a resource's name stands for whole devices, of any vendor."""
    name = resource.partition("/")[2]
    return bool(_DEVICE.search(name)) and not _FRACTION.search(name)
