"""What is kept of a task's tries: the last few whole, and of many more what their accelerators did."""

from collections.abc import Iterable
from typing import Any

from airflow_trainer_provider._lifecycle.job_view import FORMAT
from airflow_trainer_provider._objects import Object, dig

FAILURE_XCOM = "training_failure"
TRIES_XCOM = "training_tries"
USAGE_XCOM = "training_usage"

MAX_KEPT = 10
MAX_COUNTED = 200


def is_view(stored: Any) -> bool:
    """Any task may use the view's key for something of its own."""
    return dig(stored, "format") == FORMAT and dig(stored, "status", "job") is not None


def is_failure(stored: Any) -> bool:
    return dig(stored, "format") == FORMAT and None not in (dig(stored, "attempt"), dig(stored, "error"))


def holds_tries(stored: Any) -> bool:
    return dig(stored, "format") == FORMAT and isinstance(dig(stored, "tries"), list)


def tries_in(stored: Any) -> list[Object]:
    """The entries under `TRIES_XCOM` or `USAGE_XCOM`, oldest first."""
    return [each for each in stored["tries"] if dig(each, "attempt")] if holds_tries(stored) else []


def with_try(stored: Any, attempt: str, **parts: Any) -> Object:
    """`TRIES_XCOM` with a try's `view` or its `failure`."""
    kept = {each["attempt"]: each for each in tries_in(stored)}
    kept[attempt] = kept.get(attempt, {"attempt": attempt}) | parts
    return {"format": FORMAT, "tries": [kept[key] for key in sorted(kept)[-MAX_KEPT:]]}


def with_usage(stored: Any, view: Object) -> Object:
    """`USAGE_XCOM` with the try that `view` shows."""
    return {"format": FORMAT, "tries": counted([*tries_in(stored), usage_of(view)])[-MAX_COUNTED:]}


def usage_of(view: Object) -> Object:
    """The accelerator-seconds of a try's jobs from `began` until `at`, and the `accelerators` that still ran then."""
    status = view["status"]
    accelerators, at = status.get("accelerators", 0), status.get("since", 0.0)
    has_run = status["run_seconds"] or status.get("clock") == "run"
    return {
        "attempt": view["attempt"],
        "queue": status.get("queue"),
        # Earlier releases stored only the clocks.
        "began": status.get("began", at - status["run_seconds"]),
        "used": round(status.get("accelerator_seconds", accelerators * status["run_seconds"]), 1),
        "lost": round(status.get("lost_accelerator_seconds", 0.0), 1),
        "at": at,
        "accelerators": accelerators if status.get("clock") == "run" else 0,
        "uids": [status.get("first_uid"), status.get("uid")],
        **({"unrecorded": True} if has_run and "accelerator_seconds" not in status else {}),
    }


def counted(entries: Iterable[Object]) -> list[Object]:
    """Of one task's usage, what adds up. A try that adopts a job counts all that the job has ever used."""
    latest = {each["attempt"]: each for each in entries}
    kept: list[Object] = []
    for attempt in sorted(latest):
        first, _ = latest[attempt]["uids"]
        kept = [*(each for each in kept if not first or each["uids"][1] != first), latest[attempt]]
    return kept
