"""What a fleet makes of its sources' listings."""

import asyncio

import pytest
from support.server import PATIENCE
from support.tensors import serving_functions

import stoker
from stoker.protocol.errors import UnavailableError
from stoker.router.fleet import fleet as fleet_module
from stoker.router.fleet.address import Address
from stoker.router.fleet.fleet import Fleet, FleetConfig
from stoker.router.placement.kv_index.index import KVIndex


class Scripted:
    name = "script"

    def __init__(self, linger_seconds=0):
        self.linger_seconds = linger_seconds
        self._steps = asyncio.Queue()

    async def watch(self):
        while True:
            step = await self._steps.get()
            try:
                if isinstance(step, Exception):
                    raise step
                yield frozenset(step)
            finally:
                self._steps.task_done()

    async def tell(self, step):
        """Returns once the fleet has acted on it."""
        self._steps.put_nowait(step)
        await self._steps.join()
        await asyncio.sleep(0)


@pytest.fixture
def workers():
    spec = ("FP32", [-1])
    stoker.register_model("listed", lambda x: x, inputs={"x": spec}, outputs={"y": spec})
    with serving_functions("listed") as first, serving_functions("listed") as second:
        yield first, second


def play(steps, sources, given=()):
    async def run():
        config = FleetConfig(workers=list(map(Address.parse, given)), sources=sources)
        fleet = Fleet(config, KVIndex(), {})
        async with asyncio.timeout(PATIENCE), fleet.running():
            await steps(fleet)

    asyncio.run(run())


def urls(fleet):
    return {worker.url for worker in fleet}


def test_a_worker_stays_while_anything_names_it(workers):
    (given, found), (one, two) = (each.url for each in workers), (Scripted(), Scripted())

    async def steps(fleet):
        await one.tell([given, found, "not a URL"])
        await two.tell([found])
        both = list(fleet)
        await one.tell([])
        await two.tell(UnavailableError("down"))
        fleet.leave(found)
        assert list(fleet) == both and len(both) == 2
        await two.tell([])
        assert urls(fleet) == {given}

        await fleet.join(found, None)
        await one.tell([found])
        await one.tell([])
        assert urls(fleet) == {given, found}
        fleet.leave(found)
        assert urls(fleet) == {given}

    play(steps, [one, two], [given])


def test_a_worker_outlasts_its_entry_only_while_it_is_up(workers):
    source, worker = Scripted(linger_seconds=3600), workers[0]

    async def steps(fleet):
        await source.tell([worker.url])
        await fleet.first_checks()
        (known,) = fleet
        for listing in ([], [worker.url], []):
            await source.tell(listing)
            assert list(fleet) == [known] and known.is_up
        await asyncio.to_thread(worker.stop)
        while urls(fleet):
            await asyncio.sleep(0.02)

    play(steps, [source])


def test_new_options_replace_a_worker(workers):
    source, url = Scripted(), workers[0].url

    async def steps(fleet):
        await source.tell([url])
        await source.tell([f"{url},ranks=2"])
        assert [worker.address for worker in fleet] == [Address(url, ranks=2)]

    play(steps, [source])


def test_workers_past_the_limit_displace_none(workers, monkeypatch, caplog):
    monkeypatch.setattr(fleet_module, "MAX_WORKERS", 1)
    source, (first, last) = Scripted(), sorted(each.url for each in workers)

    async def steps(fleet):
        await source.tell([last])
        await source.tell([first, last])
        assert urls(fleet) == {last}
        assert "a router takes up to 1" in caplog.text

    play(steps, [source])
