"""The ready Pods that a label selector matches, by list and watch."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

import aiohttp
import msgspec

from stoker.protocol.errors import StokerError
from stoker.router.fleet.discovery.http import decode, lines, reaching
from stoker.router.fleet.discovery.kubernetes_access import find_credentials
from stoker.router.fleet.discovery.pods import Metadata, Pod, PortChoice
from stoker.router.fleet.discovery.source import Listing, SkipWarnings
from stoker.router.fleet.discovery.url import DiscoveryUrl

logger = logging.getLogger(__name__)

_OPTIONS = (
    *("selector", "port", "scheme", "events", "replay", "ranks"),
    *("kubeconfig", "context", "service_account"),
)
_SERVER = "the Kubernetes API server"
_CONNECT_SECONDS = 5
_LIST_SILENCE_SECONDS = 15
_WATCH_SECONDS = 60  # the server ends each watch then, so a longer silence is a dead connection
_MIN_WATCH_GAP_SECONDS = 1
_GONE = 410


class _PodList(msgspec.Struct):
    metadata: Metadata
    items: list[Pod] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    code: int = 0
    message: str = ""


class _ExpiredError(StokerError):
    """The server no longer has the changes since the version that was asked for."""


class KubernetesSource:
    linger_seconds: float = 0

    def __init__(self, url: DiscoveryUrl) -> None:
        url.check_options(_OPTIONS)
        if url.path or not re.fullmatch(r"[a-z0-9-]{0,63}", url.authority):
            raise StokerError("k8s:// takes the name of a namespace, or none for the router's own")
        if not url.options.get("selector", "").strip():
            raise StokerError("k8s:// needs a label selector, as in ?selector=app=stoker-worker")
        self._namespace, self._selector = url.authority, url.options["selector"]
        self.name = f"k8s://{self._namespace}?selector={self._selector}"
        self._ports = PortChoice.of(url)
        self._credentials = find_credentials(url)
        self._skips = SkipWarnings(self.name)

    async def watch(self) -> AsyncGenerator[Listing]:
        while True:
            async with self._get(_LIST_SILENCE_SECONDS) as response:
                found = decode(await response.read(), _PodList, _SERVER)
            pods = {pod.metadata.name: pod for pod in found.items or ()}
            yield self._listing(pods)
            try:
                async with aclosing(self._changes(found.metadata.resource_version)) as batches:
                    async for changes in batches:
                        for kind, pod in changes:
                            if kind == "DELETED":
                                pods.pop(pod.metadata.name, None)
                            elif kind != "BOOKMARK":
                                pods[pod.metadata.name] = pod
                        yield self._listing(pods)
            except _ExpiredError:
                logger.info("The watch of %s has expired, so the Pods are listed again", self.name)
                await asyncio.sleep(_MIN_WATCH_GAP_SECONDS)

    async def _changes(self, version: str) -> AsyncGenerator[list[tuple[str, Pod]]]:
        """One watch after another, each from where the last one ended."""
        query = {"watch": "1", "allowWatchBookmarks": "1", "timeoutSeconds": str(_WATCH_SECONDS)}
        silence = _WATCH_SECONDS + _CONNECT_SECONDS
        while True:
            began_at = time.monotonic()
            async with self._get(silence, resourceVersion=version, **query) as response:
                async for batch in lines(response):
                    changes = list(map(_change, batch))
                    version = changes[-1][1].metadata.resource_version
                    yield changes
            await asyncio.sleep(began_at + _MIN_WATCH_GAP_SECONDS - time.monotonic())

    @asynccontextmanager
    async def _get(self, silence: float, **query: str) -> AsyncIterator[aiohttp.ClientResponse]:
        access = await self._credentials.read()
        timeout = aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=silence)
        with reaching(_SERVER):
            async with (
                aiohttp.ClientSession() as session,
                session.get(
                    f"{access.server}/api/v1/namespaces/{self._namespace or access.namespace}/pods",
                    params={"labelSelector": self._selector, **query},
                    headers={"Authorization": access.authorization}
                    if access.authorization
                    else None,
                    allow_redirects=False,
                    timeout=timeout,
                    ssl=access.tls,
                    server_hostname=access.tls_name,
                    proxy=access.proxy,
                ) as response,
            ):
                if response.status != 200:
                    raise _error(await response.read(), response.status)
                yield response

    def _listing(self, pods: dict[str, Pod]) -> Listing:
        workers, reasons = set(), {}
        for name, pod in pods.items():
            try:
                if pod.is_serving:
                    workers.add(self._ports.worker(pod))
            except StokerError as error:
                reasons[name] = str(error)
        self._skips.report(reasons)
        return frozenset(workers)


def _change(line: bytes) -> tuple[str, Pod]:
    event = decode(line, _Event, _SERVER)
    if event.type == "ERROR":
        raise _error(bytes(event.object))
    return event.type, decode(bytes(event.object), Pod, _SERVER)


def _error(body: bytes, status: int = 0) -> StokerError:
    try:
        failure = decode(body, _Failure, _SERVER)
    except StokerError:
        failure = _Failure()
    status = status or failure.code
    kind = _ExpiredError if status == _GONE else StokerError
    return kind(f"{_SERVER} answered {status}: {failure.message}".removesuffix(": "))
