"""Reads a trace as prompts, and finds what ideal caches would make of them."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from stoker.protocol.errors import StokerError
from stoker.utils.files import read_text

MAX_TOKENS = 2**24  # in a prompt, and in an answer
OUTPUT_TOKEN = 0  # no prompt has it


class TracedRequest(msgspec.Struct):
    """One line of a trace in Mooncake's JSON Lines format."""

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


class Arrival(NamedTuple):
    seconds: float  # since the first
    blocks: list[int]  # one made-up token for each block, which fills it
    num_prompt_tokens: int
    num_output_tokens: int

    def token_ids(self, block_size: int) -> list[int]:
        tokens: list[int] = []
        for token in self.blocks:
            tokens += [token] * block_size
        del tokens[self.num_prompt_tokens :]
        return tokens


def arrivals_of(trace: Sequence[TracedRequest], block_size: int) -> list[Arrival]:
    fresh = count(OUTPUT_TOKEN + 1)
    token_of: dict[tuple[int, int | str], int] = {}  # by the block before, and the id
    arrivals = []
    for request in trace:
        num_blocks = -(-request.input_length // block_size)
        if len(request.hash_ids) > num_blocks:
            raise StokerError(
                f"a prompt of {request.input_length} tokens has {len(request.hash_ids)} hash_ids, "
                f"so they stand for fewer than {block_size} tokens each; set --block-size"
            )
        token = OUTPUT_TOKEN
        blocks = [
            token := token_of.setdefault((token, id_), next(fresh)) for id_ in request.hash_ids
        ]
        blocks += [next(fresh) for _ in range(num_blocks - len(blocks))]
        seconds = (request.timestamp - trace[0].timestamp) / 1000
        # A request that generated nothing still had its first token computed.
        arrivals.append(Arrival(seconds, blocks, request.input_length, request.output_length or 1))
    return arrivals


def ideal_hits(arrivals: Sequence[Arrival], block_size: int, cache_tokens: int) -> int:
    """Prompt tokens found in one LRU cache that holds nothing but whole blocks of prompts."""
    cache: OrderedDict[int, None] = OrderedDict()
    num_hits = 0
    for arrival in arrivals:
        for token in arrival.blocks[: (arrival.num_prompt_tokens - 1) // block_size]:
            if token not in cache:
                break
            num_hits += block_size
        for token in reversed(arrival.blocks[: arrival.num_prompt_tokens // block_size]):
            cache[token] = None
            cache.move_to_end(token)
        while len(cache) > cache_tokens // block_size:
            cache.popitem(last=False)
    return num_hits
