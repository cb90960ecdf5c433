"""From a `--discover` URL to its source. Each kind is imported only when it is named."""

from stoker.router.fleet.discovery.source import Source
from stoker.router.fleet.discovery.url import DiscoveryUrl


def open_source(text: str) -> Source:
    url = DiscoveryUrl.parse(text)
    if url.scheme == "k8s":
        from stoker.router.fleet.discovery.kubernetes import KubernetesSource

        return KubernetesSource(url)
    if url.scheme == "etcd":
        from stoker.router.fleet.discovery.etcd import EtcdSource
        from stoker.router.fleet.discovery.etcd_client import EtcdConfig

        return EtcdSource(EtcdConfig.of(url))
    from stoker.router.fleet.discovery.dns import DnsSource

    return DnsSource(url)
