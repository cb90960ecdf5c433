"""The server's certificate, for HTTP and for gRPC, with errors that name the file at fault."""

import ssl
from pathlib import Path
from typing import NoReturn

from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError


def server_context(config: ServerConfig) -> ssl.SSLContext | None:
    """The TLS settings for one port. None if the server has no TLS."""
    if config.ssl_certfile is None:
        return None
    # OpenSSL's own errors do not say which file they mean.
    _check("--ssl-certfile", config.ssl_certfile, "CERTIFICATE")
    if config.ssl_keyfile is None:
        _check("without --ssl-keyfile, --ssl-certfile", config.ssl_certfile, "PRIVATE KEY")
    else:
        _check("--ssl-keyfile", config.ssl_keyfile, "PRIVATE KEY")
    if config.ssl_ca_certs is not None:
        _check("--ssl-ca-certs", config.ssl_ca_certs, "CERTIFICATE")
    certfile, keyfile = config.ssl_certfile, config.ssl_keyfile or config.ssl_certfile

    def refuse_password() -> NoReturn:  # or OpenSSL would wait for one at the terminal
        raise StokerError(f"the key in {keyfile} is encrypted; give one without a password")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    try:
        context.load_cert_chain(certfile, keyfile, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise StokerError(
                f"the key in {keyfile} does not belong to the certificate in {certfile}"
            ) from None
        raise StokerError(
            f"cannot use the certificate in {certfile} with the key in {keyfile}: {_cause(error)}"
        ) from None
    if config.ssl_ca_certs is not None:
        try:
            context.load_verify_locations(config.ssl_ca_certs)
        except ssl.SSLError as error:
            raise StokerError(f"--ssl-ca-certs {config.ssl_ca_certs}: {_cause(error)}") from None
    if config.ssl_ciphers is not None:
        try:
            context.set_ciphers(config.ssl_ciphers)
        except ssl.SSLError:
            raise StokerError(f"--ssl-ciphers {config.ssl_ciphers} selects no cipher") from None
    return context


def _check(flag: str, path: str, label: str) -> None:
    try:
        pem = Path(path).read_bytes()
    except OSError as error:
        raise StokerError(f"{flag} {path} cannot be read: {error.strerror}") from None
    if f"{label}-----".encode() not in pem:
        raise StokerError(f"{flag} {path} holds no {label.lower()} in PEM format")


def _cause(error: ssl.SSLError) -> str:
    return (error.reason or "the PEM data is damaged").replace("_", " ").lower()
