"""The warning for a port that other machines can use without a key."""

import logging

from stoker.config.server import ServerConfig
from stoker.utils.addresses import is_loopback

logger = logging.getLogger(__name__)


def warn_if_exposed(config: ServerConfig, port_name: str) -> None:
    needs_certificate = config.ssl_cert_reqs == 2
    if not (config.api_keys or needs_certificate or is_loopback(config.host)):
        logger.warning(
            "%s is open beyond this machine and has no key, so anyone who can reach it can use "
            "it; set --api-key, or listen on 127.0.0.1",
            port_name,
        )
