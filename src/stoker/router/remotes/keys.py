"""What a router shows a worker, and what the worker must show it first."""

from stoker.protocol.errors import RequestError
from stoker.protocol.fleet_key import Challenge, FleetKeyError
from stoker.router.remotes.connection import Connection, KeyRefusedError, MissingRouteError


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


async def _hello(connection: Connection, path: str) -> bytes:
    """Empty if the server has no such route. Some check their API key before they look."""
    try:
        return await connection.fetch(path)
    except (MissingRouteError, KeyRefusedError, RequestError):
        return b""
