"""The settings of a server."""

from dataclasses import dataclass

from stoker.core.errors import StokerError


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    api_keys: tuple[str, ...] = ()
    # A worker joins `router` with the admin key. A router admits the workers that have it.
    router: str | None = None
    admin_key: str | None = None
    advertise_url: str | None = None
    discover: str | None = None  # an etcd URL under which a worker registers

    def __post_init__(self) -> None:
        # HTTP strips a header's outer whitespace, so a key that kept it could never match.
        object.__setattr__(self, "api_keys", tuple(key.strip() for key in self.api_keys))
        if not self.host.strip() or not all(self.api_keys):
            raise StokerError("--host, --api-key and STOKER_API_KEY must not be empty")
        for port in (self.port, self.grpc_port or 0):
            if not isinstance(port, int) or not 0 <= port <= 65535:
                raise StokerError(f"a port must be from 0 to 65535, not {port!r}")
        if self.admin_key is not None:
            object.__setattr__(self, "admin_key", key := self.admin_key.strip())
            if not (key and key.isascii() and key.isprintable()):
                raise StokerError("the admin key must be printable ASCII, and not empty")
        elif self.router is not None:
            raise StokerError("joining a router needs its admin key; set STOKER_ADMIN_KEY")
