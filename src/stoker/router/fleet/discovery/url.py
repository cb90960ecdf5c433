"""The parts of a `--discover` URL. Errors never quote one whole, since it may hold a password."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote

from stoker.protocol.errors import StokerError
from stoker.protocol.kv_events.events import MAX_RANKS

_HOST_AND_PORT = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)(?::(\d{1,5}))?")


@dataclass(frozen=True)
class DiscoveryUrl:
    scheme: str
    authority: str  # without the user and password
    path: str  # without the outer slashes
    options: Mapping[str, str]
    user: str | None
    password: str | None = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        scheme, _, rest = text.strip().partition("://")
        if scheme not in ("k8s", "etcd", "dns") or not rest.isprintable():
            raise StokerError(
                "--discover must be like k8s://NAMESPACE?selector=app=NAME, "
                "etcd://HOST:PORT/PREFIX or dns://NAME:PORT"
            )
        # Up to the last @, so that no part of a password is ever taken for a host or a path.
        credentials, at, rest = rest.rpartition("@")
        if at and scheme != "etcd":
            raise StokerError(f"{scheme}:// takes no user or password; write any other @ as %40")
        if set(credentials) & set("/?"):
            raise StokerError("in --discover, write a password's / as %2F, ? as %3F, and @ as %40")
        user, colon, password = credentials.partition(":")
        location, _, query = rest.partition("?")
        authority, _, path = location.partition("/")
        options: dict[str, str] = {}
        for name, _, value in (part.partition("=") for part in query.split("&") if part):
            if name in options or not value:
                raise StokerError(f"the option {name!r} of {scheme}:// needs one value")
            options[name] = unquote(value)
        return cls(
            scheme,
            authority,
            unquote(path).strip("/"),
            options,
            unquote(user) if at else None,
            unquote(password) if colon else None,
        )

    def check_options(self, known: Collection[str]) -> None:
        if unknown := self.options.keys() - known:
            raise StokerError(
                f"{self.scheme}:// has no option {min(unknown)!r}; it has {', '.join(known)}"
            )

    def number(self, name: str, default: int, highest: int, lowest: int = 1) -> int:
        text = self.options.get(name, str(default))
        if not (re.fullmatch(r"[0-9]{1,9}", text) and lowest <= int(text) <= highest):
            raise StokerError(f"{name} must be from {lowest} to {highest}, not {text!r}")
        return int(text)

    def ranks(self) -> int:
        return self.number("ranks", 1, MAX_RANKS)

    def choice(self, name: str, *allowed: str) -> str:
        """The value of an option. The first of `allowed` is the default."""
        if (text := self.options.get(name, allowed[0])) not in allowed:
            raise StokerError(f"{name} must be {' or '.join(allowed)}, not {text!r}")
        return text


def host_and_port(text: str, default_port: int) -> tuple[str, int]:
    match = _HOST_AND_PORT.fullmatch(text)
    if match is None or not 0 < (port := int(match[2] or default_port)) < 2**16:
        # Not quoted: with its @HOST left out, this is a user and a password.
        raise StokerError("--discover needs a host like NAME:PORT, with a port from 1 to 65535")
    return match[1].strip("[]"), port
