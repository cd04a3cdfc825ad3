"""Runs the trigger of whichever release is importable through a script of changes, and prints what that cost.

The script comes as JSON on standard input. The clock jumps over every pause, so hours take seconds.
"""

import asyncio
import json
import selectors
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import XComResult

from airflow_trainer_provider.triggers import _JobTrigger

Object = dict[str, Any]
_BACKENDS = ("provider._airflow.backend", "provider.hooks._backend")


class Clock(selectors.DefaultSelector):
    def __init__(self, now: float) -> None:
        super().__init__()
        self.now = now

    def select(self, timeout: float | None = None) -> Any:
        self.now += timeout or 0
        return super().select(None if timeout is None else 0)


class Cluster:
    """The `Api` of a cluster that holds one job, and whose queue has `position` - 1 others before it."""

    def __init__(self) -> None:
        self.position = 0
        self._objects: dict[str, dict[str, Object]] = defaultdict(dict)
        self._watches: dict[str, asyncio.Queue[str]] = {}

    def change(self, obj: Object) -> None:
        self._objects[obj["kind"]][obj["metadata"]["name"]] = obj
        if watch := self._watches.get(obj["kind"]):
            watch.put_nowait(json.dumps(obj))

    def now(self) -> float:
        return time.time()

    async def read(self, path: str) -> Object:
        [name] = self._objects["Workload"]
        pending = {"metadata": {"name": name}, "positionInLocalQueue": self.position - 1}
        return {"versions": [{"version": "v1beta2"}], "items": [pending] if self.position else []}

    async def get(self, resource: Any, namespace: str, name: str) -> Object | None:
        return self._objects[resource.kind].get(name)

    async def pages(self, resource: Any, namespace: str, **_: str) -> AsyncIterator[tuple[list[Object], str]]:
        yield list(self._objects[resource.kind].values()), "1"

    async def watch(self, resource: Any, namespace: str, **_: str) -> AsyncIterator[tuple[str, Object]]:
        self._watches[resource.kind] = watch = asyncio.Queue()
        while True:
            yield "MODIFIED", json.loads(await watch.get())

    async def log(self, *_: str, follow: bool = False, **__: Any) -> AsyncIterator[bytes]:
        yield b""
        if follow:
            await asyncio.Event().wait()

    async def patch(self, *_: Any) -> None: ...

    async def close(self) -> None: ...


class Airflow:
    """Stands for the supervisor and for the task's log."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.spoken = asyncio.Event()

    def send(self, message: Any) -> XComResult:
        return XComResult(key=message.key, value=None)

    def info(self, message: str, *values: object) -> None:
        self.lines.append(message % values)
        self.spoken.set()

    warning = info


async def play(script: Object) -> Object:
    cluster, airflow, trigger = Cluster(), Airflow(), _JobTrigger(**script["trigger"])

    async def connect(_: object) -> Cluster:
        return cluster

    trigger._log = task_runner.SUPERVISOR_COMMS = airflow
    trigger.serialize()  # This imports all that it runs on.
    [backend] = (module for name, module in sys.modules.items() if name.endswith(_BACKENDS))
    backend.Backend.connect = connect
    cluster.position = script["position"]
    for obj in script["objects"]:
        cluster.change(obj)
    waiting = asyncio.create_task(anext(trigger.run()))
    await asyncio.wait([waiting, asyncio.create_task(airflow.spoken.wait())], return_when="FIRST_COMPLETED")
    await asyncio.sleep(10)
    began = time.thread_time()
    for seconds, change in script["changes"]:
        if isinstance(change, int):
            cluster.position = change
        else:
            cluster.change(change)
        await asyncio.sleep(seconds)
    cpu = time.thread_time() - began
    assert not waiting.done(), waiting.result()
    return {"lines": list(airflow.lines), "cpu_seconds": cpu}


def main() -> None:
    script = json.load(sys.stdin)
    clock, start = Clock(0.0), script["start"]
    time.monotonic, time.time = lambda: clock.now, lambda: start + clock.now
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner:
        print(json.dumps(runner.run(play(script))))


if __name__ == "__main__":
    main()
