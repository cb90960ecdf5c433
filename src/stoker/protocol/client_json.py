"""JSON from clients: a body, or JSON text inside one."""

import re
from functools import partial
from typing import Any

import pydantic_core

from stoker.protocol.json_slices import SLICE_BYTES, Limits, parse_in_slices

Json = dict[str, Any]  # an object

MAX_BODY_BYTES = 16 * 2**20
# A parsed container or string takes a hundred bytes and more, however short its text.
LIMITS = Limits(containers=2**18, strings=2**20)

_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATES = re.compile(f"({_HIGH}{_LOW})|{_HIGH}|{_LOW}".encode())


def parse_client_json(
    text: str | bytes, *, allow_inf_nan: bool = False, limits: Limits = LIMITS
) -> Any:
    """Raises ValueError, also for nesting past 200 levels; past `limits`, it is a TooLargeError.

    An escaped lone surrogate, which JavaScript writes for a string that was cut inside an emoji,
    becomes U+FFFD. So the result can always be encoded as UTF-8, and walked by recursive code.
    """
    try:
        data = text.encode() if isinstance(text, str) else text
    except UnicodeEncodeError:
        raise ValueError("the text holds a lone surrogate") from None
    parse = partial(_parse, allow_inf_nan=allow_inf_nan)
    return parse(data) if len(data) <= SLICE_BYTES else parse_in_slices(data, parse, limits)


def _parse(data: bytes, allow_inf_nan: bool) -> Any:
    try:
        try:
            return pydantic_core.from_json(data, allow_inf_nan=allow_inf_nan)
        except ValueError:
            mended = _without_lone_surrogates(data)
            return pydantic_core.from_json(mended, allow_inf_nan=allow_inf_nan)
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", "it nests deeper than 200 levels")
        raise ValueError(cause) from None


def _without_lone_surrogates(data: bytes) -> bytes:
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    # Once escaped backslashes are written another way, each backslash begins an escape.
    plain = data.replace(b"\\\\", b"\\u005c")
    # With a callback for the replacement, other threads can take the GIL at each match.
    mended = _SURROGATES.sub(lambda found: found[1] or b"\\ufffd", plain)
    return data if mended == plain else mended
