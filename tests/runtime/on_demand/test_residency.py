"""Who waits, and which model makes way, over a loader that loads nothing."""

import asyncio
import random
from contextlib import AsyncExitStack
from functools import wraps

import pytest

from stoker.config.engine import EngineConfig
from stoker.protocol.errors import LoadError, OverloadedError, StokerError, UnavailableError
from stoker.protocol.stored import StoredModel
from stoker.runtime.footprint import Footprint
from stoker.runtime.on_demand.catalog import Entry
from stoker.runtime.on_demand.residency import Residency

BUDGET = 10


class FakeWorker:
    has_failed = False

    def __init__(self, name, size):
        self.name, self.footprint = name, Footprint(size)

    def close(self, cause=""):
        self.has_failed = True


class Host:
    def __init__(self, max_models, queue_size=100):
        self.log, self.in_memory = [], set()
        self.may_finish = asyncio.Event()
        self.may_finish.set()
        self.max_models = max_models
        self.residency = Residency(self, max_models, queue_size)

    async def load(self, entry, make_room):
        if entry.name == "broken":
            raise StokerError("it is cut short")
        size = entry.stored.size
        await make_room(lambda others: sum(each.host_bytes for each in others) + size <= BUDGET)
        self.in_memory.add(worker := FakeWorker(entry.name, size))
        assert len(self.in_memory) <= self.max_models
        assert sum(each.footprint.host_bytes for each in self.in_memory) <= BUDGET
        self.log.append(f"+{entry.name}")
        await asyncio.sleep(0)
        await self.may_finish.wait()
        return worker

    async def unload(self, take):
        await asyncio.sleep(0)
        self.in_memory.remove(worker := take())
        self.log.append(f"-{worker.name}")

    def use(self, name, keep_alive=None, size=1, digest=""):
        entry = Entry(StoredModel(name, size=size, digest=digest), EngineConfig(), -1)
        return self.residency.use(entry, keep_alive)

    async def ask(self, name, **options):
        async with self.use(name, **options) as (resident, seconds):
            await asyncio.sleep(0)
            assert not resident.worker.has_failed
            return seconds

    async def begin(self, name, **options):
        task = asyncio.create_task(self.ask(name, **options))
        await settle()
        return task


async def settle():
    for _ in range(30):
        await asyncio.sleep(0)


def on_a_loop(test):
    @wraps(test)
    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), 20))

    return run


@on_a_loop
async def test_first_requests_share_one_load():
    host = Host(1)
    assert all(await asyncio.gather(*(host.ask("a") for _ in range(5))))
    assert (await host.ask("a"), host.log) == (0, ["+a"])


@on_a_loop
async def test_the_least_recently_used_makes_way():
    host = Host(2)
    for name in "abac":
        await host.ask(name)
    assert host.log == ["+a", "+b", "-b", "+c"]


@on_a_loop
async def test_as_many_make_way_as_the_memory_needs():
    host = Host(9)
    for name, size in zip("abcd", (3, 3, 3, 7), strict=True):
        await host.ask(name, size=size)
    assert host.log == ["+a", "+b", "+c", "-a", "-b", "+d"]


@on_a_loop
async def test_a_busy_model_finishes_its_requests_and_later_ones_wait_their_turn():
    host = Host(1)
    async with host.use("a"):
        other, later = await host.begin("b"), await host.begin("a")
        assert (host.log, other.done(), later.done()) == (["+a"], False, False)
    await asyncio.gather(other, later)
    assert host.log == ["+a", "-a", "+b", "-b", "+a"]


@on_a_loop
async def test_a_busy_model_is_spared_if_another_falls_idle_first():
    host = Host(2)
    async with host.use("a"):
        async with host.use("b"):
            other, later = await host.begin("c"), await host.begin("a")
            assert not later.done()
        await asyncio.gather(other, later)
    assert host.log == ["+a", "+b", "-b", "+c"]


@on_a_loop
async def test_nothing_is_unloaded_for_a_client_that_has_left():
    host = Host(1)
    async with host.use("a"):
        other, later = await host.begin("b"), await host.begin("a")
        other.cancel()
        await later
    await settle()
    assert (host.log, host.residency.awaited) == (["+a"], [])


@on_a_loop
async def test_a_load_outlasts_the_client_that_began_it():
    host = Host(1)
    host.may_finish.clear()
    first, second = await host.begin("a"), await host.begin("a")
    first.cancel()
    host.may_finish.set()
    await second
    await host.ask("b")
    assert host.log == ["+a", "-a", "+b"]


@on_a_loop
async def test_keep_alive_counts_from_the_last_request_and_holds_until_it_is_set_again():
    host = Host(1)
    async with host.use("a", keep_alive=0.01):
        await asyncio.sleep(0.03)
    await host.ask("a")
    assert host.log == ["+a"]
    while host.in_memory:
        await asyncio.sleep(0.01)
    await host.ask("a")
    assert host.residency.residents["a"].expires_at is None


@on_a_loop
async def test_an_unload_waits_for_running_requests():
    host = Host(1)
    async with host.use("a"):
        await host.residency.unload("a")
        assert host.log == ["+a"]
    await settle()
    assert host.log == ["+a", "-a"]


@on_a_loop
async def test_a_failed_load_reaches_its_own_requests_alone():
    host = Host(1)
    await host.ask("a")
    for _ in "ab":
        with pytest.raises(LoadError, match="'broken' cannot be loaded: it is cut short"):
            await host.ask("broken")
    assert await host.ask("a") == 0


@pytest.mark.parametrize("cause", ["crash", "new files"])
@on_a_loop
async def test_a_model_that_is_no_longer_usable_is_loaded_again(cause):
    host = Host(2)
    async with host.use("a") as (resident, _):
        resident.worker.has_failed = cause == "crash"
        later = await host.begin("a", digest="new" * (cause != "crash"))
        assert not later.done()
    await later
    assert host.log == ["+a", "-a", "+a"]


@on_a_loop
async def test_the_queue_is_bounded_and_ends_with_the_server():
    host = Host(1, queue_size=1)
    host.may_finish.clear()
    first = await host.begin("a")
    with pytest.raises(OverloadedError):
        await host.ask("a")
    host.residency.close()
    with pytest.raises(UnavailableError, match="shutting down"):
        await first


@pytest.mark.parametrize("seed", range(20))
@on_a_loop
async def test_every_request_of_a_random_crowd_is_served_or_has_left(seed):
    host, chance = Host(seed % 3 + 1), random.Random(seed)

    async def client(name):
        keep_alive = chance.choice([None, None, 0, -1])
        async with AsyncExitStack() as stack:
            resident, _ = await stack.enter_async_context(host.use(name, keep_alive, len(name)))
            for _ in range(chance.randrange(12)):
                await asyncio.sleep(0)
            assert not resident.worker.has_failed

    tasks = []
    for _ in range(150):
        tasks.append(asyncio.create_task(client(chance.choice(["a", "bb", "ccccc", "ddddddd"]))))
        if chance.random() < 0.3:
            chance.choice(tasks[-8:]).cancel()
        for _ in range(chance.randrange(6)):
            await asyncio.sleep(0)
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert {type(each) for each in outcomes} == {type(None), asyncio.CancelledError}
    await settle()
    assert not host.residency.awaited
    assert not any(each.num_requests for each in host.residency.residents.values())
    assert {each.name for each in host.in_memory} == host.residency.residents.keys()
