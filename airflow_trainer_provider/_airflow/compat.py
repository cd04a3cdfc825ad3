"""What differs between Airflow's versions, and what is private to it."""

from airflow import __version__
from airflow.sdk._shared.secrets_masker import _secrets_masker as secrets_masker
from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.log import mask_secret

try:
    from airflow.sdk.configuration import conf
    from airflow.sdk.exceptions import (
        AirflowFailException,
        AirflowRescheduleException,
        AirflowSkipException,
        AirflowTaskTimeout,
        DownstreamTasksSkipped,
    )
except ImportError:
    from airflow.configuration import conf
    from airflow.exceptions import (  # type: ignore[no-redef]
        AirflowFailException,
        AirflowRescheduleException,
        AirflowSkipException,
        AirflowTaskTimeout,
        DownstreamTasksSkipped,
    )

# Before 3.2, a run that has not ended does not count its clears.
COUNTS_CLEARS = not __version__.startswith("3.1.")

__all__ = [
    "COUNTS_CLEARS",
    "AirflowFailException",
    "AirflowRescheduleException",
    "AirflowSkipException",
    "AirflowTaskTimeout",
    "DownstreamTasksSkipped",
    "ResolveMixin",
    "conf",
    "mask_secret",
    "redact",
    "secrets_masker",
]
