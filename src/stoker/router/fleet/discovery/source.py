"""What every kind of discovery offers, and following one through its outages."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Protocol

from stoker.protocol.errors import StokerError
from stoker.router.fleet.discovery.url import DiscoveryUrl
from stoker.utils.addresses import netloc

logger = logging.getLogger(__name__)

Listing = frozenset[str]  # each worker as --worker takes it

_FIRST_RETRY_SECONDS = 0.25
_LAST_RETRY_SECONDS = 4


class Source(Protocol):
    name: str  # fit for logs: it holds no credentials
    linger_seconds: float  # how long a worker that is healthy outlasts its entry

    def watch(self) -> AsyncGenerator[Listing]:
        """Yields all workers, at once and whenever they may have changed. Ends only by raising."""


def open_source(text: str) -> Source:
    """The source for a `--discover` URL. Each kind is imported only when it is named."""
    url = DiscoveryUrl.parse(text)
    if url.scheme == "k8s":
        from stoker.router.fleet.discovery.kubernetes import KubernetesSource

        return KubernetesSource(url)
    if url.scheme == "etcd":
        from stoker.router.fleet.discovery.etcd import EtcdSource
        from stoker.router.fleet.discovery.etcd_client import EtcdConfig

        return EtcdSource(EtcdConfig.of(url))
    from stoker.router.fleet.discovery.dns import DnsSource

    return DnsSource(url)


class Watcher:
    """Tells `on_change` of each new listing. An outage tells it nothing, so the last one holds."""

    def __init__(self, source: Source, on_change: Callable[["Watcher"], None]) -> None:
        self.source = source
        self.listing: Listing = frozenset()
        self.problem: str | None = "it has not been asked yet"
        self.was_asked = asyncio.Event()
        self._on_change = on_change

    async def run(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while True:
            num_listings = 0
            try:
                async with aclosing(self.source.watch()) as listings:
                    async for listing in listings:
                        num_listings += 1
                        self._take(listing)
            except StokerError as error:
                self._fail(str(error))
            except Exception:
                logger.exception("Discovery at %s failed", self.source.name)
                self._fail("it failed; the router's log has the cause")
            # One listing is no recovery: a source may allow a list and yet refuse the watch.
            pause = (
                _FIRST_RETRY_SECONDS if num_listings > 1 else min(2 * pause, _LAST_RETRY_SECONDS)
            )
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    def _take(self, listing: Listing) -> None:
        if self.problem is not None:
            logger.info("Discovery at %s lists %d workers", self.source.name, len(listing))
        self.problem = None
        if listing != self.listing:
            self.listing = listing
            self._on_change(self)
        self.was_asked.set()

    def _fail(self, problem: str) -> None:
        if problem != self.problem:
            logger.warning(
                "Discovery at %s is down, so its last %d workers are kept: %s",
                *(self.source.name, len(self.listing), problem),
            )
        self.problem = problem
        self.was_asked.set()


class SkipWarnings:
    """Warns of each unusable entry once, though every listing meets it again."""

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._known: dict[str, str] = {}

    def report(self, reasons: dict[str, str]) -> None:
        """`reasons` has every entry that is unusable now, and why."""
        for entry, reason in reasons.items() - self._known.items():
            logger.warning("Discovery at %s skips %r: %s", self._source_name, entry, reason)
        self._known = reasons


def describe_worker(
    scheme: str, host: str, port: int, event_ports: Mapping[str, int], ranks: int
) -> str:
    """A worker as --worker takes it. `event_ports` may have `events` and `replay`."""
    sockets = (f"{name}=tcp://{netloc(host, each)}" for name, each in event_ports.items())
    return ",".join([f"{scheme}://{netloc(host, port)}", *sockets, f"ranks={ranks}"])
