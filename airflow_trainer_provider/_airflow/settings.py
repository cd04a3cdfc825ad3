"""The `[trainer]` section of Airflow's configuration."""

import os
from pathlib import Path

from airflow_trainer_provider._airflow.compat import conf
from airflow_trainer_provider._provider_info import SETTINGS


def setting(name: str) -> str:
    return conf.get("trainer", name, fallback="") or SETTINGS[name]["default"] or ""


def deployment() -> str:
    """What tells this Airflow's jobs from those of another that uses the same namespace."""
    return setting("deployment") or conf.get("api", "base_url", fallback="") or ""


def api_patience() -> float:
    return float(setting("api_patience"))


def defer_after() -> float:
    return float(setting("defer_after"))


def local_home() -> Path:
    home = setting("local_home") or Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "trainer")
    return Path(home).expanduser().absolute()


def deferrable_by_default() -> bool:
    return conf.getboolean("operators", "default_deferrable", fallback=False)
