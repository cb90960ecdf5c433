"""The addresses of one name, such as a headless Service's."""

import asyncio
import socket
from collections.abc import AsyncGenerator

from stoker.protocol.errors import StokerError, UnavailableError
from stoker.router.fleet.discovery.source import Listing, describe_worker
from stoker.router.fleet.discovery.url import DiscoveryUrl, host_and_port
from stoker.utils.addresses import netloc

_OPTIONS = ("interval", "scheme", "events", "replay", "ranks")
_LOOKUP_SECONDS = 10


class DnsSource:
    linger_seconds: float = 0

    def __init__(self, url: DiscoveryUrl) -> None:
        url.check_options(_OPTIONS)
        if url.path:
            raise StokerError("dns:// takes a name and a port, and no path")
        self._host, self._port = host_and_port(url.authority, 8000)
        self.name = f"dns://{netloc(self._host, self._port)}"
        self._interval = url.number("interval", 5, 3600)
        self._scheme = url.choice("scheme", "http", "https")
        self._event_ports = {
            name: url.number(name, 0, 65535) for name in ("events", "replay") if name in url.options
        }
        if self._event_ports.keys() == {"replay"}:
            raise StokerError("replay= needs events= too")
        self._ranks = url.ranks()

    async def watch(self) -> AsyncGenerator[Listing]:
        while True:
            yield frozenset(map(self._worker, await self._look_up()))
            await asyncio.sleep(self._interval)

    async def _look_up(self) -> list[str]:
        """A name that does not exist is an outage too: resolvers say that when they are lost."""
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                found = await asyncio.to_thread(
                    socket.getaddrinfo, self._host, self._port, type=socket.SOCK_STREAM
                )
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error) or "it took too long"
            raise UnavailableError(f"cannot look up {self._host}: {cause}") from None
        hosts = [str(address[0]) for *_, address in found]
        # A worker that has both kinds of address must not count as two.
        return [host for host in hosts if ":" not in host] or hosts

    def _worker(self, host: str) -> str:
        return describe_worker(self._scheme, host, self._port, self._event_ports, self._ranks)
