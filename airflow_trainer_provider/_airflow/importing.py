"""Imports that would stall every trigger in a process, were they made on its event loop."""

import asyncio
import gc
import importlib
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache


async def import_aside(*modules: str) -> None:
    if not (importing := _start(modules)).done():
        await asyncio.shield(asyncio.wrap_future(importing))
    importing.result()


@cache
def _start(modules: tuple[str, ...]) -> Future[None]:
    thread = ThreadPoolExecutor(1, "airflow-trainer-import")
    importing = thread.submit(_import, modules)
    thread.shutdown(wait=False)
    return importing


def _import(modules: tuple[str, ...]) -> None:
    # A full garbage collection stops every thread, so it is spared all that Airflow and these have loaded.
    gc.freeze()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
