"""The pages' routes. All of them need a login, and those under a DAG also need the right to read it."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep, get_user, requires_access_dag
from airflow.models.dag import DagModel
from airflow.utils.session import create_session
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse
from sqlalchemy.orm import Session

from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._plugin import login
from airflow_trainer_provider._plugin.fleet_view import fleet_view
from airflow_trainer_provider._plugin.run_view import run_view
from airflow_trainer_provider._plugin.task_view import task_view

_FILES = {file.name: file for file in Path(__file__).with_name("static").iterdir()}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self' '{login.SCRIPT_HASH}'; style-src 'self'; connect-src 'self'; "
        "base-uri 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}
_SHOWN = (None, DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)

app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])
of_dag = APIRouter(dependencies=[Depends(requires_access_dag("GET", each)) for each in _SHOWN])


@app.middleware("http")
async def confine(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    name = request.url.path.rpartition("/")[2]
    if name in _FILES:
        login.present_cookie(request)
    response = await answer(request)
    if name == "index.html" and response.status_code == 401:
        response = login.refusal()
    response.headers.update(_HEADERS)
    return response


@of_dag.get("/task")
def task(dag_id: str, run_id: str, task_id: str, map_index: int = Query(-1, ge=-1, lt=2**31)) -> Object:
    return task_view(dag_id, run_id, task_id, map_index)


@of_dag.get("/run")
def run(dag_id: str, run_id: str) -> Object:
    return run_view(dag_id, run_id)


@app.get("/fleet/fleet")
def fleet(user: GetUserDep) -> Object:
    with create_session() as session:
        return fleet_view(session, partial(_may_read, user, session), time.time())


def _may_read(user: Any, session: Session, dag_id: str) -> bool:
    """Airflow's own list of a user's DAGs would not ask about their task instances and XCom."""
    details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id, session=session))
    allows = partial(get_auth_manager().is_authorized_dag, method="GET", details=details, user=user)
    return all(allows(access_entity=each) for each in _SHOWN)


@app.get("/fleet/{name}")
@of_dag.get("/{name}")
def file(name: str) -> FileResponse:
    if name not in _FILES:
        raise HTTPException(404)
    return FileResponse(_FILES[name], media_type=_TYPES.get(_FILES[name].suffix))


app.include_router(of_dag, prefix="/dags/{dag_id}")
