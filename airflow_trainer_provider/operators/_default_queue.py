"""`[trainer] queue_name`, for a job that names no queue.

It is applied only while a new job is planned. It is no argument of the task, so it is in no digest or key, and
a job that already exists is adopted in the queue that it has.
"""

import logging
from collections.abc import Sequence

from airflow_trainer_provider._airflow.settings import setting
from airflow_trainer_provider._manifests.options import JobOptions, one_queue
from airflow_trainer_provider._manifests.structure import RUNTIME_KINDS
from airflow_trainer_provider._objects import QUEUE_LABEL, Object, dig, labels_of

log = logging.getLogger(__name__)


def or_default_queue(options: JobOptions, documents: Sequence[Object] = ()) -> JobOptions:
    job = next((each for each in documents if each["kind"] not in RUNTIME_KINDS), {})
    if options.queues or QUEUE_LABEL in labels_of(job) | options.labels:
        return options
    if dig(job, "spec", "clusterSelector"):  # Kueue never admits a RayJob that runs on an existing cluster.
        return options
    if not (queue := one_queue(setting("queue_name"), "[trainer] queue_name")):
        return options
    log.info('The job names no queue, so it goes to "%s", from [trainer] queue_name.', queue)
    return options.model_copy(update={"queue_name": queue})
