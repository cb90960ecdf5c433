"""JSON from clients: a body, or JSON text inside one."""

from typing import Any

import pydantic_core

Json = dict[str, Any]  # an object


def parse_client_json(text: str | bytes, *, allow_inf_nan: bool = False) -> Any:
    """Raises ValueError, also for lone surrogates and for nesting past 200 levels.

    Whatever it returns can thus be encoded, and walked by recursive code.
    """
    try:
        return pydantic_core.from_json(text, allow_inf_nan=allow_inf_nan)
    except TypeError:  # how it reports a lone surrogate in a str
        raise ValueError("the text holds a lone surrogate") from None
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", "it nests deeper than 200 levels")
        raise ValueError(cause) from None
