"""Whose certificates the router accepts from https workers."""

import re
import ssl
from pathlib import Path

from stoker.protocol.errors import StokerError

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


def trusting(ca_certs: str) -> ssl.SSLContext:
    """Trusts the CAs of a PEM file, and no others."""
    try:
        text = Path(ca_certs).read_text("ascii", "ignore")
    except OSError as error:
        raise StokerError(f"cannot read --worker-ca-certs {ca_certs}: {error.strerror}") from None
    if not (certificates := _CERTIFICATE.findall(text)):
        raise StokerError(f"--worker-ca-certs {ca_certs} holds no certificate in PEM format")
    try:
        return ssl.create_default_context(cadata="\n".join(certificates))
    except ssl.SSLError:
        raise StokerError(f"--worker-ca-certs {ca_certs} holds a damaged certificate") from None
