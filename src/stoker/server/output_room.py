"""For APIs whose limit on the output may be more than the context has room for."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import msgspec

from stoker.protocol.errors import AT_LEAST, RequestError, StokerError
from stoker.protocol.generator import Generation, Generator
from stoker.protocol.request import GenerationRequest
from stoker.utils.lanes import prompt_size

_TOO_LONG = "context_length_exceeded"
_MAX_RECOUNTED_BYTES = 2**20  # of a prompt that is known to be too long, for the exact number


@asynccontextmanager
async def generate_within_context(
    generator: Generator, request: GenerationRequest, on_lowered: Callable[[], None] = lambda: None
) -> AsyncIterator[Generation]:
    """Lowers `max_tokens` to the room that the prompt leaves, if it is refused as it stands.

    Asking again works with any worker behind a router, and costs nothing to a request that fits.
    """
    async with AsyncExitStack() as stack:
        try:
            generation = await stack.enter_async_context(generator.generate(request))
        except RequestError as refusal:
            room = await _room(generator, request, refusal)
            params = replace(request.params, max_tokens=room)
            on_lowered()
            lowered = generator.generate(msgspec.structs.replace(request, params=params))
            generation = await stack.enter_async_context(lowered)
        yield generation


async def _room(generator: Generator, request: GenerationRequest, refusal: RequestError) -> int:
    """The tokens that the prompt leaves for output. Raises unless a lower `max_tokens` would help.

    Other servers' refusals have no code, so the prompt's length decides. Claude Code compacts its
    conversation on the words "prompt is too long", and reads the two numbers after them.
    """
    too_long = RequestError(f"prompt is too long: {refusal}", "messages", _TOO_LONG)
    is_unread = refusal.code == _TOO_LONG and AT_LEAST in str(refusal)
    if is_unread and prompt_size(*request.prompts) > _MAX_RECOUNTED_BYTES:
        raise too_long from None
    limit = generator.model(request.model).max_model_len
    try:
        length = len(await generator.tokenize(request.model, request.prompts[0]))
    except StokerError as error:
        if _TOO_LONG in (refusal.code, getattr(error, "code", None)):
            raise too_long from None
        raise refusal from None
    length = min(length, request.prompt_limit(limit) or length)
    if limit is None or length + (request.params.max_tokens or 1) <= limit:
        raise refusal
    if length >= limit:  # the answer needs one token
        message = f"prompt is too long: {length} tokens > {limit - 1} maximum"
        raise RequestError(message, "messages", _TOO_LONG)
    return limit - length
