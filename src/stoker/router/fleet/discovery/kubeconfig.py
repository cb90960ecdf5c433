"""Kubeconfig files, merged as kubectl merges them.

The Kubernetes clients for Python that read all of these fields weigh 50 MB or more. No error here
quotes a value, since most of them are secrets.
"""

import base64
import os
import ssl
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from stoker.protocol.errors import StokerError
from stoker.router.fleet.discovery.http import tls_context
from stoker.utils.files import read_text

T = TypeVar("T")
Text = str | int | None  # YAML reads unquoted digits as a number


class Context(msgspec.Struct):
    cluster: Text = None
    user: Text = None
    namespace: Text = None


class Cluster(msgspec.Struct, rename="kebab"):
    server: str | None = None
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool | None = None
    tls_server_name: str | None = None
    proxy_url: str | None = None


class Variable(msgspec.Struct):
    name: str
    value: str


class Exec(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[Variable] | None = None


class AuthProvider(msgspec.Struct):
    name: str
    config: dict[str, Any] | None = None


class User(msgspec.Struct, rename="kebab"):
    token: Text = None
    token_file: str | None = msgspec.field(name="tokenFile", default=None)
    username: Text = None
    password: Text = None
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    exec: Exec | None = None
    auth_provider: AuthProvider | None = None


class _File(msgspec.Struct, rename="kebab"):
    """Entries are checked only once chosen, so that an unused one does no harm."""

    current_context: Text = None
    contexts: list[dict[str, Any]] | None = None
    clusters: list[dict[str, Any]] | None = None
    users: list[dict[str, Any]] | None = None


@dataclass(frozen=True, repr=False)
class Kubeconfig:
    """One context. A relative path in an entry starts at the folder of the entry's file."""

    namespace: str
    cluster: Cluster
    cluster_folder: Path
    user: User
    user_folder: Path

    @classmethod
    def read(cls, paths: Sequence[Path], context_name: str | None) -> "Kubeconfig":
        """The first file to set a value or define a name wins. Absent files are skipped."""
        files = {path: _read_file(path) for path in paths if path.is_file()}
        names = [context_name, *(file.current_context for file in files.values())]
        if not (name := next(filter(None, names), None)):
            raise StokerError("it is empty or malformed, with no current-context")
        if not (found := _find(files, "context", name, Context)):
            raise StokerError(f"it has no context named {name}")
        context, _ = found
        if not (cluster := _find(files, "cluster", context.cluster, Cluster)):
            raise StokerError(f"it has no cluster named {context.cluster}")
        if not cluster[0].server:
            raise StokerError(f"the cluster {context.cluster} names no server")
        user = _find(files, "user", context.user, User) or (User(), Path())
        return cls(str(context.namespace or "default"), *cluster, *user)

    @property
    def server(self) -> str:
        return str(self.cluster.server).rstrip("/")

    def tls(self, cert: str | None = None, key: str | None = None) -> ssl.SSLContext:
        """`cert` and `key` are PEM from a credential plugin, and replace the user's own."""
        if not self.server.startswith("https"):
            return tls_context(None)
        cluster, user = self.cluster, self.user
        ca_pem = decode_base64(cluster.certificate_authority_data, "certificate-authority-data")
        cert_pem = cert or decode_base64(user.client_certificate_data, "client-certificate-data")
        key_pem = key or decode_base64(user.client_key_data, "client-key-data")
        sources = {
            "certificate-authority": (ca_pem, self.cluster_folder, cluster.certificate_authority),
            "client-certificate": (cert_pem, self.user_folder, user.client_certificate),
            "client-key": (key_pem, self.user_folder, user.client_key),
        }
        # ssl reads a key only from a file. The folder is private, and goes as soon as it is read.
        with tempfile.TemporaryDirectory() as scratch:
            files: list[str | None] = []
            for field, (pem, folder, name) in sources.items():
                if pem:
                    folder, name = Path(scratch), f"{field}-data"
                    (folder / name).write_text(pem, encoding="utf-8")
                files.append(str(folder / name) if name else None)
            try:
                context = tls_context(*files)
            except StokerError as error:
                raise StokerError(str(error).replace(scratch + os.sep, "")) from None
        if cluster.insecure_skip_tls_verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def decode_base64(data: str | None, field: str) -> str:
    try:
        return base64.b64decode(data or "").decode()
    except ValueError:
        raise StokerError(f"{field} is not base64 of PEM text") from None


def convert(value: object, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:  # it names types and fields, and no values
        raise StokerError(f"{what} is malformed: {error}") from None


def _read_file(path: Path) -> _File:
    try:
        document = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # its text quotes the line
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1} of {path.name}" if mark else path.name
        raise StokerError(f"{place} is not valid YAML") from None
    return convert(document or {}, _File, path.name)


def _find(
    files: dict[Path, _File], kind: str, name: Text, struct: type[T]
) -> tuple[T, Path] | None:
    """The entry of that name, and the folder of its file."""
    for path, file in files.items():
        entries = getattr(file, f"{kind}s") or ()
        match [entry for entry in entries if str(entry.get("name")) == str(name)]:
            case [entry] if kind in entry:
                folder = path.absolute().parent
                return convert(entry[kind] or {}, struct, f"the {kind} {name}"), folder
            case [_]:
                raise StokerError(f"the entry {name} in {kind}s has no key {kind}")
            case [_, *_]:
                raise StokerError(f"{path.name} has several {kind}s named {name}")
    return None
