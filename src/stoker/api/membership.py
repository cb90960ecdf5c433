"""A worker's place in a router: it joins, says so again now and then, and leaves."""

import json
import logging
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException

from stoker.core.errors import StokerError, UnavailableError, first_line
from stoker.core.server_config import ServerConfig
from stoker.core.worker_protocol import JOIN_PATH
from stoker.router.address import Address

logger = logging.getLogger(__name__)

_REPEAT_SECONDS = 2  # so that a router that has restarted learns of it again
_FIRST_JOIN_SECONDS = 10  # for a router that is starting too
_JOIN_SECONDS = 30
_LEAVE_SECONDS = 3


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """They would carry the admin key elsewhere."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


class _Membership:
    def __init__(self, config: ServerConfig, router: str, own_url: str) -> None:
        self.router = Address.of_url(router).url
        self._headers = {"Authorization": f"Bearer {config.admin_key}"}
        member = {
            "url": config.advertise_url or own_url,
            "api_key": next(iter(config.api_keys), None),
        }
        self._body = json.dumps(member).encode()
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirects)
        self.is_leaving = threading.Event()

    def join_first(self) -> None:
        deadline = time.monotonic() + _FIRST_JOIN_SECONDS
        while time.monotonic() < deadline:
            with suppress(UnavailableError):
                return self.send("POST", _JOIN_SECONDS)
            time.sleep(0.2)
        return self.send("POST", _JOIN_SECONDS)

    def keep(self) -> None:
        last_problem = None
        while not self.is_leaving.wait(_REPEAT_SECONDS):
            try:
                self.send("POST", _LEAVE_SECONDS)
                last_problem = None
            except StokerError as error:
                if str(error) != last_problem:
                    logger.warning("%s", error)
                last_problem = str(error)

    def send(self, method: str, seconds: float) -> None:
        url = self.router + JOIN_PATH
        request = urllib.request.Request(url, self._body, self._headers, method=method)
        try:
            self._opener.open(request, timeout=seconds).close()
        except urllib.error.HTTPError as error:
            with error:
                raise StokerError(
                    f"the router at {self.router} refuses: {_message(error)}"
                ) from None
        except (OSError, HTTPException) as error:
            cause = first_line(getattr(error, "reason", error))
            raise UnavailableError(f"cannot reach the router at {self.router}: {cause}") from None


@contextmanager
def joined(config: ServerConfig, own_url: str) -> Iterator[None]:
    """Does nothing unless `config` names a router."""
    if config.router is None:
        yield
        return
    membership = _Membership(config, config.router, own_url)
    membership.join_first()
    logger.info("Joined the router at %s", membership.router)
    keeper = threading.Thread(target=membership.keep, name="stoker-membership", daemon=True)
    keeper.start()
    try:
        yield
    finally:
        membership.is_leaving.set()
        keeper.join()
        with suppress(StokerError):  # a router that cannot be told finds out by its checks
            membership.send("DELETE", _LEAVE_SECONDS)


def _message(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, LookupError, TypeError, OSError):
        return f"it answered {error.code}"
