"""Where the API server is and who asks it: a Pod's service account, or a kubeconfig."""

import asyncio
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from stoker.protocol.errors import StokerError
from stoker.router.fleet.discovery.http import tls_context
from stoker.router.fleet.discovery.kubeconfig import Kubeconfig
from stoker.router.fleet.discovery.kubeconfig_login import log_in
from stoker.router.fleet.discovery.url import DiscoveryUrl
from stoker.utils.addresses import netloc
from stoker.utils.files import read_text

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
        """Reads the files anew each time, since tokens and certificates are rotated."""


def find_credentials(url: DiscoveryUrl) -> Credentials:
    """Looks in kubectl's order, except that a Pod's account comes before ~/.kube/config."""
    context, folder = url.options.get("context"), url.options.get("service_account")
    if folder and (context or "kubeconfig" in url.options):
        raise StokerError("give either service_account= or a kubeconfig= and context=")
    paths = url.options.get("kubeconfig") or os.environ.get("KUBECONFIG")
    if folder or (os.environ.get("KUBERNETES_SERVICE_HOST") and not (paths or context)):
        return _ServiceAccount(Path(folder or _SERVICE_ACCOUNT))
    return _KubeconfigFiles(paths or "~/.kube/config", context)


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


class _KubeconfigFiles:
    def __init__(self, paths: str, context: str | None) -> None:
        self._name = paths
        self._paths = [Path(each).expanduser() for each in paths.split(os.pathsep)]
        self._context = context
        if not any(path.is_file() for path in self._paths):
            raise StokerError(
                f"there is no kubeconfig at {paths}; run in a Pod, set KUBECONFIG, "
                "or add kubeconfig=FILE to --discover"
            )

    async def read(self) -> Access:
        try:
            config = await asyncio.to_thread(Kubeconfig.read, self._paths, self._context)
            async with asyncio.timeout(_PLUGIN_SECONDS):
                login = await log_in(config.user, config.user_folder)
            return Access(
                server=config.server,
                namespace=config.namespace,
                tls=await asyncio.to_thread(config.tls, login.cert, login.key),
                authorization=login.authorization,
                tls_name=config.cluster.tls_server_name or None,
                proxy=config.cluster.proxy_url or None,
            )
        except TimeoutError:
            cause = "its credential plugin did not answer in time"
        except (StokerError, OSError) as error:
            cause = str(error)
        raise StokerError(f"cannot use the kubeconfig {self._name}: {cause}")
