"""The budget for bodies on their way in."""

import asyncio
import gzip
from types import SimpleNamespace

from starlette.responses import Response

from stoker.protocol.errors import OverloadedError
from stoker.server.middleware import uploads
from stoker.server.middleware.uploads import FREE_BYTES, TENSOR_DISCOUNT, UploadBudget
from stoker.tensor.kserve.http_bodies import read_body

MIB = 2**20


async def reading(scope, receive, send):
    try:
        await read_body(dict(scope["headers"]), receive, 64 * MIB)
    except OverloadedError:
        return await Response(status_code=429)(scope, receive, send)
    return await Response()(scope, receive, send)


class Client:
    def __init__(self, budget, declared, path="/v1/completions", **headers):
        self.status, self._chunks = None, asyncio.Queue()
        headers |= {"content-length": str(declared)}
        scope = {"type": "http", "path": path}
        scope["headers"] = [(name.encode(), text.encode()) for name, text in headers.items()]
        self.task = asyncio.ensure_future(budget(scope, self._chunks.get, self._answered))

    async def _answered(self, message):
        self.status = message.get("status", self.status)

    async def send(self, data, more=True):
        self._chunks.put_nowait({"type": "http.request", "body": data, "more_body": more})
        for _ in range(100):
            await asyncio.sleep(0)
        return self


def test_unfinished_uploads_hold_no_more_than_the_budget_and_smaller_ones_pass():
    async def scenario():
        budget = UploadBudget(reading, 4 * MIB)
        stalled = [await Client(budget, MIB + FREE_BYTES).send(bytes(MIB)) for _ in range(20)]
        assert [each.status for each in stalled] == [None] * 4 + [429] * 16
        assert budget.num_held == 4 * MIB
        assert (await Client(budget, FREE_BYTES).send(bytes(FREE_BYTES), False)).status == 200
        assert budget.num_held == 4 * MIB
        assert (await Client(budget, MIB).send(bytes(MIB), False)).status == 200
        assert [each.status for each in stalled[:4]].count(429) == 1
        for each in stalled:
            each.task.cancel()
        await asyncio.wait([each.task for each in stalled])
        assert budget.num_held == 0

    asyncio.run(scenario())


def test_old_uploads_make_room_for_a_larger_new_one(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(uploads, "time", clock)

    async def scenario():
        budget = UploadBudget(reading, 4 * MIB)
        stalled = [await Client(budget, MIB + 1).send(bytes(MIB)) for _ in range(4)]
        clock.monotonic = lambda: 30
        assert (await Client(budget, 3 * MIB).send(bytes(3 * MIB), False)).status == 200
        assert [each.status for each in stalled].count(429) == 3

    asyncio.run(scenario())


def test_tensors_count_for_less_and_as_they_are_once_inflated():
    async def scenario():
        budget, path = UploadBudget(reading, MIB), "/v2/models/m/infer"
        size = TENSOR_DISCOUNT * MIB
        assert (await Client(budget, size, path).send(bytes(size), False)).status == 200
        packed = gzip.compress(bytes(2 * size))
        client = Client(budget, len(packed) + 1, path, **{"content-encoding": "gzip"})
        assert (await client.send(packed)).status == 429

    asyncio.run(scenario())
