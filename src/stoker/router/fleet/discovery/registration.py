"""A worker's entry in etcd, held under a lease for as long as it serves."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import aclosing, contextmanager, suppress
from typing import Any

import msgspec

from stoker.protocol.errors import StokerError, UnavailableError
from stoker.router.fleet.discovery.etcd import RECORD_VERSION, Record
from stoker.router.fleet.discovery.etcd_client import EtcdClient, EtcdConfig, Range, error_message

logger = logging.getLogger(__name__)

_MAX_RENEWAL_GAP_SECONDS = 3  # well within the time for which routers outlast a lost entry
_RETRY_SECONDS = 0.5
_REVOKE_SECONDS = 2


class _Lease(msgspec.Struct):
    id: int = msgspec.field(name="ID")
    ttl: int = msgspec.field(name="TTL", default=0)  # 0 once it is lost


class _Renewal(msgspec.Struct):
    result: _Lease | None = None
    error: Any = None


class _Registration:
    def __init__(self, config: EtcdConfig, url: str) -> None:
        self._config = config
        self._url = url
        self._key = config.prefix + url.partition("://")[2].encode()
        self._client = EtcdClient(config)
        self._lease: int | None = None
        self._is_written = False  # under that lease
        self.was_tried: Future[None] = Future()
        self.must_end: Future[None] = Future()

    async def run(self) -> None:
        async with aclosing(self._client):
            keeper = asyncio.create_task(self._keep())
            await asyncio.wrap_future(self.must_end)
            keeper.cancel()
            await asyncio.wait([keeper])
            if self._lease is not None:
                with suppress(StokerError, TimeoutError):  # the lease then runs out by itself
                    async with asyncio.timeout(_REVOKE_SECONDS):
                        await self._client.call("lease/revoke", {"ID": self._lease}, object)

    async def _keep(self) -> None:
        gap = min(self._config.ttl / 3, _MAX_RENEWAL_GAP_SECONDS)
        problems: set[str] = set()  # of this outage
        while True:
            try:
                if await self._renew() or problems:
                    logger.info("Registered at %s as %s", self._config.name, self._url)
                problems.clear()
            except Exception as error:
                # A refusal at the start is a mistake in the settings. All else may pass.
                if not self.was_tried.done() and not isinstance(error, UnavailableError):
                    self.was_tried.set_exception(error)
                    return
                if str(error) not in problems:
                    logger.warning("Cannot register at %s for now: %s", self._config.name, error)
                problems.add(str(error))
            if not self.was_tried.done():
                self.was_tried.set_result(None)
            await asyncio.sleep(_RETRY_SECONDS if problems else gap)

    async def _renew(self) -> bool:
        """Keeps the lease alive. Returns whether the entry had to be written."""
        call = self._client.call
        if self._lease is None or not await self._keep_alive():
            lease = await call("lease/grant", {"TTL": self._config.ttl}, _Lease)
            self._lease, self._is_written = lease.id, False
        # An entry from an earlier run at this address is replaced, since its lease is running out.
        if self._is_written and (await call("kv/range", {"key": self._key}, Range)).kvs:
            return False
        value = msgspec.json.encode(Record(RECORD_VERSION, self._url))
        await call("kv/put", {"key": self._key, "value": value, "lease": self._lease}, object)
        self._is_written = True
        return True

    async def _keep_alive(self) -> bool:
        renewal = await self._client.call("lease/keepalive", {"ID": self._lease}, _Renewal)
        if renewal.result is None:
            raise UnavailableError(f"the lease was not renewed: {error_message(renewal.error)}")
        return renewal.result.ttl > 0


@contextmanager
def registered(config: EtcdConfig, url: str) -> Iterator[None]:
    """If etcd is down, the block runs all the same, and the entry is written once it is back."""
    registration = _Registration(config, url)
    thread = threading.Thread(
        target=lambda: asyncio.run(registration.run()), name="stoker-registration", daemon=True
    )
    thread.start()
    try:
        registration.was_tried.result()
        yield
    finally:
        registration.must_end.set_result(None)
        thread.join()
