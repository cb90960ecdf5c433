"""Authentication between a router and a worker: the fleet key, API keys and TLS."""

import re
import ssl
from pathlib import Path

from stoker.protocol.errors import RequestError, StokerError
from stoker.protocol.fleet_key import Challenge, FleetKeyError
from stoker.protocol.kv_transfer import Heirs, TransferPlan, signed_header
from stoker.router.remotes.connection import Connection, KeyRefusedError, MissingRouteError

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


class WorkerKeys:
    def __init__(self, api_key: str | None, fleet_key: str | None, may_be_keyless: bool) -> None:
        self._api_key = api_key
        self._fleet_key = fleet_key
        self._may_be_keyless = may_be_keyless
        self.is_proven = False

    async def authenticate(self, connection: Connection) -> None:
        """Gives the connection its bearer token, or raises if the worker must not be used."""
        token = None
        if self._fleet_key is not None:
            challenge = Challenge(self._fleet_key, "worker")
            token = challenge.bearer_token(await _hello(connection, challenge.path))
            if token is None and not self._may_be_keyless:
                raise FleetKeyError(
                    "it has no fleet key; give it the router's --fleet-key or, if it is not "
                    "Stoker, start the router with --allow-keyless-workers"
                )
        self.is_proven = token is not None
        connection.bearer_token = token or self._api_key

    def signed(self, value: TransferPlan | Heirs) -> str:
        """As a header, for a worker that has proven that it has the fleet key."""
        assert self._fleet_key is not None
        return signed_header(self._fleet_key, value)


def worker_tls_context(ca_certs: str) -> ssl.SSLContext:
    """Trusts the CAs of a PEM file, and no others."""
    try:
        text = Path(ca_certs).read_text("ascii", "ignore")
    except OSError as error:
        raise StokerError(f"cannot read --worker-ca-certs {ca_certs}: {error.strerror}") from None
    if not (certificates := _CERTIFICATE.findall(text)):
        raise StokerError(f"--worker-ca-certs {ca_certs} holds no certificate in PEM format")
    try:
        return ssl.create_default_context(cadata="\n".join(certificates))
    except ssl.SSLError:
        raise StokerError(f"--worker-ca-certs {ca_certs} holds a damaged certificate") from None


async def _hello(connection: Connection, path: str) -> bytes:
    """The answer to a challenge; empty if the server lacks the route, or wants an API key first."""
    try:
        return await connection.fetch(path)
    except (MissingRouteError, KeyRefusedError, RequestError):
        return b""
