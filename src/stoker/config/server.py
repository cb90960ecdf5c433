"""The settings of a server."""

import re
from dataclasses import dataclass, field

from stoker.config.media import checked_domains
from stoker.protocol.errors import StokerError
from stoker.protocol.kv_transfer import WorkerRole

DEFAULT_QUEUE_SIZE = 1024
DEFAULT_MAX_REQUESTS = 4096  # of each kind, in a router
BUSY_STEP_FACTOR = 10  # times `stuck_timeout`, for a step that may well be computing

_MAX_SECONDS = 10**6
_MIN_KEY_LENGTH, _MIN_DISTINCT_CHARACTERS = 32, 8  # of the fleet key
# Any scheme, since editors and browser extensions have their own.
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    fleet_key: str | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()
    allowed_media_domains: tuple[str, ...] = ()  # the hosts from which images are fetched
    # A worker joins `router` with the admin key, or else with the fleet key.
    router: str | None = None
    admin_key: str | None = field(default=None, repr=False)
    advertise_url: str | None = None
    # An etcd URL under which a worker registers. It may hold a password.
    discover: str | None = field(default=None, repr=False)
    role: WorkerRole = "both"
    kv_transfer_bandwidth: float = 1000  # MB/s sent; 0 turns transfer off
    kv_transfer_timeout: float = 2  # seconds of a peer's silence
    worker_ca_certs: str | None = None  # of the other workers
    shutdown_timeout: float = 30  # seconds, as are the next two
    client_timeout: float = 60
    stuck_timeout: float = 60
    max_queued_requests: int = DEFAULT_QUEUE_SIZE  # for each model
    paces_steps: bool = True  # gives up some throughput, so that short requests start sooner
    ignore_unknown_parameters: bool = False
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0  # of clients: 0 none, 1 optional, 2 required
    ssl_ciphers: str | None = None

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
        elif self.router is not None and self.fleet_key is None:
            raise StokerError(
                "joining a router needs its admin key or the fleet key; "
                "set STOKER_ADMIN_KEY or STOKER_FLEET_KEY"
            )
        if self.fleet_key is not None:
            object.__setattr__(self, "fleet_key", _checked_fleet_key(self.fleet_key))
            if self.fleet_key in (*self.api_keys, self.admin_key):
                raise StokerError("the fleet key must differ from the API keys and the admin key")
        origins = tuple(map(_checked_origin, self.allowed_origins))
        object.__setattr__(self, "allowed_origins", origins)
        domains = checked_domains(self.allowed_media_domains)
        object.__setattr__(self, "allowed_media_domains", domains)
        self._check_limits()
        self._check_tls()
        self._check_transfer()

    @property
    def moves_kv(self) -> bool:
        return self.fleet_key is not None and self.kv_transfer_bandwidth > 0

    def _check_transfer(self) -> None:
        if not (speed := self.kv_transfer_bandwidth) >= 0:
            raise StokerError(f"--kv-transfer-bandwidth must be at least 0 MB/s, not {speed:g}")
        if self.role != "both" and not self.moves_kv:
            raise StokerError(
                f"--role {self.role} moves KV blocks, which needs --fleet-key, and a "
                "--kv-transfer-bandwidth above 0"
            )

    def _check_limits(self) -> None:
        for flag, seconds, least in (
            ("--shutdown-timeout", self.shutdown_timeout, 0),
            ("--client-timeout", self.client_timeout, 0.1),
            ("--stuck-timeout", self.stuck_timeout, 0.1),
            ("--kv-transfer-timeout", self.kv_transfer_timeout, 0.01),
        ):
            if not least <= seconds <= _MAX_SECONDS:
                raise StokerError(
                    f"{flag} must be from {least} to {_MAX_SECONDS} seconds, not {seconds:g}"
                )
        if (size := self.max_queued_requests) < 1:
            raise StokerError(f"--max-queued-requests must be at least 1, not {size}")

    def _check_tls(self) -> None:
        others = (self.ssl_keyfile, self.ssl_ca_certs, self.ssl_ciphers)
        if self.ssl_certfile is None and any(each is not None for each in others):
            raise StokerError("the other --ssl flags need --ssl-certfile")
        if self.ssl_cert_reqs not in (0, 1, 2):
            raise StokerError(f"--ssl-cert-reqs must be 0, 1 or 2, not {self.ssl_cert_reqs!r}")
        if self.ssl_cert_reqs and self.ssl_ca_certs is None:
            raise StokerError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against")


def _checked_fleet_key(given: str) -> str:
    """Anyone may ask for a proof and test guesses against it offline, so the key must be strong."""
    key = given.strip()
    is_strong = len(key) >= _MIN_KEY_LENGTH and len(set(key)) >= _MIN_DISTINCT_CHARACTERS
    if not (is_strong and key.isascii() and key.isprintable()):
        raise StokerError(
            f"the fleet key must be at least {_MIN_KEY_LENGTH} random characters of printable "
            "ASCII; make one with `openssl rand -hex 24`"
        )
    return key


def _checked_origin(given: str) -> str:
    """In the form that browsers send, since their Origin headers are compared with it as text."""
    text = given.strip().lower()
    if text == "*":
        return text
    if (match := _ORIGIN.fullmatch(text)) is None:
        raise StokerError(
            "--allowed-origins takes * or origins like https://chat.example.com and "
            f"http://localhost:3000, in ASCII and with no path or wildcard, not {given!r}"
        )
    scheme, host, port = match.groups()
    is_default = port is None or int(port) == _DEFAULT_PORTS.get(scheme)
    return f"{scheme}://{host}" if is_default else f"{scheme}://{host}:{int(port)}"
