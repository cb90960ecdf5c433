"""A worker as the operator names it: `URL[,events=ENDPOINT][,replay=ENDPOINT][,ranks=N]`."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import MAX_RANKS
from stoker.utils.addresses import netloc

_OPTIONS = ("events", "replay", "ranks")
_WILDCARDS = ("*", "0.0.0.0", "[::]", "::")
_LOOPBACKS = ("[::1]", "::1", "127.0.0.1", "localhost")


@dataclass(frozen=True)
class Address:
    url: str  # without a final slash or /v1
    events: str | None = None
    replay: str | None = None
    ranks: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        url, *rest = (part.strip() for part in text.split(","))
        options = dict(part.partition("=")[::2] for part in rest)
        if unknown := options.keys() - _OPTIONS:
            raise StokerError(
                f"--worker has no option {min(unknown)!r}; it has {', '.join(_OPTIONS)}. "
                "Repeat --worker for each worker"
            )
        ranks = options.get("ranks", "1")
        if not ranks.isdecimal() or not 1 <= int(ranks) <= MAX_RANKS:
            raise StokerError(f"ranks must be from 1 to {MAX_RANKS}, not {ranks!r}")
        if "replay" in options and "events" not in options:
            raise StokerError("a worker with replay= needs events= too")
        for endpoint in (options[name] for name in ("events", "replay") if name in options):
            tcp = re.fullmatch(r"tcp://\S+:(\d{1,5})", endpoint)
            is_tcp = tcp and 0 < int(tcp[1]) <= 2**16 - int(ranks)
            if not is_tcp and not endpoint.startswith("ipc://"):
                raise StokerError(f"{endpoint!r} is not an endpoint like tcp://127.0.0.1:5557")
        return cls(_base_url(url), options.get("events"), options.get("replay"), int(ranks))

    @classmethod
    def of_url(cls, url: str) -> Self:
        return cls(_base_url(url))

    @property
    def pod_names(self) -> tuple[str, str]:
        """What the worker may call itself in a KV event's topic."""
        parts = urlsplit(self.url)
        return parts.netloc, parts.hostname or ""

    def reach(self, endpoint: str, rank: int = 0, *, is_given: bool = False) -> str:
        """An endpoint as seen from here. Each rank has its own port.

        Loopback means the worker's machine, unless the endpoint `is_given` by the operator.
        """
        if not endpoint.startswith("tcp://"):
            return endpoint
        host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
        if host in _WILDCARDS or (host in _LOOPBACKS and not is_given):
            host = self.pod_names[1]
        return f"tcp://{netloc(host.strip('[]'), int(port) + rank)}"


def _base_url(given: str) -> str:
    url = given if "://" in given else f"http://{given}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if "@" in url:  # the URL goes into logs and response headers
        raise StokerError("a worker's URL must not hold a password; use --worker-api-key")
    if not is_valid or not (url.isascii() and url.isprintable()) or set(url) & set(" ?#"):
        raise StokerError(f"{given!r} is not a worker's URL, like http://127.0.0.1:8001")
    return url.rstrip("/").removesuffix("/v1")
