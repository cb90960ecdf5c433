"""A worker's place in a fleet: it joins a router or registers in etcd, and leaves on exit."""

import ipaddress
import json
import logging
import socket
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError, UnavailableError, first_line
from stoker.protocol.fleet_key import Challenge, FleetKeyError
from stoker.protocol.worker_protocol import JOIN_PATH
from stoker.router.fleet.address import Address
from stoker.router.fleet.discovery.url import DiscoveryUrl
from stoker.utils.addresses import netloc

if TYPE_CHECKING:
    from stoker.router.fleet.discovery.etcd_client import EtcdConfig

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 2  # so that a router that has restarted learns of it again
_FIRST_JOIN_SECONDS = 10  # for a router that is starting too
_JOIN_SECONDS = 30
_LEAVE_SECONDS = 3
_MAX_ANSWER_BYTES = 2**12


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the admin key elsewhere."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


class _Membership:
    def __init__(self, config: ServerConfig, router: str, own_url: str) -> None:
        self._router = Address.of_url(router).url
        self._admin_key, self._fleet_key = config.admin_key, config.fleet_key
        member = {
            "url": config.advertise_url or own_url,
            "api_key": None if config.fleet_key else next(iter(config.api_keys), None),
        }
        self._body = json.dumps(member).encode()
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)
        self._is_leaving = threading.Event()
        self._thread = threading.Thread(target=self._rejoin, name="stoker-membership", daemon=True)

    def __enter__(self) -> None:
        self._join_first()
        logger.info("Joined the router at %s", self._router)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._is_leaving.set()
        self._thread.join()
        with suppress(StokerError):  # a router that cannot be told finds out by its checks
            self._send("DELETE", _LEAVE_SECONDS)

    def _join_first(self) -> None:
        deadline = time.monotonic() + _FIRST_JOIN_SECONDS
        while time.monotonic() < deadline:
            with suppress(UnavailableError):
                return self._send("POST", _JOIN_SECONDS)
            time.sleep(0.2)
        return self._send("POST", _JOIN_SECONDS)

    def _rejoin(self) -> None:
        last_error = None
        while not self._is_leaving.wait(_HEARTBEAT_SECONDS):
            try:
                self._send("POST", _LEAVE_SECONDS)
                last_error = None
            except StokerError as error:
                if str(error) != last_error:
                    logger.warning("%s", error)
                last_error = str(error)

    def _send(self, method: str, seconds: float) -> None:
        try:
            headers = {"Authorization": f"Bearer {self._admin_key or self._fleet_token(seconds)}"}
            url = self._router + JOIN_PATH
            request = urllib.request.Request(url, self._body, headers, method=method)
            self._opener.open(request, timeout=seconds).close()
        except FleetKeyError as error:
            raise StokerError(f"cannot join the router at {self._router}: {error}") from None
        except urllib.error.HTTPError as error:
            with error:
                raise StokerError(
                    f"the router at {self._router} refuses: {_message(error)}"
                ) from None
        except (OSError, HTTPException) as error:
            cause = first_line(getattr(error, "reason", error))
            raise UnavailableError(f"cannot reach the router at {self._router}: {cause}") from None

    def _fleet_token(self, seconds: float) -> str:
        """A token that proves the fleet key, fetched anew since the router may have restarted."""
        assert self._fleet_key is not None
        challenge, answer = Challenge(self._fleet_key, "router"), b""
        try:
            with self._opener.open(self._router + challenge.path, timeout=seconds) as response:
                answer = response.read(_MAX_ANSWER_BYTES)
        except urllib.error.HTTPError as error:
            if error.code >= 500:
                raise
            error.close()
        if (token := challenge.bearer_token(answer)) is None:
            raise FleetKeyError("it has no --fleet-key; give it this worker's, or use --admin-key")
        return token


def check_membership(config: ServerConfig) -> None:
    """Finds the mistakes that `joined` would, before the time that a model takes to load."""
    if config.discover is not None:
        _etcd_config(config.discover)
    for url in filter(None, (config.router, config.advertise_url)):
        Address.of_url(url)


@contextmanager
def joined(config: ServerConfig, own_url: str) -> Iterator[None]:
    """Keeps the worker registered with the router or in the etcd that `config` names, if any."""
    with ExitStack() as stack:
        if config.discover is not None:
            from stoker.router.fleet.discovery.registration import registered

            etcd = _etcd_config(config.discover)
            url = config.advertise_url or _seen_from(etcd.members, own_url)
            stack.enter_context(registered(etcd, Address.of_url(url).url))
        if config.router is not None:
            stack.enter_context(_Membership(config, config.router, own_url))
        yield


def _etcd_config(text: str) -> "EtcdConfig":
    from stoker.router.fleet.discovery.etcd_client import EtcdConfig

    if not text.strip().startswith("etcd://"):
        raise StokerError(
            "a worker's --discover must be like etcd://HOST:PORT/PREFIX; "
            "with k8s:// and dns://, only the router needs the flag"
        )
    return EtcdConfig.of(DiscoveryUrl.parse(text))


def _seen_from(peers: Sequence[tuple[str, int]], own_url: str) -> str:
    """A server that listens on every address is named by the one that leads to its peers."""
    own = urlsplit(own_url)
    try:
        address = ipaddress.ip_address(own.hostname or "")
    except ValueError:
        return own_url
    if not address.is_unspecified:
        return own_url
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    for peer in peers:
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(peer)  # this picks a route, and sends nothing
            return f"{own.scheme}://{netloc(probe.getsockname()[0], own.port or 0)}"
    raise StokerError(
        "cannot tell which of this host's addresses leads to etcd; give --advertise-url"
    )


def _message(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, LookupError, TypeError, OSError):
        return f"it answered {error.code}"
