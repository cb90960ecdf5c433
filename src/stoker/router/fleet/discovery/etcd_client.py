"""etcd's v3 API, through the JSON gateway on its client port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from ssl import SSLContext
from typing import Any, Self, TypeVar

import aiohttp
import msgspec

from stoker.protocol.errors import StokerError, UnavailableError
from stoker.router.fleet.discovery.http import decode, reaching, tls_context
from stoker.router.fleet.discovery.url import DiscoveryUrl, host_and_port
from stoker.utils.addresses import netloc
from stoker.utils.files import read_text

T = TypeVar("T")

_OPTIONS = ("tls", "cacert", "cert", "key", "password_file", "ttl")
_CALL_SECONDS = 3
_MAX_ERROR_BYTES = 2**12
# Without this, a member that is cut off from the others keeps a watch open, and silent.
_NEEDS_LEADER = {"Grpc-Metadata-hasleader": "true"}


@dataclass(frozen=True, kw_only=True)
class EtcdConfig:
    name: str  # the URL, without credentials and options
    members: tuple[tuple[str, int], ...]
    prefix: bytes  # of the workers' keys
    ttl: int  # seconds
    uses_tls: bool
    tls_files: tuple[str | None, str | None, str | None]  # authority, certificate, key
    user: str | None
    password: str | Path | None = field(repr=False)

    @classmethod
    def of(cls, url: DiscoveryUrl) -> Self:
        url.check_options(_OPTIONS)
        ca, cert, key, password_file = map(url.options.get, _OPTIONS[1:5])
        if key and not cert:
            raise StokerError("etcd's key= needs cert= too")
        num_passwords = bool(url.password) + bool(password_file)
        if num_passwords != bool(url.user) or url.user == "":
            raise StokerError("give etcd's user as USER:PASSWORD@, or as USER@ with password_file=")
        members = tuple(host_and_port(each, 2379) for each in url.authority.split(","))
        path = url.path or "stoker"
        config = cls(
            name=f"etcd://{url.authority}/{path}",
            members=members,
            prefix=f"/{path}/workers/".encode(),
            ttl=url.number("ttl", 10, lowest=2, highest=3600),
            uses_tls=url.choice("tls", *(["true"] if ca or cert else ["false", "true"])) == "true",
            tls_files=(ca, cert, key),
            user=url.user,
            password=Path(password_file) if password_file else url.password,
        )
        config.read_tls()  # so that a missing file is an error at the start
        config.read_password()
        return config

    def read_tls(self) -> SSLContext | None:
        return tls_context(*self.tls_files) if self.uses_tls else None

    def read_password(self) -> str | None:
        if isinstance(self.password, Path):
            return read_text(self.password).strip("\r\n")
        return self.password


class Pair(msgspec.Struct):
    key: bytes
    value: bytes = b""


class _Header(msgspec.Struct):
    revision: int


class Range(msgspec.Struct):
    header: _Header
    kvs: list[Pair] = []


class _Token(msgspec.Struct):
    token: str


class EtcdClient:
    """Stays with a member until it fails. Files are then read again, in case they were renewed."""

    def __init__(self, config: EtcdConfig) -> None:
        self._config = config
        self._members = [netloc(*member) for member in config.members]
        self._session: aiohttp.ClientSession | None = None
        self._token: str | None = None  # empty where etcd asks for none

    @property
    def server(self) -> str:
        return f"etcd at {self._members[0]}"

    async def aclose(self) -> None:
        session, self._session, self._token = self._session, None, None
        if session is not None:
            await session.close()

    async def call(self, method: str, body: object, kind: type[T]) -> T:
        """Tries each member in turn."""
        for _ in self._members[1:]:
            try:
                return await self._call(method, body, kind)
            except UnavailableError:
                continue
        return await self._call(method, body, kind)

    @asynccontextmanager
    async def open(
        self, method: str, body: object, seconds: float | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            with reaching(self.server):
                async with await self._send_as_user(method, body, seconds) as response:
                    yield response
        except StokerError:
            await self.aclose()
            self._members.append(self._members.pop(0))
            raise

    async def _call(self, method: str, body: object, kind: type[T]) -> T:
        async with self.open(method, body, _CALL_SECONDS) as response:
            return decode(await response.read(), kind, self.server)

    async def _send_as_user(
        self, method: str, body: object, seconds: float | None
    ) -> aiohttp.ClientResponse:
        if self._token is not None:
            try:
                return await self._send(method, body, seconds)
            except UnavailableError:
                raise
            except StokerError:  # tokens expire, and none outlives a restart or a change of roles
                self._token = None
        self._token = await self._authenticate()
        return await self._send(method, body, seconds)

    async def _authenticate(self) -> str:
        if self._config.user is None:
            return ""
        body = {"name": self._config.user, "password": self._config.read_password()}
        try:
            async with await self._send("auth/authenticate", body, _CALL_SECONDS) as response:
                return decode(await response.read(), _Token, self.server).token
        except StokerError as error:
            if "authentication is not enabled" in str(error):
                return ""
            raise

    async def _send(
        self, method: str, body: object, seconds: float | None
    ) -> aiohttp.ClientResponse:
        if self._session is None:
            connector = aiohttp.TCPConnector(ssl=self._config.read_tls() or True)
            self._session = aiohttp.ClientSession(connector=connector, headers=_NEEDS_LEADER)
        response = await self._session.post(
            f"{'https' if self._config.uses_tls else 'http'}://{self._members[0]}/v3/{method}",
            data=msgspec.json.encode(body),  # bytes become base64, as the gateway wants
            headers={"Authorization": self._token} if self._token else None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CALL_SECONDS),
        )
        if response.status == 200:
            return response
        async with response:
            text = (await response.content.read(_MAX_ERROR_BYTES)).decode(errors="replace")
        try:
            message = error_message(msgspec.json.decode(text))
        except msgspec.DecodeError:
            message = " ".join(text.split())[:200]
        if response.status >= 500 or response.status in (408, 429):
            raise UnavailableError(f"{self.server} is not available: {message}")
        if "user name is empty" in message:
            message = "it needs a user, as in etcd://USER:PASSWORD@HOST"
        raise StokerError(f"{self.server} refuses: {message or response.status}")


def error_message(body: Any) -> str:
    """Releases of etcd nest it in different ways."""
    while isinstance(body, dict):
        body = body.get("message") or body.get("error")
    return str(body or "").removeprefix("etcdserver: ")
