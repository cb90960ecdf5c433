"""The workers that are registered under a prefix in etcd."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec

from stoker.protocol.errors import StokerError, UnavailableError
from stoker.router.fleet.discovery.etcd_client import (
    EtcdClient,
    EtcdConfig,
    Pair,
    Range,
    error_message,
)
from stoker.router.fleet.discovery.http import decode, lines
from stoker.router.fleet.discovery.source import Listing, SkipWarnings

RECORD_VERSION = 1

# It then lists again. Nothing else tells a quiet watch from one on a frozen or vanished member.
_WATCH_SECONDS = 5


class Record(msgspec.Struct, omit_defaults=True):
    """The value under a worker's key."""

    version: int
    url: str
    events: str | None = None
    replay: str | None = None
    ranks: int | None = None


class _Event(msgspec.Struct):
    kv: Pair
    type: str = "PUT"


class _Changes(msgspec.Struct):
    events: list[_Event] = []
    canceled: bool = False
    cancel_reason: str = ""
    compact_revision: int = 0


class _Line(msgspec.Struct):
    result: _Changes | None = None
    error: Any = None


class EtcdSource:
    # When etcd loses its data or stalls, all leases go at once, from workers that are well. They
    # register again within this time.
    linger_seconds: float = 15

    def __init__(self, config: EtcdConfig) -> None:
        self.name = config.name
        self._config = config
        self._keys = {"key": config.prefix, "range_end": config.prefix[:-1] + b"0"}  # "/" + 1
        self._skips = SkipWarnings(self.name)

    async def watch(self) -> AsyncGenerator[Listing]:
        async with aclosing(EtcdClient(self._config)) as client:
            while True:
                found = await client.call("kv/range", self._keys, Range)
                values = {pair.key: pair.value for pair in found.kvs}
                yield self._listing(values)
                async with aclosing(self._events(client, found.header.revision)) as batches:
                    async for events in batches:
                        for event in events:
                            if event.type == "DELETE":
                                values.pop(event.kv.key, None)
                            else:
                                values[event.kv.key] = event.kv.value
                        yield self._listing(values)

    async def _events(self, client: EtcdClient, after: int) -> AsyncGenerator[list[_Event]]:
        """Yields the changes after a revision, and ends when it is time to list again."""
        request = {"create_request": self._keys | {"start_revision": after + 1}}
        async with client.open("watch", request, _WATCH_SECONDS) as response:
            try:
                async for batch in lines(response):
                    for line in (decode(each, _Line, client.server) for each in batch):
                        if (changes := line.result) is None:
                            cause = error_message(line.error)
                            raise UnavailableError(f"{client.server} ended the watch: {cause}")
                        if changes.compact_revision:
                            await asyncio.sleep(0.1)
                            return
                        if changes.canceled:
                            raise StokerError(f"{client.server} refuses: {changes.cancel_reason}")
                        yield changes.events
            except TimeoutError:
                return
            raise UnavailableError(f"{client.server} ended the watch")

    def _listing(self, values: dict[bytes, bytes]) -> Listing:
        workers, reasons = set(), {}
        for key, value in values.items():
            try:
                workers.add(_worker(value))
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                reasons[key.decode(errors="replace")] = str(error)
        self._skips.report(reasons)
        return frozenset(workers)


def _worker(value: bytes) -> str:
    record = msgspec.json.decode(value.removeprefix(b"\xef\xbb\xbf"), type=Record)
    if record.version != RECORD_VERSION:
        raise ValueError(f"its version is {record.version}, and this router reads {RECORD_VERSION}")
    options = {"events": record.events, "replay": record.replay, "ranks": record.ranks}
    return ",".join([record.url, *(f"{k}={v}" for k, v in options.items() if v is not None)])
