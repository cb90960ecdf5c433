"""The server's certificate, for HTTP and for gRPC, with errors that name the file at fault."""

import codecs
import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from stoker.config.server import ServerConfig
from stoker.protocol.errors import StokerError


class Pems(NamedTuple):
    key: bytes
    chain: bytes
    authorities: bytes | None  # which vouch for clients


def read_pems(config: ServerConfig) -> Pems | None:
    """The key and the certificates, for gRPC. None if the server has no TLS."""
    if config.ssl_certfile is None:
        return None
    chain = _read("--ssl-certfile", config.ssl_certfile, "CERTIFICATE")
    if config.ssl_keyfile is None:
        key = _read("without --ssl-keyfile, --ssl-certfile", config.ssl_certfile, "PRIVATE KEY")
    else:
        key = _read("--ssl-keyfile", config.ssl_keyfile, "PRIVATE KEY")
    authorities = None
    if config.ssl_ca_certs is not None:
        authorities = _read("--ssl-ca-certs", config.ssl_ca_certs, "CERTIFICATE")
    return Pems(key, chain, authorities)


def server_context(config: ServerConfig) -> ssl.SSLContext | None:
    """The TLS settings for HTTP. None if the server has no TLS."""
    if config.ssl_certfile is None:
        return None
    read_pems(config)  # OpenSSL's own errors do not say which file they mean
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


def _read(flag: str, path: str, label: str) -> bytes:
    try:
        pem = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise StokerError(f"{flag} {path} cannot be read: {error.strerror}") from None
    if f"{label}-----".encode() not in pem:
        raise StokerError(f"{flag} {path} holds no {label.lower()} in PEM format")
    return pem


def _cause(error: ssl.SSLError) -> str:
    return (error.reason or "the PEM data is damaged").replace("_", " ").lower()
