"""What `demo` and `ui` share: an Airflow with the shipped DAGs, apart from any that the user has."""

import asyncio
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import airflow_trainer_provider
from airflow_trainer_provider._cluster.api import list_all
from airflow_trainer_provider._cluster.resources import TRAINJOBS
from airflow_trainer_provider._lifecycle.fields import namespace_of
from airflow_trainer_provider._local.api import LocalApi
from airflow_trainer_provider._objects import name_of

NAMESPACE = "default"


def shipped_dags() -> Path:
    """They are inside the package in a wheel, and beside it in a checkout."""
    package = Path(airflow_trainer_provider.__file__).parent
    return package / "_dags" if (package / "_dags").is_dir() else package.with_name("dags")


def airflow_variables(home: Path, dags: Path) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if not re.match("AIRFLOW_(?!TRAINER_)", name)},
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__TRAINER__NAMESPACE": NAMESPACE,
        "AIRFLOW__TRAINER__DEPLOYMENT": str(home),
        "PYTHONUNBUFFERED": "1",
    }


@contextmanager
def local_backend(home: Path, *, last_words: str | None = None) -> Iterator[dict[str, str]]:
    """Yields the variables that choose it. Its jobs would outlive Airflow, so they are deleted at the end.

    With `last_words` they are only stopped, and tell that to their tasks when Airflow is back.
    """
    api = LocalApi(home)

    async def end_jobs() -> None:
        for job in await list_all(api, TRAINJOBS, ""):  # A user's DAG may name any namespace.
            if last_words:
                await api.stop(namespace_of(job), name_of(job), last_words)
            else:
                await api.delete(TRAINJOBS, namespace_of(job), name_of(job))

    try:
        yield {"AIRFLOW__TRAINER__BACKEND": "local", "AIRFLOW__TRAINER__LOCAL_HOME": str(home)}
    finally:
        asyncio.run(end_jobs())
