"""The few fields of a Pod that say whether it serves, and at which ports."""

import re
from dataclasses import dataclass
from typing import Self

import msgspec

from stoker.protocol.errors import StokerError
from stoker.router.fleet.discovery.source import describe_worker
from stoker.router.fleet.discovery.url import DiscoveryUrl

_DEFAULT_PORT = 8000
_USUAL_NAMES = {"port": "http", "events": "kv-events", "replay": "kv-replay"}  # by option


class Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None


class _Port(msgspec.Struct, rename="camel"):
    container_port: int
    name: str = ""
    protocol: str = "TCP"


class _Container(msgspec.Struct):
    ports: list[_Port] = []


class _Spec(msgspec.Struct, rename="camel"):
    containers: list[_Container] | None = None
    init_containers: list[_Container] = []  # sidecars are among these


class _Condition(msgspec.Struct):
    type: str
    status: str


class _Status(msgspec.Struct, rename={"pod_ip": "podIP"}):
    phase: str = ""
    pod_ip: str = ""
    conditions: list[_Condition] = []


class Pod(msgspec.Struct):
    metadata: Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def is_serving(self) -> bool:
        """A Pod stays Ready for a while after it is told to end."""
        return (
            _Condition("Ready", "True") in self.status.conditions
            and self.metadata.deletion_timestamp is None
            and self.status.phase not in ("Succeeded", "Failed")
            and bool(self.status.pod_ip)
        )


@dataclass(frozen=True)
class PortChoice:
    given: dict[str, int | str]  # by option: a number, or the name of a container's port
    scheme: str
    ranks: int

    @classmethod
    def of(cls, url: DiscoveryUrl) -> Self:
        given: dict[str, int | str] = {}
        for option in _USUAL_NAMES.keys() & url.options.keys():
            is_name = re.fullmatch(r"[a-z0-9-]*[a-z][a-z0-9-]*", url.options[option])
            given[option] = url.options[option] if is_name else url.number(option, 0, 65535)
        return cls(given, url.choice("scheme", "http", "https"), url.ranks())

    def worker(self, pod: Pod) -> str:
        containers = [*pod.spec.init_containers, *(pod.spec.containers or ())]
        declared = [port for each in containers for port in each.ports if port.protocol == "TCP"]
        named = {port.name: port.container_port for port in reversed(declared)}
        chosen = {option: named[name] for option, name in _USUAL_NAMES.items() if name in named}
        for option, port in self.given.items():
            if isinstance(port, str) and port not in named:
                raise StokerError(f"it has no port named {port}")
            chosen[option] = named[port] if isinstance(port, str) else port
        others = {port.container_port for port in declared} - set(chosen.values())
        http_port = chosen.pop("port", None) or _only(others)
        return describe_worker(self.scheme, pod.status.pod_ip, http_port, chosen, self.ranks)


def _only(ports: set[int]) -> int:
    if len(ports) > 1 and _DEFAULT_PORT not in ports:
        raise StokerError("it has several ports; name one http, or add port= to --discover")
    return min(ports) if len(ports) == 1 else _DEFAULT_PORT
