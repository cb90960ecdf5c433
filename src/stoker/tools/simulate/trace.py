"""Traces in Mooncake's format: one JSON object for each request, on a line of its own."""

from pathlib import Path
from typing import Annotated

import msgspec

from stoker.protocol.errors import StokerError
from stoker.utils.files import read_text

MAX_TOKENS = 2**24  # in a prompt, and in an answer


class TracedRequest(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)] = 1
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)] = 0  # milliseconds
    # One for each block of the prompt; equal ids mean an equal prefix. Blocks past the last id
    # are shared with no other request.
    hash_ids: list[int | str] = []


def read_trace(path: Path) -> list[TracedRequest]:
    """The requests in order of arrival. Skips blank lines, and those that start with # or //."""
    decode = msgspec.json.Decoder(TracedRequest).decode
    requests = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if (line := line.strip()) and not line.startswith(("#", "//")):
            try:
                requests.append(decode(line))
            except (msgspec.DecodeError, RecursionError) as error:
                raise StokerError(f"{path}, line {number}: {error}") from None
    if not requests:
        raise StokerError(f"{path} holds no requests")
    return sorted(requests, key=lambda request: request.timestamp)
