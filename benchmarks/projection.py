"""The share of its time that a large job would spend training, from measured costs and stated assumptions."""

from airflow_trainer_provider._lifecycle.pace import HOUR, LEAST_IF_ANNOUNCED, MINUTE
from airflow_trainer_provider._lifecycle.recovery import LOST_NODE_GRACE
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.engines.cadence import best_interval

# None of these is measured here.
GPUS = 1024
BETWEEN_INTERRUPTIONS = 40 * HOUR
SAVE_SECONDS = 5, 30, 120  # For which a checkpoint holds the training up.
WARM_UP_SECONDS = 5 * MINUTE  # From running pods to the first step: meeting, loading and compiling.
NOTICED_AFTER = {
    "hang": LEAST_IF_ANNOUNCED,
    "GPU fault": 0.0,
    "dead node": 50 + LOST_NODE_GRACE,
    "preemption": 0.0,
}
SAVES_FIRST = "preemption"


def projection(measured: Object, save_seconds: float) -> Object:
    """In percent of the job's time, with every kind of fault as likely as the others."""
    interval = best_interval(save_seconds, GPUS)
    each = 100 / BETWEEN_INTERRUPTIONS / len(NOTICED_AFTER)
    shares = {
        "Saving": 100 * save_seconds / (interval + save_seconds),
        "Repeating the steps since the last save": each
        * sum(save_seconds if f == SAVES_FIRST else interval / 2 for f in NOTICED_AFTER),
        "Noticing a fault": each * sum(NOTICED_AFTER.values()),
        "Restarting, as measured": each * sum(measured[fault]["until_all_run"] for fault in NOTICED_AFTER),
        "Warming up": each * WARM_UP_SECONDS * len(NOTICED_AFTER),
    }
    shares["Training"] = 100 - sum(shares.values())
    return {name: round(share, 2) for name, share in shares.items()}
