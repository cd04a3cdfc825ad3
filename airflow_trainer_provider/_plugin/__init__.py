"""The Training tab and the fleet page.

Every Airflow process loads this file, so the web application is imported on first use.
"""

from typing import Any
from urllib.parse import urlsplit

from airflow_trainer_provider._airflow.compat import conf

try:
    from airflow.sdk.plugins_manager import AirflowPlugin
except ImportError:
    from airflow.plugins_manager import AirflowPlugin  # type: ignore[assignment]

_PREFIX = "/trainer"
_ROOT = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")
_RUN_PAGE = f"{_ROOT}{_PREFIX}/dags/{{DAG_ID}}/index.html?run_id={{RUN_ID}}"
_TASK_PAGE = f"{_RUN_PAGE}&task_id={{TASK_ID}}&map_index={{MAP_INDEX}}"
_CURVE = "M3 3v18h18M8 5c1 8 5 11 13 11"
_CHIP = "M5 5h14v14H5zM10 10h4v4h-4zM9 2v3M15 2v3M9 19v3M15 19v3M2 9h3M2 15h3M19 9h3M19 15h3"


class _LazyApp:
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from airflow_trainer_provider._plugin.app import app

        await app(scope, receive, send)


def _view(name: str, outline: str, destination: str, route: str, href: str) -> dict[str, str]:
    icon = (
        "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24' fill='none' "
        "stroke='%237d8aa5' stroke-width='2' stroke-linecap='round' stroke-linejoin='round'%3E"
        f"%3Cpath d='{outline}'/%3E%3C/svg%3E"
    )
    return {"name": name, "destination": destination, "url_route": route, "href": href, "icon": icon}


class TrainingPlugin(AirflowPlugin):
    name = "trainer"
    fastapi_apps = [{"name": "Training", "app": _LazyApp(), "url_prefix": _PREFIX}]  # noqa: RUF012
    external_views = [  # noqa: RUF012
        _view("Training", _CURVE, "task_instance", "training", _TASK_PAGE),
        _view("Training", _CURVE, "dag_run", "training-run", _RUN_PAGE),
        _view("Fleet", _CHIP, "nav", "fleet", f"{_ROOT}{_PREFIX}/fleet/index.html"),
    ]
