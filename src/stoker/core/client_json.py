"""JSON from clients: a body, or JSON text inside one."""

import re
from typing import Any

import pydantic_core

Json = dict[str, Any]  # an object

_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(f"{_HIGH}(?!{_LOW})|{_LOW}(?<!{_HIGH}{_LOW})".encode())


def parse_client_json(text: str | bytes, *, allow_inf_nan: bool = False) -> Any:
    """Raises ValueError, also for nesting past 200 levels.

    An escaped lone surrogate, which JavaScript writes for a string that was cut inside an emoji,
    becomes U+FFFD. Whatever this returns can thus be encoded, and walked by recursive code.
    """
    try:
        data = text.encode() if isinstance(text, str) else text
        return pydantic_core.from_json(_without_lone_surrogates(data), allow_inf_nan=allow_inf_nan)
    except UnicodeEncodeError:
        raise ValueError("the text holds a lone surrogate") from None
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", "it nests deeper than 200 levels")
        raise ValueError(cause) from None


def _without_lone_surrogates(data: bytes) -> bytes:
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    # Once escaped backslashes are spelled another way, each backslash begins an escape.
    plain = data.replace(b"\\\\", b"\\u005c")
    mended, count = _LONE_SURROGATE.subn(rb"\\ufffd", plain)
    return mended if count else data
