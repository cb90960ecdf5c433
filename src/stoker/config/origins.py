"""Web origins, in the form in which browsers send them."""

import re

from stoker.protocol.errors import StokerError

# Any scheme, since editors and browser extensions have their own.
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def checked_origin(given: str) -> str:
    """Browsers' origins are compared with it as text, so one in another form would never match."""
    text = given.strip().lower()
    if text == "*":
        return text
    if (match := _ORIGIN.fullmatch(text)) is None:
        raise StokerError(
            "--allowed-origins takes * or origins like https://chat.example.com and "
            f"http://localhost:3000, in ASCII and with no path or wildcard, not {given!r}"
        )
    scheme, host, port = match.groups()
    is_default = port is None or int(port) == _DEFAULT_PORTS.get(scheme)
    return f"{scheme}://{host}" if is_default else f"{scheme}://{host}:{int(port)}"
