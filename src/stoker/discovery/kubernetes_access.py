"""Where the API server is and who asks it: a Pod's service account, or a kubeconfig."""

import asyncio
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stoker.core.addresses import netloc
from stoker.core.errors import StokerError
from stoker.core.files import read_text
from stoker.discovery.http import tls_context
from stoker.discovery.url import DiscoveryUrl

_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_PLUGIN_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class Access:
    server: str  # a URL
    namespace: str  # for a source that names none
    tls: ssl.SSLContext
    authorization: str | None = field(repr=False)
    tls_name: str | None = None
    proxy: str | None = field(default=None, repr=False)


class Credentials(Protocol):
    async def read(self) -> Access:
        """Anew each time, since tokens and certificates are rotated."""


def find_credentials(url: DiscoveryUrl) -> Credentials:
    """In kubectl's order, except that a Pod's account comes before the home folder's file."""
    context, folder = url.options.get("context"), url.options.get("service_account")
    if folder and (context or "kubeconfig" in url.options):
        raise StokerError("give either service_account= or a kubeconfig= and context=")
    paths = url.options.get("kubeconfig") or os.environ.get("KUBECONFIG")
    if folder or (os.environ.get("KUBERNETES_SERVICE_HOST") and not (paths or context)):
        return _ServiceAccount(Path(folder or _SERVICE_ACCOUNT))
    return _Kubeconfig(paths or "~/.kube/config", context)


class _ServiceAccount:
    def __init__(self, folder: Path) -> None:
        host = os.environ.get("KUBERNETES_SERVICE_HOST")
        port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        if not (host and port.isdecimal()):
            raise StokerError("a service account needs KUBERNETES_SERVICE_HOST and its _PORT")
        if not (folder / "token").is_file():
            raise StokerError(
                f"there is no token in {folder}; the Pod needs automountServiceAccountToken"
            )
        self._server = f"https://{netloc(host, int(port))}"
        self._folder = folder

    async def read(self) -> Access:
        return Access(
            server=self._server,
            namespace=read_text(self._folder / "namespace").strip(),
            tls=tls_context(str(self._folder / "ca.crt")),
            authorization=f"Bearer {read_text(self._folder / 'token').strip()}",
        )


class _Kubeconfig:
    def __init__(self, paths: str, context: str | None) -> None:
        if not any(Path(each).expanduser().is_file() for each in paths.split(os.pathsep)):
            raise StokerError(
                f"there is no kubeconfig at {paths}; run in a Pod, set KUBECONFIG, "
                "or add kubeconfig=FILE to --discover"
            )
        # Now, since on the event loop this import would stall every request.
        from kubernetes_asyncio.client import Configuration
        from kubernetes_asyncio.config import load_kube_config

        self._new_settings, self._load = Configuration, load_kube_config
        self._paths = paths
        self._context = context

    async def read(self) -> Access:
        settings = self._new_settings()
        try:
            async with asyncio.timeout(_PLUGIN_SECONDS):
                loader = await self._load(self._paths, self._context, settings, False)
            namespace = (loader.current_context or {})["context"].get("namespace")
        except Exception as error:
            raise StokerError(f"cannot use the kubeconfig {self._paths}: {_cause(error)}") from None
        if not settings.host:
            raise StokerError(f"the kubeconfig {self._paths} names no server")
        tls = tls_context(settings.ssl_ca_cert, settings.cert_file, settings.key_file)
        if not settings.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        authorization = next(iter(settings.api_key.values()), None)
        return Access(
            server=settings.host,
            namespace=namespace or "default",
            tls=tls,
            authorization=authorization and authorization.strip(),
            tls_name=settings.tls_server_name,
            proxy=settings.proxy,
        )


def _cause(error: Exception) -> str:
    """The library's messages go on to quote parts of the file, with the secrets in them."""
    text = str(error)
    if mark := getattr(error, "problem_mark", None):
        return f"line {mark.line + 1} is not valid YAML"
    if isinstance(error, TimeoutError):
        return "its credential plugin did not answer in time"
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}"
    if text.startswith("Invalid kube-config file. "):
        return text.partition(". ")[2].partition(" in ")[0].replace("Expected", "it has no", 1)
    if text.startswith(("File does not exist", "exec: process returned")):
        return text.splitlines()[0]
    return "it is malformed; try it with kubectl"
