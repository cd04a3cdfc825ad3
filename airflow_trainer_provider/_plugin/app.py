"""The tab's routes. All of them, its scripts included, lie under a DAG and need the right to read it."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse

from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._plugin import login, views
from airflow_trainer_provider._plugin.run_view import run_view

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

app = FastAPI(openapi_url=None, dependencies=[Depends(requires_access_dag("GET", each)) for each in _SHOWN])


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


@app.get("/dags/{dag_id}/task")
def task(dag_id: str, run_id: str, task_id: str, map_index: int = Query(-1, ge=-1, lt=2**31)) -> Object:
    return views.task_view(dag_id, run_id, task_id, map_index)


@app.get("/dags/{dag_id}/run")
def run(dag_id: str, run_id: str) -> Object:
    return run_view(dag_id, run_id)


@app.get("/dags/{dag_id}/{name}")
def file(name: str) -> FileResponse:
    if name not in _FILES:
        raise HTTPException(404)
    return FileResponse(_FILES[name], media_type=_TYPES.get(_FILES[name].suffix))
