"""What etcd and Kubernetes share: JSON over HTTP, with watches as streams of lines."""

import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec

from stoker.protocol.errors import StokerError, UnavailableError, connection_failure, first_line

T = TypeVar("T")

_MAX_LINE_BYTES = 2**26


def tls_context(ca: str | None, cert: str | None = None, key: str | None = None) -> ssl.SSLContext:
    """A client context from PEM files. Without `ca`, the system's authorities are trusted."""
    for name in filter(None, (ca, cert, key)):
        if not Path(name).is_file():
            raise StokerError(f"there is no file {name}")
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise StokerError(f"cannot read certificates from {ca}: {first_line(error)}") from None
    # Python 3.13 turns this on, and it refuses the authorities that older clusters were given.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if cert is not None:
        try:
            context.load_cert_chain(cert, key, password="")  # never prompts
        except OSError as error:
            raise StokerError(
                f"cannot use the certificate {cert} with the key in {key or cert}, "
                f"which must be PEM without a passphrase: {first_line(error)}"
            ) from None
    return context


@contextmanager
def reaching(server: str) -> Iterator[None]:
    """Turns connection errors into StokerError, or UnavailableError if waiting may cure them."""
    try:
        yield
    except aiohttp.ClientConnectorCertificateError as error:
        cause = getattr(error.certificate_error, "verify_message", "it is invalid")
        raise StokerError(f"the certificate of {server} is not trusted: {cause}") from None
    except aiohttp.ClientConnectorError as error:
        cause = connection_failure(error.os_error)
        raise UnavailableError(f"cannot reach {server}: {cause}") from None
    except TimeoutError:
        raise UnavailableError(f"{server} did not answer in time") from None
    except (aiohttp.ClientError, OSError) as error:
        # Their own text is left out, since some of these quote the request's headers.
        hint = ""
        if isinstance(cause := error.__cause__ or error, ssl.SSLError):
            hint = f": {cause.reason}"
        raise UnavailableError(f"the connection to {server} broke{hint}") from None


def decode(data: bytes, kind: type[T], server: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind, strict=False)  # etcd quotes its integers
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StokerError(f"the answer of {server} cannot be read: {error}") from None


async def lines(response: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
    """Yields whole lines, batched as they arrive. aiohttp's own reader refuses long lines."""
    rest = b""
    async for chunk in response.content.iter_any():
        *whole, rest = (rest + chunk).split(b"\n")
        if len(rest) > _MAX_LINE_BYTES:
            raise StokerError(f"a watch sent an event of over {_MAX_LINE_BYTES} bytes")
        if batch := [line for line in whole if line.strip()]:
            yield batch
