"""The hosts from which images may be fetched."""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address

from stoker.protocol.errors import StokerError

_HOST_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")


def checked_domains(given: object) -> tuple[str, ...]:
    """In the form that a parsed URL has, since its host is compared with them as text."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise StokerError("allowed_media_domains must be a list of host names")
    return tuple(map(_checked_domain, given))


def _checked_domain(given: object) -> str:
    text = str(given).strip().lower().removesuffix(".")
    with suppress(ValueError):
        return str(ip_address(text.strip("[]")))
    if not _HOST_NAME.fullmatch(text):
        raise StokerError(
            "--allowed-media-domains takes host names like images.example.com, in ASCII and with "
            f"no scheme, port, path or wildcard, not {given!r}"
        )
    return text
