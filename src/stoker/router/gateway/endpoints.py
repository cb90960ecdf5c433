"""Workers' addresses as `ip:port`, which is the only form that a gateway takes."""

import asyncio
import ipaddress
import logging
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from stoker.router.fleet.worker import Worker
from stoker.utils.addresses import netloc

logger = logging.getLogger(__name__)

_FRESH_SECONDS = 5
_TIMEOUT_SECONDS = 2  # to resolve a name, and again to connect to each address


@dataclass
class _Resolution:
    endpoints: Sequence[str] = ()  # the preferred first
    stale_at: float = float("inf")
    lookup: asyncio.Task[None] | None = None  # the latest DNS lookup
    is_new: bool = False  # its first lookup has not ended


class Endpoints:
    """Only a name's first lookup is waited for. If a later one fails, the last result stands."""

    def __init__(self) -> None:
        self._resolutions: WeakKeyDictionary[Worker, _Resolution] = WeakKeyDictionary()

    async def of(
        self, workers: Sequence[Worker], subset: Collection[str] | None
    ) -> dict[Worker, str]:
        """Each worker's endpoint. Leaves out those that have none, or none in `subset`."""
        resolutions = {worker: self._refreshed(worker) for worker in workers}
        if lookups := [each.lookup for each in resolutions.values() if each.is_new and each.lookup]:
            await asyncio.wait(lookups)
        found = {}
        for worker, each in resolutions.items():
            if allowed := [e for e in each.endpoints if subset is None or e in subset]:
                found[worker] = allowed[0]
        return found

    def _refreshed(self, worker: Worker) -> _Resolution:
        if (resolution := self._resolutions.get(worker)) is None:
            resolution = self._resolutions[worker] = _first_resolution(worker.url)
        if resolution.stale_at <= time.monotonic():
            resolution.stale_at = float("inf")
            resolution.lookup = asyncio.create_task(_look_up(worker.url, resolution))
        return resolution


def _first_resolution(url: str) -> _Resolution:
    if urlsplit(url).path:
        logger.warning("Worker %s is never picked: a gateway cannot be told a path", url)
        return _Resolution()
    try:
        return _Resolution([_endpoint(*_host_and_port(url))])
    except ValueError:  # a name
        return _Resolution(stale_at=0, is_new=True)


async def _look_up(url: str, resolution: _Resolution) -> None:
    host, port = _host_and_port(url)
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )
        addresses = sorted({str(each[4][0]) for each in found})
        # A name such as localhost has an address in each family, and a server may listen on one.
        if len(addresses) > 1:
            accepts = await asyncio.gather(*(_accepts(each, port) for each in addresses))
            addresses = [each for each, yes in zip(addresses, accepts, strict=True) if yes]
        resolution.endpoints = [_endpoint(each, port) for each in addresses] or resolution.endpoints
    except OSError as error:
        if resolution.is_new:
            logger.warning("Worker %s is not picked until its name resolves: %r", url, error)
    finally:
        resolution.stale_at, resolution.is_new = time.monotonic() + _FRESH_SECONDS, False


async def _accepts(address: str, port: int) -> bool:
    with suppress(OSError):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            _, writer = await asyncio.open_connection(address, port)
        writer.close()
        return True
    return False


def _host_and_port(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def _endpoint(host: str, port: int) -> str:
    """Raises ValueError if `host` is a name rather than an IP address."""
    return netloc(str(ipaddress.ip_address(host)), port)
