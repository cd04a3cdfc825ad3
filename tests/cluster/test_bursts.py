"""Changes to a large job's pods reach its waiter together."""

import asyncio

from airflow_trainer_provider._cluster.informers import Informer, Listener
from airflow_trainer_provider._cluster.resources import PODS
from tests.lifecycle.objects import pod, running


class Burst:
    """An API whose pods all start at once."""

    def __init__(self, size):
        self.size, self.begun = size, asyncio.Event()

    async def pages(self, *_, **__):
        yield [pod(rank) for rank in range(self.size)], "1"

    async def watch(self, *_, **__):
        await self.begun.wait()
        for rank in range(self.size):
            yield "MODIFIED", pod(rank, running(), meta={"resourceVersion": "2"})
        await asyncio.Event().wait()


async def looks_until_all_run(size):
    api, changed, looks = Burst(size), Listener(), 0
    informer = Informer(api, PODS, "ml", "jobset.sigs.k8s.io/jobset-name")
    informer.listen("sft", changed)
    feed = asyncio.create_task(informer.run())
    await changed.wait()
    api.begun.set()
    while any(each["status"]["phase"] == "Pending" for each in informer.objects("sft")):
        changed.clear()
        await asyncio.wait_for(changed.wait(), 60)
        looks += 1
    feed.cancel()
    return looks


def test_a_few_looks_serve_a_burst_and_none_of_it_is_missed():
    assert 1 <= asyncio.run(looks_until_all_run(256)) < 32
